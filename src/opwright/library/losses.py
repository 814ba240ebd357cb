"""Loss functions."""

import torch
from torch import Tensor

from opwright.ops.op import op


@op
def cross_entropy(logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """The negative log-probability of the class indices `target`, as in `torch.nn.functional.cross_entropy`.

    `logits` has shape (C,), (N, C) or (N, C, ...), and `target` has the same shape without C. A target equal to
    `ignore_index` has no loss and does not count towards the mean. `reduction` is "mean", "sum" or "none".
    """
    dim = 1 if logits.ndim > 1 else 0
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction={reduction!r} is not one of 'mean', 'sum' and 'none'")
    if target.is_floating_point():
        raise TypeError(f"target must hold class indices, but it is {target.dtype}")
    if not logits.ndim or target.shape != logits.shape[:dim] + logits.shape[dim + 1 :]:
        raise ValueError(f"logits of shape {list(logits.shape)} do not match a target of shape {list(target.shape)}")

    counted = target.long() != ignore_index
    classes = torch.where(counted, target.long(), 0).unsqueeze(dim)
    losses = torch.where(counted, -logits.log_softmax(dim).gather(dim, classes).squeeze(dim), 0)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counted.sum()
