"""Differences and sums of neighbouring elements."""

from opwright.ir.dtypes import BOOL
from opwright.trace.lowerings.reductions.aggregates import sum_over
from opwright.trace.lowerings.shapes.joins import cat
from opwright.trace.lowerings.shapes.slices import slice_of
from opwright.trace.lowerings.shapes.views import at_least, reshape
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, elementwise, normalise_dim


@lowers("diff")
def diff(x: Value, n: int = 1, dim: int = -1, prepend: Value | None = None, append: Value | None = None) -> Value:
    if n < 0 or not x.ndim:
        raise RuntimeError(f"diff needs a dimension and an order that is not negative, but got {x.ndim} and {n}")
    x = cat([part for part in (prepend, x, append) if part is not None], dim) if n else x
    for _ in range(n):
        x = elementwise(lambda a, b: a ^ b if a.dtype is BOOL else a - b, slice_of(x, dim, 1), slice_of(x, dim, 0, -1))
    return x


@lowers("trapezoid trapz", kinds="iuf")
def trapezoid(y: Value, x: Value | None = None, *, dx: Number = 1, dim: int = -1) -> Value:
    dim = normalise_dim(dim, y.ndim)
    heights = slice_of(y, dim, 1) + slice_of(y, dim, 0, -1)
    if x is None:
        return sum_over(heights, dim) / 2 * dx
    if x.ndim == 1 and not y.context.same(x.numel, y.shape[dim]):
        raise RuntimeError("trapezoid: There must be one `x` value for each sample point")
    points = reshape(x, [x.numel] + [1] * (y.ndim - 1 - dim)) if x.ndim == 1 else x
    return sum_over(heights * diff(at_least(points, y.ndim), 1, dim), dim) / 2
