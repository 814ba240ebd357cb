"""Finding values among others. Each compares every pair, which is fast for the short tables that ops use."""

from typing import Any

from opwright.ir import primitives as p
from opwright.ir.dtypes import INT32, INT64
from opwright.trace.context import Context
from opwright.trace.lowerings.casts import convert
from opwright.trace.lowerings.constructors import as_tensor
from opwright.trace.lowerings.reductions import any_over, sum_over
from opwright.trace.lowerings.views import flatten, unsqueeze
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, elementwise, promote, to_torch


@lowers("isin", kinds="iuf")
def isin(
    context: Context, elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Value:
    dtype = promote(context, [elements, test_elements])
    values, table = (as_tensor(context, given, to_torch(dtype)) for given in (elements, test_elements))
    found = any_over(elementwise(p.eq, unsqueeze(values, -1), flatten(table)), -1)
    return found.map(lambda hit: ~hit) if invert else found


@lowers("searchsorted")
def searchsorted(
    sorted_sequence: Value, input: Any, *, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Value:
    context, table = sorted_sequence.context, sorted_sequence
    values = (
        input if isinstance(input, Value) else as_tensor(context, input, to_torch(promote(context, [table, input])))
    )
    if not table.ndim or (table.ndim > 1 and not context.same_shape(table.shape[:-1], values.shape[:-1])):
        raise RuntimeError("searchsorted: the boundaries must be 1-D, or match the input but for the last dimension")
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side must be 'left' or 'right' and agree with `right`, but got {side!r}")
    is_right = right or side == "right"
    table = unsqueeze(table, -2) if table.ndim > 1 else table
    # Negated, so that a NaN goes after every boundary.
    passed = elementwise(lambda a, bound: ~(a < bound if is_right else a <= bound), unsqueeze(values, -1), table)
    return convert(sum_over(passed, -1, dtype=to_torch(INT32)), INT32 if out_int32 else INT64)


@lowers("bucketize")
def bucketize(x: Value | Number, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({boundaries.ndim})")
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)
