"""Ops across the replicas, which are the processes that torchrun started. Every replica must run the same ones."""

import math
from collections.abc import Callable
from typing import Any

from opwright.graph import dtypes
from opwright.graph.building.ir import get_ir
from opwright.graph.building.recording import value_of
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.nodes import Collective
from opwright.graph.core.specs import TensorSpec
from opwright.graph.errors import mistake
from opwright.graph.ops import pointwise, reductions, shapes

__all__ = "replicated_all_gather replicated_all_reduce replicated_all_reduce_ replicated_reduce_scatter".split()

_GATHERED: dict[str, Callable[..., Tensor]] = {
    "max": reductions.max,
    "min": reductions.min,
    "mul": reductions.prod,
    "logical_and": lambda t, axis: pointwise.cast(reductions.min(pointwise.cast(t, dtypes.bool), axis), t.dtype),
    "logical_or": lambda t, axis: pointwise.cast(reductions.max(pointwise.cast(t, dtypes.bool), axis), t.dtype),
}


def _exchange(name: Any, t: Tensor, shape: tuple[int, ...]) -> Tensor:
    graph = get_current_graph()
    if name != "all_gather" and t.dtype == dtypes.bool:
        raise mistake(f'{t.name} is bool, which cannot hold a sum. Use ops.cast, or the op "logical_or".')
    if graph.ir.replication_factor == 1:
        return shapes.reshape(t, shape)
    result = Tensor(graph, TensorSpec(shape, t.dtype), name)
    graph.nodes.append(Collective(name, (value_of(t),), (result,), graph.ir.replication_factor))
    return result


def replicated_all_reduce(t: Tensor, op: str = "add") -> Tensor:
    """`op` is add, mean, square_add, max, min, mul, logical_and or logical_or. The gradient of a sum is summed too."""
    shape, count = value_of(t).shape, get_ir().replication_factor
    if op in _GATHERED:
        return _GATHERED[op](_exchange("all_gather", t, (count, *shape)), 0)
    if op not in ("add", "mean", "square_add"):
        raise mistake(f"{op!r} is not a reduction. Use add, mean, square_add or one of {', '.join(_GATHERED)}.")
    total = _exchange("all_reduce", t * t if op == "square_add" else t, shape)
    return total / count if op == "mean" else total


replicated_all_reduce_ = pointwise.in_place(replicated_all_reduce)


def replicated_all_gather(t: Tensor, axis: int = 0, *, output_shape: str = "auto") -> Tensor:
    """Every replica's tensor, stacked on a new `axis`, or with the `output_shape` "concat", joined along it."""
    if output_shape not in ("auto", "new_axis", "concat"):
        raise mistake(f'output_shape is "auto", "new_axis" or "concat", but got {output_shape!r}.')
    stacked = _exchange("all_gather", t, (get_ir().replication_factor, *value_of(t).shape))
    if output_shape == "concat":
        return shapes.concat(stacked, axis)
    order = list(range(1, stacked.rank))
    if not -stacked.rank <= axis < stacked.rank:
        raise mistake(f"a tensor of shape {t.shape} cannot be stacked on axis {axis}.")
    order.insert(axis % stacked.rank, 0)
    return shapes.transpose(stacked, order)


def replicated_reduce_scatter(t: Tensor, op: str = "add") -> Tensor:
    """This replica's part of the flattened sum or mean, which is padded with zeros to divide evenly."""
    if op not in ("add", "mean"):
        raise mistake(f'a reduce-scatter is "add" or "mean", but got {op!r}.')
    count = get_ir().replication_factor
    size = math.ceil(value_of(t).nelms / count)
    padded = shapes.concat([shapes.flatten(t), shapes.init((size * count - t.nelms,), t.dtype)])
    part = _exchange("reduce_scatter", shapes.reshape(padded, (count, size)), (size,))
    return part / count if op == "mean" else part
