"""Reductions over ragged segments and over bins. Each is a scatter, so it costs time in proportion to its data."""

import math

from opwright.ir import primitives as p
from opwright.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from opwright.ir.expressions import Expr
from opwright.ir.index import ZERO, Index, IndexLike, Shape
from opwright.ir.reductions import SUM
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.lowerings.indexing.gathers import checked, looked_up
from opwright.trace.lowerings.indexing.scatters import combined, reduced
from opwright.trace.lowerings.reductions.scans import cumsum
from opwright.trace.lowerings.shapes.padding import constant_pad
from opwright.trace.lowerings.shapes.slices import strided_range
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, elementwise, normalise_dim, replaced, scalar

# For each reduction, its name as a scatter and its value over no elements.
_REDUCTIONS = {
    **dict.fromkeys(["sum", "mean"], ("sum", 0.0)),
    **dict.fromkeys(["max", "amax"], ("amax", -math.inf)),
    **dict.fromkeys(["min", "amin"], ("amin", math.inf)),
    "prod": ("prod", 1.0),
}


def boundaries_passed(boundaries: Value, length: Index) -> Value:
    """out[..., t] = count(boundaries[..., s] <= t for s), for t < length.

    It is the running sum of a mark at each boundary. Boundaries that decrease, or are not in 0 to `length`, make the
    call raise `IndexError`.
    """
    context, rows, boundaries = boundaries.context, boundaries.shape[:-1], convert(boundaries, INT64)
    previous = constant_pad(boundaries, [1, -1]) if boundaries.numel is not ZERO else boundaries
    in_order = elementwise(lambda before, at: p.check_index(before <= at, at), previous, boundaries)
    places = checked(in_order, length + 1)
    unmarked, ones = filled(context, [*rows, length + 1], 0, INT64), filled(context, places.shape, 1, INT64)
    marks = combined(SUM, unmarked, lambda i: (*i[:-1], looked_up(places, i)), ones)
    return cumsum(strided_range(marks, len(rows), 0, length), -1)


def _offsets_of(lengths: Value, total: Index, is_whole: bool) -> Value:
    offsets = constant_pad(cumsum(lengths, -1), [1, 0])

    def covering(i: Shape) -> Expr:
        return p.check_index(p.eq(offsets.at([*i[:-1], lengths.shape[-1]]), scalar(total, INT64)), offsets.at(i))

    return offsets.new(offsets.shape, covering) if is_whole else offsets


@lowers("segment_reduce", kinds="f")
def segment_reduce(
    data: Value,
    reduce: str,
    *,
    lengths: Value | None = None,
    indices: Value | None = None,
    offsets: Value | None = None,
    dim: int = 0,
    unsafe: bool = False,
    initial: Number | None = None,
) -> Value:
    context, dim, given = data.context, normalise_dim(dim, data.ndim), offsets or lengths
    if given is None or indices is not None:
        raise RuntimeError("segment_reduce(): give either lengths or offsets, and no indices")
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce argument must be either sum, prod, mean, max or min, got {reduce}")
    if given.dtype not in (INT32, INT64):
        raise NotImplementedError(f"segment_reduce(): lengths and offsets must be int32 or int64, not {given.dtype}")
    if not data.ndim or given.ndim != dim + 1 or not context.same_shape(given.shape[:-1], data.shape[:dim]):
        raise RuntimeError(
            f"segment_reduce(): for axis {dim} of data of shape {context.hints(data.shape)}, lengths or offsets need "
            f"the dimensions before that axis and one more, but have shape {context.hints(given.shape)}"
        )
    covers_data = offsets is None and not unsafe
    bounds = offsets or _offsets_of(given, data.shape[dim], covers_data)
    (count,) = context.shape([bounds.shape[-1] - 1])

    # Segment s has slot s + 1. The first and last slots take what is in no segment, and are then dropped.
    slots = boundaries_passed(bounds, data.shape[dim])

    def if_in_a_segment(i: Shape) -> Expr:
        slot = slots.at(i[: dim + 1])
        return p.select((slot > 0) & (slot <= scalar(count, INT64)), data.at(i), 0)

    name, identity = _REDUCTIONS[reduce]
    start = filled(context, replaced(data.shape, dim, count + 2), identity, data.dtype)
    source = data if covers_data else data.new(data.shape, if_in_a_segment)
    totals = reduced(
        start, lambda i: replaced(i, dim, looked_up(slots, i[: dim + 1])), source, name, name in ("sum", "prod")
    )

    def element(i: Shape) -> Expr:
        value = totals.at(replaced(i, dim, i[dim] + 1))
        if initial is not None:
            value = _with_initial(name, value, scalar(initial, data.dtype))
        if reduce != "mean":
            return value
        length = bounds.at([*i[:dim], i[dim] + 1]) - bounds.at(i[: dim + 1])
        mean = value / p.cast(p.maximum(length, 1), value.dtype)
        return p.select(length > 0, mean, math.nan) if initial is None else mean

    return data.new(replaced(data.shape, dim, count), element)


def _with_initial(name: str, value: Expr, initial: Expr) -> Expr:
    """An extreme that ties with `initial` keeps its whole gradient."""
    if name in ("sum", "prod"):
        return value + initial if name == "sum" else value * initial
    return p.select((initial > value if name == "amax" else initial < value) | p.is_nan(initial), initial, value)


lowers("segment_reduce.default", kinds="f")(
    lambda data, reduce, *, axis=0, **options: segment_reduce(data, reduce, dim=axis, **options)
)


@lowers("bincount", kinds="iu")
def bincount(x: Value, weights: Value | None = None, minlength: IndexLike = 0) -> Value:
    """There are exactly `minlength` bins, where PyTorch would add more for a larger value."""
    context = x.context
    if x.ndim != 1 or (weights is not None and not context.same_shape(weights.shape, x.shape)):
        raise RuntimeError("bincount needs a vector of integers, and any weights must have its shape")
    (bins,) = context.shape([minlength])
    if x.numel is ZERO:
        return filled(context, [bins], 0, INT64)
    if bins is ZERO:
        raise Unsupported("the shape of bincount depends on data. Give it a minlength above every value.")
    if weights is None:
        weights = filled(context, x.shape, 1, INT64)
    elif weights.dtype is not FLOAT32:
        weights = convert(weights, FLOAT64)
    places = checked(convert(x, INT64), bins)
    return combined(SUM, filled(context, [bins], 0, weights.dtype), lambda i: [looked_up(places, i)], weights)
