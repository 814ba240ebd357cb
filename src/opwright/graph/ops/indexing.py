"""Ops that read and write at indices. An index that is out of range raises `IndexError` from the run."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.tensors import Constant, constant
from opwright.graph.errors import mistake
from opwright.graph.ops.pointwise import in_place
from opwright.graph.ops.shapes import init
from opwright.trace.trees import leaves_of

_SCATTER_REDUCTIONS = {"sum": "sum", "mul": "prod", "min": "amin", "max": "amax", "none": ""}


def as_indices(indices: Any) -> Tensor:
    tensor = value_of(indices) if isinstance(indices, Tensor) else constant(indices)
    if not tensor.dtype.is_int:
        raise mistake(f"indices must be integers, but got {tensor.spec}. Use ops.cast.")
    return tensor


def _take(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    x.size(axis)  # it raises if there is no such axis
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def gather(
    t: Tensor, indices: Any, axis: int = 0, available_memory_proportion: Any = None, zero_OOR: bool = False
) -> Tensor:
    """`numpy.take`. With `zero_OOR`, an index that is negative or too large gives zeros."""

    def or_zero(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
        inside = (indices.long() >= 0) & (indices.long() < x.shape[axis])
        taken = _take(x, torch.where(inside, indices.long(), 0), axis)
        return torch.where(inside[(..., *[None] * (x.ndim - 1 - axis % x.ndim))], taken, taken.new_zeros(()))

    return compute("gather", or_zero if zero_OOR else _take, value_of(t), as_indices(indices), axis)


tied_gather = gather


def scatter(t: Tensor, indices: Any, values: Tensor, axis: int = 0, available_memory_proportion: Any = None) -> Tensor:
    """`torch.scatter`."""
    arguments = value_of(t), as_indices(indices), value_of(values)
    return compute("scatter", lambda x, where, new: x.scatter(axis, where.long(), new), *arguments)


def scatter_reduce(
    data: Tensor,
    indices: Any,
    reduction: str,
    initial_values: Tensor | None = None,
    axis: int = 0,
    axis_size: int | None = None,
    available_memory_proportion: Any = None,
) -> Tensor:
    """Combines each element of `data` into the place along `axis` that `indices` gives. They may be one for each slice.

    `reduction` is "sum", "mul", "min", "max" or "none", which overwrites. Without `initial_values` the result has
    `axis_size` places, and those that get nothing are zero.
    """
    if reduction not in _SCATTER_REDUCTIONS:
        raise mistake(f"{reduction!r} is not a reduction. Use one of {', '.join(_SCATTER_REDUCTIONS)}.")
    if not -value_of(data).rank <= axis < data.rank:
        raise mistake(f"{data.name} has no axis {axis}: its shape is {data.shape}.")
    shape: list[Any] = list(data.shape)
    shape[axis] = axis_size
    if initial_values is None and axis_size is None:
        raise mistake("scatter_reduce needs initial_values or axis_size.")
    start = init(shape, data.dtype) if initial_values is None else value_of(initial_values)
    if axis_size not in (None, start.shape[axis]):
        raise mistake(f"axis_size is {axis_size}, but initial_values has the shape {start.shape}.")

    def traced(start: torch.Tensor, where: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        where = where.long()[(..., *[None] * (x.ndim - 1 - axis % x.ndim))] if where.ndim == 1 else where.long()
        if reduction == "none":
            return start.scatter(axis, where.expand_as(x), x)
        combine, includes_start = _SCATTER_REDUCTIONS[reduction], initial_values is not None or reduction == "sum"
        return start.scatter_reduce(axis, where.expand_as(x), x, combine, include_self=includes_start)

    return compute("scatter_reduce", traced, start, as_indices(indices), data)


def onehot(t: Tensor, num_classes: int | Constant, values: Any = (0.0, 1.0), axis: int = -1) -> Tensor:
    """`values` is (off, on), and the new axis goes at `axis`."""
    if isinstance(num_classes, Tensor) and not isinstance(num_classes, Constant):
        raise mistake("num_classes decides a shape, so it must be an int or a constant.")
    count = int(num_classes.data.item() if isinstance(num_classes, Constant) else num_classes)

    def encode(indices: torch.Tensor, pair: torch.Tensor) -> torch.Tensor:
        return torch.where(indices.long()[..., None] == torch.arange(count), pair[1], pair[0]).movedim(-1, axis)

    return compute("onehot", encode, as_indices(t), values if isinstance(values, Tensor) else constant(values))


def _starts(index: Any, axes: Sequence[int], sizes: Sequence[int]) -> Tensor:
    if not (starts := as_indices(index)).nelms == len(axes) == len(sizes):
        raise mistake(f"the axes {axes} need a start and a size each, but got {starts.spec} and {sizes}.")
    return starts


def _window(starts: torch.Tensor, position: int, size: int) -> torch.Tensor:
    return starts.long().reshape(-1)[position] + torch.arange(size)


def dynamic_slice(t: Tensor, index: Any, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool = False) -> Tensor:
    """Along each of `axes`, `sizes` elements from the position that `index` holds."""

    def cut(x: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        for position, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
            x = x.index_select(axis, _window(starts, position, size))
        return x

    return compute("dynamic_slice", cut, value_of(t), _starts(index, axes, sizes))


def dynamic_update(
    t: Tensor, index: Any, t_update: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool = False
) -> Tensor:
    """`t`, with `t_update` in place of what `dynamic_slice` would give."""

    def update(x: torch.Tensor, starts: torch.Tensor, new: torch.Tensor, position: int = 0) -> torch.Tensor:
        window = _window(starts, position, sizes[position])
        if position + 1 < len(axes):
            new = update(x.index_select(axes[position], window), starts, new, position + 1)
        return x.index_copy(axes[position], window, new)

    return compute("dynamic_update", update, value_of(t), _starts(index, axes, sizes), value_of(t_update))


dynamic_update_ = in_place(dynamic_update)


def subscript(t: Tensor, key: Any) -> Tensor:
    """`t[key]`, as in NumPy, but without boolean masks."""
    items = [_key_item(item) for item in (key if type(key) is tuple else (key,))]
    indexing = [position for position, item in enumerate(items) if item is not None and item is not ...]
    if len(indexing) > value_of(t).rank:
        raise mistake(f"there are {len(indexing)} indices for {t.name}, whose shape is {t.shape}.")
    if any(isinstance(item, Tensor) and item.rank for item in items):
        items = list(map(_beside_an_array, items))
    flipped = []
    for order, position in enumerate(indexing):
        axis = order - len(indexing) if any(item is ... for item in items[:position]) else order
        if isinstance(part := items[position], slice) and (part.step or 1) < 0:
            picked = range(t.shape[axis])[part]  # which is a forward slice of the flipped axis
            start = t.shape[axis] - 1 - picked.start
            items[position] = slice(start, start - len(picked) * picked.step, -picked.step)
            flipped.append(axis)

    def pick(x: torch.Tensor, parts: Any) -> torch.Tensor:
        return x.flip(flipped)[tuple(part.long() if isinstance(part, torch.Tensor) else part for part in parts)]

    tensors = [item if isinstance(item, Tensor) else None for item in items]
    return compute(
        "subscript",
        lambda x, given: pick(x, [a if b is None else b for a, b in zip(items, given, strict=True)]),
        t,
        tensors,
    )


def _key_item(item: Any) -> Any:
    if isinstance(item, slice) and any(isinstance(bound, Tensor) for bound in leaves_of(item)):
        raise mistake("a slice's bounds decide a shape, so they must be ints. Use ops.dynamic_slice.")
    if item is None or item is ... or isinstance(item, slice):
        return item
    is_int = isinstance(item, int | np.integer) and not isinstance(item, bool)
    return operator.index(item) if is_int else as_indices(item)


def _beside_an_array(item: Any) -> Any:
    """NumPy then counts an int as an array too, which decides where the picked axes go. PyTorch does not."""
    if isinstance(item, int):
        return constant([item])
    return item.reshape((1,)) if isinstance(item, Tensor) and not item.rank else item
