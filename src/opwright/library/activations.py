"""Activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opwright.ops.op import op


@op
def cube(x: Tensor) -> Tensor:
    """`x` to the third power."""
    return x * x * x


@op
def leaky_relu(x: Tensor, alpha: float = 0.02) -> Tensor:
    """`x` where `x >= 0`, and `alpha * x` elsewhere."""
    return torch.where(x >= 0, x, alpha * x)


@op
def swiglu(a: Tensor, b: Tensor) -> Tensor:
    """`silu(a) * b`, the gate of a transformer's feed-forward layer."""
    return F.silu(a) * b
