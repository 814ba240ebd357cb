"""Grouped matrix products (grouped GEMM). `offs` cuts one dimension into groups, and group[t] is the group of place t.

    2-D x 3-D    out[t, f] = sum(a[t, d] * b[group[t], d, f] for d)
    3-D x 2-D    out[m, t] = sum(a[group[t], m, d] * b[d, t] for d)
    2-D x 2-D    out[group[t], m, f] += a[m, t] * b[t, f]
    3-D x 3-D    a batched product, with no offsets

Places past the last offset are in no group. They are masked to zero and counted with the last group.
"""

from typing import Any

from opwright.ir import primitives as p
from opwright.ir.definitions import define_reduction
from opwright.ir.dtypes import INT32, INT64
from opwright.ir.index import ZERO, Index
from opwright.ir.reductions import SUM
from opwright.trace.lowerings.creation.constructors import chosen_dtype, filled
from opwright.trace.lowerings.indexing.gathers import looked_up
from opwright.trace.lowerings.indexing.scatters import combined
from opwright.trace.lowerings.linalg.contractions import contract
from opwright.trace.lowerings.reductions.segments import boundaries_passed
from opwright.trace.lowerings.shapes.views import matrix_transpose
from opwright.trace.table import lowers
from opwright.trace.value import Value, scalar


class _Groups:
    """The groups that offsets make of the first `length` rows of a matrix."""

    def __init__(self, offsets: Value, length: Index) -> None:
        self._length, self._last = length, scalar(offsets.numel - 1, INT64)
        self._passed = boundaries_passed(offsets, length)
        self._group = self._passed.map(lambda passed: p.minimum(passed, self._last))

    def of(self, row: Index) -> Index:
        return looked_up(self._group, [row])

    def masked(self, x: Value) -> Value:
        """Rows in no group become zero. They are often uninitialised, and a NaN there must not reach a gradient."""
        return x.new((self._length, x.shape[1]), lambda i: p.select(self._passed.at(i[:1]) <= self._last, x.at(i), 0))


@lowers("_grouped_mm", kinds="f")
def grouped_mm(
    a: Value, mat2: Value, offs: Value | None = None, bias: Value | None = None, out_dtype: Any = None
) -> Value:
    context, b = a.context, mat2
    if not {a.ndim, b.ndim} <= {2, 3}:
        raise RuntimeError(f"grouped_mm: each operand must be 2-D or 3-D, but they are {a.ndim}-D and {b.ndim}-D")
    if b.dtype is not a.dtype or chosen_dtype(out_dtype, a.dtype) is not a.dtype:
        raise RuntimeError(f"grouped_mm: the second operand and out_dtype must have the first one's dtype, {a.dtype}")
    if bias is not None:
        raise RuntimeError("grouped_mm takes no bias. Add it to the result.")
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise RuntimeError("grouped_mm needs offs if an operand is 2-D, and takes none if both are 3-D")
    if offs is not None and (offs.ndim != 1 or offs.dtype is not INT32):
        raise RuntimeError(f"grouped_mm: offs must be a vector of int32, but is {offs.ndim}-D {offs.dtype}")
    if 3 in (a.ndim, b.ndim):
        counts = [x.shape[0] for x in (a, b, offs) if x is not None and x.ndim != 2]
        if not (context.same(a.shape[-1], b.shape[-2]) and context.same(*counts)):
            raise RuntimeError(
                f"grouped_mm: shapes {context.hints(a.shape)} and {context.hints(b.shape)} must agree on the "
                f"contracted dimension, and the numbers of groups, {context.hints(counts)}, must be equal"
            )
    if offs is None:
        return contract([(a, "gmd"), (b, "gdf")], "gmf")
    if b.ndim == 3:
        return _grouped_by_row(a, b, offs)
    if a.ndim == 3:
        return matrix_transpose(_grouped_by_row(matrix_transpose(b), matrix_transpose(a), offs))
    return _grouped_along_reduction(matrix_transpose(a), b, offs)


def _grouped_by_row(x: Value, weights: Value, offsets: Value) -> Value:
    shape = x.shape[0], weights.shape[2]
    if weights.numel is ZERO or x.numel is ZERO:
        return filled(x.context, shape, 0, x.dtype)
    groups = _Groups(offsets, x.shape[0])
    rows = groups.masked(x)
    product = define_reduction(
        SUM, shape, x.shape[1:], lambda i, d: rows.at([i[0], *d]) * weights.at([groups.of(i[0]), *d, i[1]])
    )
    return groups.masked(Value(x.context, product, x.dtype))


def _grouped_along_reduction(x: Value, y: Value, offsets: Value) -> Value:
    context = x.context
    # The two may have different amounts of padding after the last group.
    is_shorter = context.same(x.shape[0], y.shape[0]) or context.at_least(y.shape[0], x.shape[0])
    length = (x if is_shorter else y).shape[0]
    zeros = filled(context, [offsets.numel, x.shape[1], y.shape[1]], 0, x.dtype)
    if zeros.numel is ZERO or length is ZERO:
        return zeros
    groups = _Groups(offsets, length)
    left, right = groups.masked(x), groups.masked(y)
    outer = x.new((length, *zeros.shape[1:]), lambda i: left.at(i[:2]) * right.at([i[0], i[2]]))
    return combined(SUM, zeros, lambda i: (groups.of(i[0]), *i[1:]), outer)
