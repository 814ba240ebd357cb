"""The cost volume of optical flow: each pixel's features against those near it in the next frame."""

import torch
import torch.nn.functional as F

import opwright as ow


@ow.op
def correlation_volume(first, second, reach=4):
    """Both have shape (batch, channels, height, width). The result has a channel for each displacement."""
    side = 2 * reach + 1
    near = F.pad(second, [reach] * 4).unfold(2, side, 1).unfold(3, side, 1)
    return F.leaky_relu(torch.einsum("bchw,bchwij->bijhw", first, near).flatten(1, 2) / first.shape[1], 0.1)


def example(batch=2, channels=64, height=48, width=64):
    return tuple(torch.randn(batch, channels, height, width, requires_grad=True) for _ in range(2))


if __name__ == "__main__":
    ow.check(correlation_volume, *example())
    print(correlation_volume.explain(*example()))
