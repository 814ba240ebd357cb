"""Distances between all pairs of points."""

import math
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.dtypes import FLOAT32, INT64
from opwright.ir.expressions import Expr, Lookup, NotNegative
from opwright.ir.index import ZERO, Index, Shape
from opwright.ir.primitives import cast, eq, select, sign, sqrt
from opwright.trace.lowerings.pullbacks import zeros
from opwright.trace.lowerings.reductions.aggregates import sum_over, vector_norm
from opwright.trace.lowerings.shapes.views import unsqueeze
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Value, elementwise, scalar


@lowers("cdist _cdist_forward", autocast=Autocast.FLOAT32, kinds="f")
def cdist(x1: Value, x2: Value, p: Any = 2.0, compute_mode: Any = None) -> Value:
    """Always exact, whatever the mode."""
    context = x1.context
    if x1.dtype is not x2.dtype:
        raise RuntimeError(f"cdist expected tensors of one dtype, but got {x1.dtype} and {x2.dtype}")
    if min(x1.ndim, x2.ndim) < 2 or not context.same(x1.shape[-1], x2.shape[-1]) or context.holds(p < 0):
        shapes = f"{context.hints(x1.shape)} and {context.hints(x2.shape)}"
        raise RuntimeError(f"cdist needs shapes (..., M, K) and (..., N, K) and p >= 0, but got {shapes}")
    return vector_norm(unsqueeze(x1, -2) - unsqueeze(x2, -3), 1 if x1.shape[-1] is ZERO else p, -1)


def _slopes(grad: Value, differences: Value, p: Any, distances: Value) -> Value:
    """The gradient of each difference, from the saved norms. As in PyTorch, tied maxima each get all of it."""
    order = scalar(p, grad.dtype)
    is_order = {value: grad.context.holds(eq(order, value)) for value in (0, 1, 2, math.inf)}

    def element(g: Expr, d: Expr, norm: Expr) -> Expr:
        if is_order[0] or is_order[1]:
            return g * sign(d) * order
        if is_order[math.inf]:
            return select(eq(abs(d), norm), g * sign(d), 0)
        if is_order[2]:
            return d * select(eq(norm, 0), 0, g / norm)
        return select(eq(d, 0), 0, g * sign(d) * el.power(abs(d) / norm, order - 1))

    return elementwise(element, unsqueeze(grad, -1), differences, unsqueeze(distances, -1))


@lowers("_cdist_backward", kinds="f")
def cdist_backward(grad: Value, x1: Value, x2: Value, p: Any, distances: Value) -> Value:
    if grad.numel is ZERO:
        return zeros(x1, x1.shape)
    return sum_over(_slopes(grad, unsqueeze(x1, -2) - unsqueeze(x2, -3), p, distances), -2)


def _pairs_before(row: Index, count: Index) -> Index:
    return row * (count * 2 - row - 1) // 2


@lowers("pdist _pdist_forward", autocast=Autocast.FLOAT32, kinds="f")
def pdist(x: Value, p: Any = 2.0) -> Value:
    if x.ndim != 2 or x.context.holds(p < 0):
        raise RuntimeError(f"pdist needs a matrix and p >= 0, but got {x.ndim} dimensions")
    context, count = x.context, x.shape[0]
    if not context.at_least(count, 2):
        return zeros(x, [0])

    def differences(i: Shape) -> Expr:
        # Counted from the end, the rows have 1, 2, 3, ... pairs. The float root can be off by one either way.
        back = scalar(_pairs_before(count, count) - 1 - i[0], INT64)
        guess = cast((sqrt(cast(back, FLOAT32) * 8 + 1) - 1) * 0.5, INT64)
        before = guess * (guess + 1) >> 1
        rows = guess + cast(before + guess < back, INT64) - cast(before > back, INT64)
        first, second = count - 2 - Lookup.build(rows), count - 1 - Lookup.build(back - (rows * (rows + 1) >> 1))
        return x.at([first, i[1]]) - x.at([second, i[1]])

    shape = context.shape([_pairs_before(count, count), x.shape[1]])
    return vector_norm(x.new(shape, differences), 1 if x.shape[1] is ZERO else p, -1)


@lowers("_pdist_backward", kinds="f")
def pdist_backward(grad: Value, x: Value, p: Any, distances: Value) -> Value:
    count = x.shape[0]
    if not all(x.context.same_shape(pairs.shape, [_pairs_before(count, count)]) for pairs in (grad, distances)):
        raise RuntimeError("pdist's backward needs one gradient and one distance for each pair of rows")

    def as_matrix(pairs: Value) -> Value:
        def upper(row: Index, column: Index) -> Expr:
            is_above = NotNegative.build(column - row - 1)
            return select(is_above, pairs.at([_pairs_before(row, count) + column - row - 1], is_above), 0)

        return pairs.new([count, count], lambda i: upper(*i) + upper(*i[::-1]))

    return cdist_backward(as_matrix(grad), x, x, p, as_matrix(distances))
