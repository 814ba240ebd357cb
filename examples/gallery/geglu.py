"""GeGLU with a bias: one half of a projection gates the other."""

import torch
import torch.nn.functional as F

import opwright as ow


@ow.op
def geglu(projected, bias):
    """projected: (..., 2 * width); bias: (2 * width,)."""
    value, gate = (projected + bias).chunk(2, -1)
    return value * F.gelu(gate)


def example(tokens=1024, width=1280):
    return torch.randn(2, tokens, 2 * width, requires_grad=True), torch.randn(2 * width, requires_grad=True)


if __name__ == "__main__":
    ow.check(geglu, *example())
    print(geglu.explain(*example()))
