"""Laying tensors side by side."""

from collections.abc import Sequence

from opwright.ir.expressions import TRUE, Expr, NotNegative
from opwright.ir.index import ZERO, Shape, total
from opwright.ir.primitives import row_major, select
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.lowerings.shapes.views import at_least, at_least_3d, reshape, unsqueeze
from opwright.trace.table import lowers
from opwright.trace.value import Value, normalise_dim, promote, replaced

_GROUP = 8


@lowers("cat concat concatenate")
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    if not tensors:
        raise ValueError("cat expects a non-empty list of tensors")
    context = tensors[0].context
    if any(not tensor.ndim for tensor in tensors):
        raise RuntimeError("a zero-dimensional tensor cannot be concatenated")
    dtype = promote(context, tensors)
    parts = [convert(tensor, dtype) for tensor in tensors if tensor.shape != (ZERO,)] or [convert(tensors[0], dtype)]
    if parts[0].shape == (ZERO,):
        return parts[0]
    dim = normalise_dim(dim, parts[0].ndim)
    for part in parts:
        if part.ndim != parts[0].ndim or not context.same_shape(
            replaced(part.shape, dim), replaced(parts[0].shape, dim)
        ):
            shapes = [context.hints(part.shape) for part in parts]
            raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}, but they are {shapes}")
    shape = replaced(parts[0].shape, dim, total(part.shape[dim] for part in parts))
    filled = [part for part in parts if part.shape[dim] is not ZERO] or parts[:1]
    # A part's start is the sum of the lengths before it, so ungrouped, the terms would grow as the count squared.
    if min(len(filled), len(shape[dim].terms)) > 2 * _GROUP:
        groups = [cat(filled[start : start + _GROUP], dim) for start in range(0, len(filled), _GROUP)]
        return cat([g.new(replaced(g.shape, dim, context.named(g.shape[dim])), g.at) for g in groups], dim)
    return parts[0].new(shape, lambda i: row_major(_joined(filled, dim, i, TRUE)))


def _joined(parts: Sequence[Value], dim: int, i: Shape, mask: Expr) -> Expr:
    if len(parts) == 1:
        return parts[0].at(i, mask)
    half = len(parts) // 2
    position = i[dim] - total(part.shape[dim] for part in parts[:half])
    is_later = NotNegative.build(position)
    later = _joined(parts[half:], dim, replaced(i, dim, position), mask & is_later)
    return select(is_later, later, _joined(parts[:half], dim, i, mask & ~is_later))


@lowers("stack")
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    context = _non_empty(tensors)[0].context
    if not all(context.same_shape(tensor.shape, tensors[0].shape) for tensor in tensors):
        raise RuntimeError(
            f"stack expects each tensor to be equal size, but got {[context.hints(t.shape) for t in tensors]}"
        )
    return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


def _non_empty(tensors: Sequence[Value]) -> Sequence[Value]:
    if not tensors:
        raise RuntimeError("expected a non-empty list of tensors")
    return tensors


lowers("vstack row_stack")(lambda tensors: cat([at_least(x, 2) for x in _non_empty(tensors)]))
lowers("hstack")(lambda tensors: cat([at_least(x, 1) for x in _non_empty(tensors)], int(tensors[0].ndim > 1)))
lowers("dstack")(lambda tensors: cat([at_least_3d(x) for x in _non_empty(tensors)], 2))


@lowers("column_stack")
def column_stack(tensors: Sequence[Value]) -> Value:
    return cat([x if x.ndim > 1 else reshape(x, [x.numel, 1]) for x in _non_empty(tensors)], 1)
