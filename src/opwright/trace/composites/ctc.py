"""Connectionist temporal classification (Graves et al., 2006), by its forward algorithm.

    alpha[t, s] = logsumexp(alpha[t - 1, s], alpha[t - 1, s - 1], alpha[t - 1, s - 2]) + log_probs[t, symbols[s]]

`symbols` is the target with a blank around each label, and a blank can be skipped only between different labels.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opwright.trace.scanning import scan

Lengths = Tensor | Sequence[int] | int

_NONE, _MEAN = 0, 1  # ATen's numbers for reductions


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    is_batched = log_probs.ndim != 2
    log_probs = log_probs if is_batched else log_probs[:, None]
    check_arguments(log_probs, targets, input_lengths, target_lengths, blank)
    steps, frames, sizes = log_probs.shape[0], _as_tensor(input_lengths), _as_tensor(target_lengths)
    if targets.ndim == 1:  # no target that is longer than the input has a path
        known = steps if isinstance(target_lengths, Tensor) else max(as_list(target_lengths))
        targets, sizes = _unpacked(targets, sizes, min(known, targets.shape[0]))
    else:
        sizes = _at_most(sizes, targets.shape[1])
    is_live = torch.arange(steps)[:, None, None] < _at_most(frames, steps)[:, None]

    losses = _losses(log_probs, targets.long(), is_live, sizes, blank)
    # PyTorch's gradient has the probabilities added, as if it had already passed through a log_softmax.
    shifted = losses + log_probs.masked_fill(~is_live, -math.inf).exp().sum((0, 2))
    with torch.no_grad():
        losses = shifted.copy_(losses)
    losses = losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses
    if reduction == _NONE:
        return losses if is_batched else losses[0]
    return (losses / sizes.clamp(min=1)).mean() if reduction == _MEAN else losses.sum()


def check_arguments(log_probs: Tensor, targets: Tensor, frames: Lengths, sizes: Lengths, blank: int) -> None:
    """Lengths that are tensors are checked by the kernels."""
    if log_probs.ndim != 3 or log_probs.numel() == 0 or not log_probs.is_floating_point():
        raise RuntimeError("log_probs must be a floating-point tensor of (time, batch, classes) that is not empty")
    steps, batch, classes = log_probs.shape
    if not 0 <= blank < classes:
        raise RuntimeError("blank must be in label range")
    if targets.ndim not in (1, 2) or (targets.ndim == 2 and targets.shape[0] != batch):
        raise RuntimeError(f"targets must be (batch, length), or all in one row, but are {list(targets.shape)}")
    for name, lengths, most in ("input_lengths", frames, steps), ("target_lengths", sizes, targets.shape[-1]):
        if (lengths.numel() if isinstance(lengths, Tensor) else len(as_list(lengths))) != batch:
            raise RuntimeError(f"{name} must be of size batch_size")
        if isinstance(lengths, Tensor):
            if lengths.is_floating_point() or lengths.dtype is torch.bool:
                raise RuntimeError(f"{name} must be integral")
        elif not all(0 <= length <= most for length in as_list(lengths)):
            raise RuntimeError(f"Expected {name} to have values from 0 to {most}, but got {as_list(lengths)}")
    if targets.ndim == 1 and not isinstance(sizes, Tensor) and sum(as_list(sizes)) != targets.shape[0]:
        raise RuntimeError(f"target_lengths add up to {sum(as_list(sizes))}, but there are {targets.shape[0]} targets")


def as_list(lengths: Sequence[int] | int) -> list[int]:
    return list(lengths) if isinstance(lengths, Sequence) else [lengths]


def _as_tensor(lengths: Lengths) -> Tensor:
    return lengths.reshape(-1).long() if isinstance(lengths, Tensor) else torch.tensor(as_list(lengths))


def _at_most(numbers: Tensor, most: int) -> Tensor:
    """The numbers, which raise IndexError unless they are from 0 to `most`."""
    return torch.arange(most + 1).gather(0, numbers)


def _unpacked(targets: Tensor, sizes: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Targets in one row, as a row of `width` for each; and their sizes, checked."""
    total = targets.shape[0]
    sizes = _at_most(sizes, total) + _at_most((sizes.sum() - total)[None], 0)
    places = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(width)
    return targets[places.clamp(max=total - 1)], sizes


def _losses(log_probs: Tensor, targets: Tensor, is_live: Tensor, sizes: Tensor, blank: int) -> Tensor:
    batch, width = targets.shape
    states = torch.arange(2 * width + 1)
    is_label = (states % 2 == 1) & (states < 2 * sizes[:, None])
    symbols = F.pad(targets, (0, 1))[:, states // 2].where(is_label, blank)
    may_skip = is_label & (symbols != _shifted(symbols, 2, blank))

    def step(alpha: Tensor, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        scores, is_live = inputs
        paths = [alpha, _shifted(alpha, 1, -math.inf), _shifted(alpha, 2, -math.inf).where(may_skip, -math.inf)]
        return (torch.stack(paths).logsumexp(0).to(alpha.dtype) + scores).where(is_live, alpha), None

    scores = log_probs.gather(2, symbols.expand(log_probs.shape[0], -1, -1))
    start = log_probs.new_zeros((batch, 1)).where(states == 0, -math.inf)
    alpha, _ = scan(step, start, (scores, is_live), 0, False)
    is_end = (states == 2 * sizes[:, None]) | (states == 2 * sizes[:, None] - 1)
    return -alpha.where(is_end, -math.inf).logsumexp(1)


def _shifted(x: Tensor, distance: int, fill: float) -> Tensor:
    return F.pad(x, (distance, 0), value=fill)[:, :-distance]
