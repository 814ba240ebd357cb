"""Finding values among others. `isin` compares every pair, which is fast for the short tables that ops use."""

from collections.abc import Callable
from typing import Any

from opwright.ir import primitives as p
from opwright.ir.dtypes import INT32, INT64
from opwright.ir.expressions import Expr, Lookup
from opwright.ir.index import Shape
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.creation.constructors import as_tensor
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.lowerings.indexing.gathers import gather
from opwright.trace.lowerings.reductions.aggregates import any_over, sum_over
from opwright.trace.lowerings.shapes.views import flatten, unsqueeze
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, elementwise, promote, scalar, to_torch

_LONGEST_COUNTED = 32  # a longer table is bisected


@lowers("isin", kinds="iuf")
def isin(
    context: TraceContext, elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Value:
    dtype = promote(context, [elements, test_elements])
    values, table = (as_tensor(context, given, to_torch(dtype)) for given in (elements, test_elements))
    found = any_over(elementwise(p.eq, unsqueeze(values, -1), flatten(table)), -1)
    return found.map(lambda hit: ~hit) if invert else found


@lowers("searchsorted")
def searchsorted(
    sorted_sequence: Value,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    context, table = sorted_sequence.context, sorted_sequence if sorter is None else gather(sorted_sequence, -1, sorter)
    values = (
        input if isinstance(input, Value) else as_tensor(context, input, to_torch(promote(context, [table, input])))
    )
    if not table.ndim or (table.ndim > 1 and not context.same_shape(table.shape[:-1], values.shape[:-1])):
        raise RuntimeError("searchsorted: the boundaries must be 1-D, or match the input but for the last dimension")
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side must be 'left' or 'right' and agree with `right`, but got {side!r}")
    is_right = right or side == "right"

    def is_past(a: Expr, bound: Expr) -> Expr:
        return ~(a < bound if is_right else a <= bound)  # negated, so that a NaN goes after every boundary

    if context.at_least(_LONGEST_COUNTED, table.shape[-1]):
        passed = elementwise(is_past, unsqueeze(values, -1), unsqueeze(table, -2) if table.ndim > 1 else table)
        found = sum_over(passed, -1, dtype=to_torch(INT32))
    else:
        found = _bisected(table, values, is_past)
    return convert(found, INT32 if out_int32 else INT64)


def _bisected(table: Value, values: Value, is_past: Callable[[Expr, Expr], Expr]) -> Value:
    context, count = table.context, table.shape[-1]
    dtype = promote(context, [table, values]).compute
    steps = next(n for n in range(8, 68, 4) if context.at_least(2**n - 1, count))  # in fours, for few distinct kernels

    def element(i: Shape) -> Expr:
        low, high = scalar(0, INT64), scalar(count, INT64)
        for _ in range(steps):
            middle = (low + high) >> 1
            bound = table.at([*i[: table.ndim - 1], Lookup.build(p.minimum(middle, scalar(count - 1, INT64)))])
            goes_on = is_past(p.cast(values.at(i), dtype), p.cast(bound, dtype)) & (low < high)
            low, high = p.select(goes_on, middle + 1, low), p.select(goes_on, high, middle)
        return low

    return values.new(values.shape, element, INT64)


@lowers("bucketize")
def bucketize(x: Value | Number, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({boundaries.ndim})")
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)
