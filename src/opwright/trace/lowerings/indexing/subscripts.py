"""`x[key]` and `x[key] = value`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opwright.ir.definitions import Cotangent, Load, Scatter
from opwright.ir.dtypes import BOOL, INT32, INT64, UINT8
from opwright.ir.expressions import FALSE, TRUE, Expr
from opwright.ir.index import ONE, ZERO, Index, Shape, axes_of, indices_of, substitute
from opwright.ir.inlining import open_load
from opwright.ir.inversion import invert
from opwright.ir.patches import LAST
from opwright.ir.primitives import select
from opwright.ir.reductions import SUM
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.creation.constructors import as_tensor, copy, filled
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.lowerings.elementwise.logic import where
from opwright.trace.lowerings.indexing.gathers import checked, gathered, looked_up
from opwright.trace.lowerings.indexing.scatters import Place, combined, noted_as_patch, overwritten, patch_of
from opwright.trace.lowerings.shapes import slices, views
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, broadcast_shape

_Listed = list | tuple | range | np.ndarray
_ADVANCED = Value | _Listed | bool
_MASK_REMEDY = "the shape of x[mask] depends on data. Use torch.where(mask, a, b) or x.masked_fill(mask, value)."


def is_basic(key: Any) -> bool:
    """Whether `x[key]` is a view."""
    return not any(isinstance(item, _ADVANCED) for item in _items(key))


def _items(key: Any) -> list[Any]:
    return list(key) if isinstance(key, tuple) else [key]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype in (BOOL, UINT8)


def _listed_index(x: Value, positions: _Listed) -> Value:
    return as_tensor(x.context, positions, None if len(positions) else torch.int64)


def _split_key(x: Value, key: Any) -> tuple[Value, dict[int, Value]]:
    """The view that the ints, slices and Nones take, and the index tensors by its dimensions."""
    items = [_listed_index(x, item) if isinstance(item, _Listed) else item for item in _items(key)]
    used = sum(i.ndim if _is_mask(i) else i is not None and i is not ... and not isinstance(i, bool) for i in items)
    if used > x.ndim or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
    dim, skipped, tensors = 0, x.ndim - used, {}
    for item in items:
        if item is ...:
            dim += skipped
        elif item is None or isinstance(item, bool):
            x, dim = slices.slice_of(views.unsqueeze(x, dim), dim, 0, int(item is not False)), dim + 1
        elif isinstance(item, slice):
            if any(isinstance(bound, Value) for bound in (item.start, item.stop, item.step)):
                raise Unsupported("a slice's bounds cannot come from a tensor. Use a mask made with torch.arange.")
            x, dim = slices.slice_of(x, dim, item.start, item.stop, item.step), dim + 1
        elif isinstance(item, int | Index):
            x = slices.select(x, dim, item)
        elif isinstance(item, Value) and (item.dtype in (INT32, INT64) or _is_mask(item)):
            tensors[dim], dim = item, dim + (item.ndim if _is_mask(item) else 1)
        else:
            raise IndexError("only integers, slices, ellipsis, None and integer or boolean tensors are valid indices")
    return x, tensors


def _advanced(x: Value, tensors: dict[int, Value]) -> tuple[Shape, Place]:
    """The shape that index tensors select, and where each of its elements is in `x`."""
    if any(map(_is_mask, tensors.values())):
        raise Unsupported(_MASK_REMEDY)
    try:
        common = broadcast_shape(x.context, (tensor.shape for tensor in tensors.values()))
    except RuntimeError as error:
        raise IndexError(f"indexing tensors could not be broadcast together: {error}") from None
    if ZERO in common:  # nothing is selected, so no index is looked at
        tensors = {dim: views.expand(tensor, common) for dim, tensor in tensors.items()}
    positions = {dim: checked(tensor, x.shape[dim], wraps=True) for dim, tensor in tensors.items()}
    first = min(tensors) if max(tensors) - min(tensors) < len(tensors) else 0  # separated indices go to the front
    rest = [x.shape[dim] for dim in range(x.ndim) if dim not in tensors]

    def place(i: Shape) -> list[Index]:
        chosen, others = i[first : first + len(common)], iter(i[:first] + i[first + len(common) :])
        return [
            looked_up(positions[d], positions[d].broadcast_place(chosen)) if d in positions else next(others)
            for d in range(x.ndim)
        ]

    return (*rest[:first], *common, *rest[first:]), place


@lowers("__getitem__")
def get_item(x: Value, key: Any) -> Value:
    x, tensors = _split_key(x, key)
    return gathered(x, *_advanced(x, tensors)) if tensors else x


@lowers("__setitem__")
def with_item(x: Value, key: Any, value: Value | Number, accumulate: bool = False) -> Value:
    """`x` after the assignment."""
    part, tensors = _split_key(x, key)
    if not tensors and isinstance(value, Value) and value.definition is part.definition:  # the end of `x[key] += y`
        return x
    if not tensors:
        new = _fitted(part, part.shape, value)
    elif len(tensors) == 1 and _is_mask(mask := next(iter(tensors.values()))):
        dim = min(tensors)
        after = part.ndim - dim - mask.ndim
        if not x.context.same_shape(mask.shape, part.shape[dim : dim + mask.ndim]):
            raise IndexError(f"The shape of the mask {x.context.hints(mask.shape)} does not match the indexed tensor")
        if isinstance(value, Value) and any(extent is not ONE for extent in value.shape[: max(0, value.ndim - after)]):
            raise Unsupported(_MASK_REMEDY)
        fill = _fitted(part, part.shape, value)
        new = where(views.reshape(mask, [*mask.shape, *[1] * after]), part + fill if accumulate else fill, part)
    else:
        shape, place = _advanced(part, tensors)
        source = _fitted(part, shape, value)
        if accumulate:
            new = noted_as_patch(combined(SUM, part, place, source), SUM, part, place, source)
        else:
            new = overwritten(part, place, source)
    return written_through(x, lambda whole: _split_key(whole, key)[0], new, patch_of(new, part))


def _key(indices: Sequence[Value | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if item is None else item for item in indices)


lowers("index _unsafe_index")(lambda x, indices: get_item(x, _key(indices)))


@lowers("index_put _index_put_impl _unsafe_index_put")
def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    return with_item(x, _key(indices), values, accumulate)


def _scatter_into(x: Value, src: Value, view: Callable[[Value], Value]) -> Value:
    shape = view(x).shape
    if not x.context.same_shape(src.shape, shape):
        raise RuntimeError(f"expected src of shape {x.context.hints(shape)}, but got {x.context.hints(src.shape)}")
    return written_through(x, view, convert(src, x.dtype))


@lowers("slice_scatter")
def slice_scatter(x: Value, src: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    return _scatter_into(x, src, lambda whole: slices.slice_of(whole, dim, start, end, step))


@lowers("select_scatter")
def select_scatter(x: Value, src: Value, dim: int, index: Any) -> Value:
    return _scatter_into(x, src, lambda whole: slices.select(whole, dim, index))


@lowers("diagonal_scatter")
def diagonal_scatter(x: Value, src: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return _scatter_into(x, src, lambda whole: slices.diagonal(whole, offset, dim1, dim2))


def _fitted(like: Value, shape: Shape, value: Value | Number) -> Value:
    while isinstance(value, Value) and value.ndim > len(shape) and value.shape[0] is ONE:
        value = views.squeeze(value, 0)
    return copy(like.view(shape, lambda i: [ZERO] * like.ndim), value)


def written_through(x: Value, view: Any, new: Value, patch: Scatter | None = None) -> Value:
    """`x`, with `new` in the elements that `view(x)` shows. `patch` is what turns `view(x)` into `new`, if known."""
    marker = Cotangent(0, x.shape, x.dtype)  # stands for `x`, so that the view's own loads can be told from its
    seen = view(Value(x.context, marker, x.dtype))
    if seen.numel is ZERO:
        return x
    access: Expr = seen.definition.at(indices_of(seen.shape))
    while isinstance(access, Load) and access.source is not marker:
        access = open_load(access)
    inverse = invert(access.indices, x.shape, axes_of(seen.shape)) if isinstance(access, Load) else None
    if inverse is None:
        raise Unsupported("cannot write through this view. Build the result with torch.where or torch.cat.")
    if inverse.over:
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    value = inverse.of(new.at(indices_of(seen.shape)))
    if inverse.mask is FALSE:
        return x
    assert isinstance(access, Load)
    result, own = x.new(x.shape, lambda i: select(inverse.mask, value, x.at(i))), indices_of(seen.shape)
    patch = patch or Scatter(seen.definition, LAST, seen.shape, own, new.at(own), TRUE)
    places = dict(zip(axes_of(seen.shape), patch.indices, strict=True))
    indices = tuple(substitute(position, places) for position in access.indices)
    x.context.patches[result.definition] = Scatter(
        x.definition, patch.reducer, patch.domain, indices, patch.value, patch.mask
    )
    return result


@lowers("masked_fill", is_pointwise=True)
def masked_fill(x: Value, mask: Value, value: Value | Number) -> Value:
    return where(mask, filled(x.context, (), value, x.dtype), x)
