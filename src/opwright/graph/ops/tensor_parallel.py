"""Ops at the edges of work that is split among a group of replicas, all of which go on to compute the same loss."""

from typing import Any

import torch

from opwright.graph import dtypes
from opwright.graph.building.calls import call
from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.nodes import Exchange
from opwright.graph.errors import mistake
from opwright.graph.ops.collectives import Group, exchanged, replicated_all_reduce, size_of
from opwright.graph.ops.indexing import as_indices
from opwright.graph.ops.losses import checked_reduction
from opwright.graph.ops.pointwise import cast, equal, sqrt
from opwright.graph.ops.reductions import mean
from opwright.graph.ops.shapes import init


def replicated_all_reduce_identical_inputs(t: Tensor, op: str = "add", group: Group = None) -> Tensor:
    """`t` itself, on its way into split work. Its gradient is summed over the group."""
    return _summing(Exchange.COPY_TO_PARTS, t, op, group)


def replicated_all_reduce_identical_grad_inputs(t: Tensor, op: str = "add", group: Group = None) -> Tensor:
    """The sum over the group, on the way out of split work. Its gradient passes unchanged."""
    return _summing(Exchange.SUM_OF_PARTS, t, op, group)


def _summing(exchange: Exchange, t: Tensor, op: str, group: Group) -> Tensor:
    if op != "add":
        raise mistake(f'the only op here is "add", but got {op!r}. Pass a grouping as `group=`.')
    return exchanged(exchange, t, value_of(t).shape, group)


def layer_norm_distributed(
    t: Tensor, weight: Tensor, bias: Tensor, epsilon: float = 1e-5, group: Group = None
) -> Tensor:
    """Normalises a last axis that is split evenly among the group. Each replica has its part of the weights."""
    wide = cast(t, dtypes.float32) if value_of(t).dtype == dtypes.float16 else t
    centred = wide - replicated_all_reduce(mean(wide, -1, True), "mean", group)
    variance = replicated_all_reduce(mean(centred * centred, -1, True), "mean", group)
    return cast(centred / sqrt(variance + epsilon) * weight + bias, t.dtype)


def cross_entropy_sharded_loss(
    logits: Tensor,
    indices: Tensor,
    ignore_index: Tensor | int | None = None,
    replica_grouping: Group = None,
    reduction: str = "mean",
    available_memory_proportion: float = 0.4,
) -> Tensor:
    """From (samples, classes) `logits` whose classes are split among a group. Each replica gets the same loss.

    Each subtracts its first class from `indices` and `ignore_index`. A label that is in no replica's range raises
    `IndexError` from the run. Only three numbers for each sample are exchanged:

        loss = logsumexp(each replica's logsumexp) - sum(each replica's logit of the label, or 0)
    """
    if value_of(logits).rank != 2 or as_indices(indices).shape != logits.shape[:1]:
        raise mistake(
            f"expected logits of (samples, classes) and a label for each, but got {logits.spec} and {indices!r}."
        )
    # In a graph of its own, so that the logits' gradient is stored once and not computed again in each product.
    operands = [logits, indices, *([ignore_index] if isinstance(ignore_index, Tensor) else [])]
    arguments = logits, indices, ignore_index, replica_grouping, reduction
    return call(get_current_graph().ir.create_graph(sharded_loss, *arguments), *operands)[0]


def sharded_loss(logits: Tensor, indices: Tensor, ignore_index: Any, replica_grouping: Group, reduction: str) -> Tensor:
    def summarise(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x, labels = x.float() if x.dtype is torch.float16 else x, labels.long()
        is_here = (labels >= 0) & (labels < x.shape[1])
        picked = x.gather(1, torch.where(is_here, labels, 0)[:, None])[:, 0]
        return torch.stack([x.logsumexp(1), torch.where(is_here, picked, 0), is_here.to(x.dtype)])

    def combine(parts: torch.Tensor, ignored: torch.Tensor) -> torch.Tensor:
        is_lost = (parts[:, 2].sum(0) == 0) & ~ignored
        # Row 1 of each replica's summary, or for a lost label row 3, which is out of range.
        picked = parts.gather(1, torch.where(is_lost, 3, 1).expand(len(parts), 1, -1)).sum((0, 1))
        losses = torch.where(ignored, 0, parts[:, 0].logsumexp(0) - picked)
        if checked_reduction(reduction) != "none":
            losses = losses.sum() / ((~ignored).sum().clamp(min=1) if reduction == "mean" else 1)
        return losses.to(logits.dtype.as_pytorch())

    own = compute("summarise", summarise, logits, indices)
    parts = exchanged(Exchange.GATHER_OF_PARTS, own, (size_of(replica_grouping), *own.shape), replica_grouping)
    ignored = init(logits.shape[:1], dtypes.bool) if ignore_index is None else equal(indices, ignore_index)
    return compute("cross_entropy", combine, parts, ignored)
