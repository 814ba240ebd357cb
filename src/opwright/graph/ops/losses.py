"""Losses. Classes lie along the last axis, and `reduction` is "mean", "sum" or "none"."""

from typing import Any

import torch

from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.errors import mistake
from opwright.graph.ops.indexing import as_indices


class _Labels:
    """Inside a trace: which labels count, and the reduction over them. If none counts, the mean is zero."""

    def __init__(self, scores: torch.Tensor, labels: torch.Tensor, ignore_index: int | None, reduction: str) -> None:
        if labels.ndim == scores.ndim and labels.shape[-1] == 1:
            labels = labels[..., 0]
        if scores.shape[:-1] != labels.shape:
            raise ValueError("the labels must have the shape of the scores without their last axis, or with 1 for it.")
        self.counted = torch.ones_like(labels, dtype=torch.bool)
        if ignore_index is not None:
            self.counted = labels.long() != ignore_index
        self.classes = torch.where(self.counted, labels.long(), 0)[..., None]
        self.reduction = checked_reduction(reduction)
        self.count: Any = max(1, int(labels.numel())) if ignore_index is None else self.counted.sum().clamp(min=1)

    def pick(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.gather(-1, self.classes)[..., 0]

    def loss(self, picked_logs: torch.Tensor) -> torch.Tensor:
        losses = torch.where(self.counted, -picked_logs, 0)
        return losses if self.reduction == "none" else losses.sum() / (self.count if self.reduction == "mean" else 1)

    def logit_gradient(self, probs: torch.Tensor, scale: Any) -> torch.Tensor:
        is_label = self.classes == torch.arange(probs.shape[-1])
        scale = scale / self.count if self.reduction == "mean" else scale
        scale = scale[..., None] if isinstance(scale, torch.Tensor) else scale
        return torch.where(self.counted[..., None], (probs - is_label.to(probs.dtype)) * scale, 0).to(probs.dtype)


def checked_reduction(reduction: str) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is "mean", "sum" or "none", but got {reduction!r}.')
    return reduction


def nll_loss(
    probs: Tensor, labels: Tensor, ignore_index: int | None = None, reduction: str = "mean", log_prob: bool = False
) -> Tensor:
    """The negative logarithm of each label's probability. With `log_prob`, `probs` are logarithms already."""

    def traced(probs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        chosen = _Labels(probs, labels, ignore_index, reduction)
        return chosen.loss(chosen.pick(probs) if log_prob else chosen.pick(probs).log())

    return compute("nll_loss", traced, value_of(probs), as_indices(labels))


def nll_loss_with_softmax_grad(
    probs: Tensor, labels: Tensor, loss_grad: Any = 1, ignore_index: int | None = None, reduction: str = "mean"
) -> tuple[Tensor, Tensor]:
    """The loss, and `loss_grad` times its gradient with respect to the input of the softmax that gave `probs`."""

    def traced(probs: torch.Tensor, labels: torch.Tensor, scale: Any) -> tuple[torch.Tensor, torch.Tensor]:
        chosen = _Labels(probs, labels, ignore_index, reduction)
        return chosen.loss(chosen.pick(probs).log()), chosen.logit_gradient(probs, scale)

    return compute("nll_loss_with_softmax_grad", traced, value_of(probs), as_indices(labels), loss_grad)


def cross_entropy(x: Tensor, targets: Tensor, ignore_index: int | None = None, reduction: str = "mean") -> Tensor:
    """From the logits `x`."""
    return nll_loss(compute("log_softmax", torch.log_softmax, value_of(x), -1), targets, ignore_index, reduction, True)


def cross_entropy_with_grad(
    x: Tensor, targets: Tensor, loss_scaling: Any = 1, ignore_index: int | None = None
) -> tuple[Tensor, Tensor]:
    """The mean loss from the logits `x`, and `loss_scaling` times its gradient with respect to them."""

    def traced(logits: torch.Tensor, labels: torch.Tensor, scale: Any) -> tuple[torch.Tensor, torch.Tensor]:
        chosen, logs = _Labels(logits, labels, ignore_index, "mean"), logits.log_softmax(-1)
        return chosen.loss(chosen.pick(logs)), chosen.logit_gradient(logs.exp(), scale)

    return compute("cross_entropy_with_grad", traced, value_of(x), as_indices(targets), loss_scaling)


def mse_loss(x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    if value_of(x).shape != value_of(target).shape:
        raise mistake(f"mse_loss takes tensors of one shape, but got {x.shape} and {target.shape}.")
    return compute(
        "mse_loss", lambda a, b: torch.nn.functional.mse_loss(a, b, reduction=checked_reduction(reduction)), x, target
    )
