"""What the fixtures hold. The pickles name these classes and functions, so they stay as they are."""

import torch
from torch import nn

import opwright as ow
from opwright.sparse import StaticSparseLinear


def clipped(x):
    return x.clamp(-1, 1)


def straight_through(gradient, x):
    return gradient


class Snake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.alpha = nn.Parameter(torch.linspace(0.5, 2, channels))

    @ow.op
    def forward(self, x):
        return x + torch.sin(self.alpha * x) ** 2 / self.alpha


class Model(nn.Module):
    """An op with a registered backward, an op on a method, a library op and a sparse layer."""

    def __init__(self):
        super().__init__()
        self.clip = ow.op(clipped)
        self.clip.register_backward(straight_through)
        self.snake = Snake(16)
        self.norm = ow.rms_norm
        self.sparse = StaticSparseLinear.from_linear(nn.Linear(16, 12), 4, 0.5)

    def forward(self, x):
        return self.sparse(self.norm(self.snake(self.clip(x))))


def mixed(x, places):
    """A reduction, a product, a gather, a scatter and a scan."""
    rows = (x @ x.T).softmax(-1)[places].cumsum(1)
    return x.new_zeros(x.shape[0], x.shape[0]).index_add(0, places, rows).amax(0)


class Exported(nn.Module):
    def forward(self, x, places):
        return ow.op(mixed)(x * 2, places)


def nearest(a, b):
    """Its sum is nested in its minimum."""
    return (a[:, None] - b).square().sum(-1).amin(1)
