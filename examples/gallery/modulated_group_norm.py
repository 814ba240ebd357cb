"""A diffusion U-Net's group norm, scaled and shifted by the time step, and then SiLU."""

import torch
import torch.nn.functional as F

import opwright as ow


@ow.op
def modulated_group_norm(x, scale, shift, groups=32):
    """x: (batch, channels, height, width); scale, shift: (batch, channels)."""
    return F.silu(F.group_norm(x, groups) * (1 + scale[..., None, None]) + shift[..., None, None])


def example(batch=4, channels=256, side=48):
    shapes = (batch, channels, side, side), (batch, channels), (batch, channels)
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


if __name__ == "__main__":
    ow.check(modulated_group_norm, *example())
    print(modulated_group_norm.explain(*example()))
