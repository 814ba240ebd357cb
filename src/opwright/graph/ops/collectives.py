"""Ops across a `group` of replicas, by default all the processes that torchrun started. Each must run the same ones."""

import math
from collections.abc import Callable

from opwright.graph import dtypes
from opwright.graph.building.recording import compute, labelled, value_of
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.layouts import shard_size
from opwright.graph.core.nodes import Collective, Exchange
from opwright.graph.core.specs import TensorSpec
from opwright.graph.errors import mistake
from opwright.graph.ops import pointwise, reductions, shapes

__all__ = """replica_sharded_slice replicated_all_gather replicated_all_reduce replicated_all_reduce_
replicated_reduce_scatter""".split()

CollectiveOps = str
Group = ReplicaGrouping | None


def _logical(reduce: Callable[..., Tensor]) -> Callable[[Tensor, int], Tensor]:
    return lambda t, axis: pointwise.cast(reduce(pointwise.cast(t, dtypes.bool), axis), t.dtype)


_SUMS = ("add", "mean", "square_add")
_GATHERED: dict[str, Callable[..., Tensor]] = {
    "max": reductions.max,
    "min": reductions.min,
    "mul": reductions.prod,
    **dict.fromkeys(("logical_and", "and"), _logical(reductions.min)),
    **dict.fromkeys(("logical_or", "or"), _logical(reductions.max)),
}


def size_of(group: Group) -> int:
    return get_current_graph().ir.checked_grouping(group).group_size


def exchanged(exchange: Exchange, t: Tensor, shape: tuple[int, ...], group: Group) -> Tensor:
    graph, source = get_current_graph(), value_of(t)
    if exchange in (Exchange.ALL_REDUCE, Exchange.SUM_OF_PARTS, Exchange.REDUCE_SCATTER) and t.dtype == dtypes.bool:
        raise mistake(f'{t.name} is bool, which cannot hold a sum. Use ops.cast, or the op "logical_or".')
    if size_of(group) == 1:
        return shapes.reshape(source, shape)
    result = Tensor(graph, TensorSpec(shape, t.dtype, t.meta_shape if shape == t.shape else ()), exchange.value)
    graph.nodes.append(Collective(exchange, (source,), (result,), graph.ir.checked_grouping(group)))
    return result


def replicated_all_reduce(t: Tensor, op: str = "add", group: Group = None) -> Tensor:
    """`op` is add, mean, square_add, max, min, mul, logical_and or logical_or. The gradient of a sum is summed too."""
    shape, count = value_of(t).shape, size_of(group)
    if op in _GATHERED:
        return _GATHERED[op](exchanged(Exchange.ALL_GATHER, t, (count, *shape), group), 0)
    if op not in _SUMS:
        raise mistake(f"{op!r} is not a reduction. Use one of {', '.join([*_SUMS, *_GATHERED])}.")
    total = exchanged(Exchange.ALL_REDUCE, t * t if op == "square_add" else t, shape, group)
    return total / count if op == "mean" else total


replicated_all_reduce_ = pointwise.in_place(replicated_all_reduce)


def replicated_all_gather(t: Tensor, axis: int = 0, group: Group = None, output_shape: str = "auto") -> Tensor:
    """Every replica's tensor, stacked on a new `axis`, or with the `output_shape` "concat", joined along it.

    With "meta_shape", and by default for a shard, it is the whole tensor that they are shards of.
    """
    if output_shape not in ("auto", "new_axis", "concat", "meta_shape"):
        raise mistake(f'output_shape is "auto", "new_axis", "concat" or "meta_shape", but got {output_shape!r}.')
    if isinstance(axis, ReplicaGrouping):
        raise mistake("the second argument is the axis. Pass the grouping as `group=`.")
    stacked = exchanged(Exchange.ALL_GATHER, t, (size_of(group), *value_of(t).shape), group)
    if output_shape == "meta_shape" or (output_shape == "auto" and t.meta_shape):
        whole, count = t.meta_shape, math.prod(t.meta_shape)
        if not whole or t.shape != (shard_size(whole, size_of(group)),):
            raise mistake(f"{t.name} is {t.spec}, which is no shard of {whole} among {size_of(group)} replicas.")
        return labelled(compute("unshard", lambda x: x.flatten()[:count].reshape(whole), stacked), ())
    if output_shape == "concat":
        return shapes.concat(stacked, axis)
    order = list(range(1, stacked.rank))
    if not -stacked.rank <= axis < stacked.rank:
        raise mistake(f"a tensor of shape {t.shape} cannot be stacked on axis {axis}.")
    order.insert(axis % stacked.rank, 0)
    return shapes.transpose(stacked, order)


def replicated_reduce_scatter(
    t: Tensor, op: str = "add", group: Group = None, configure_output_for_replicated_tensor_sharding: bool = False
) -> Tensor:
    """This replica's part of the flattened reduction, which is padded with zeros to divide evenly.

    With the last argument it is labelled as a shard, so that `replicated_all_gather` restores the shape.
    """
    if op in _SUMS:
        part = _scattered(Exchange.REDUCE_SCATTER, t * t if op == "square_add" else t, group)
        part = part / size_of(group) if op == "mean" else part
    else:
        part = _scattered(Exchange.OWN_SLICE, replicated_all_reduce(t, op, group), group)
    return labelled(part, t.shape if configure_output_for_replicated_tensor_sharding else ())


def replica_sharded_slice(t: Tensor, group: Group = None) -> Tensor:
    """This replica's shard of a tensor that the whole group holds. A shard is left as it is."""
    return t if value_of(t).meta_shape else labelled(_scattered(Exchange.OWN_SLICE, t, group), t.shape)


def _scattered(exchange: Exchange, t: Tensor, group: Group) -> Tensor:
    count = size_of(group)
    size = shard_size(value_of(t).shape, count)
    padded = shapes.concat([shapes.flatten(t), shapes.init((size * count - t.nelms,), t.dtype)])
    return exchanged(exchange, shapes.reshape(padded, (count, size)), (size,), group)
