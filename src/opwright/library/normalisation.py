"""Normalisation layers."""

import torch
from torch import Tensor

from opwright.ops.op import op


@op
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x` of shape (..., D) divided by the root mean square of each row, and then scaled by `weight` of shape (D,)."""
    normalised = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return normalised if weight is None else normalised * weight
