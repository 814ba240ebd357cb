"""A reduction of a few terms, written out."""

from functools import reduce

from opwright.ir.dtypes import INT64
from opwright.ir.expressions import Expr, const, is_constant, operands_of
from opwright.ir.index import Axis, index, substitute
from opwright.ir.primitives import eq, fma, is_nan, mul, select
from opwright.ir.reductions import ARGMAX, SUM, Reduce, Reducer


def unrolled(reduction: Reduce, axis: Axis, count: int, fuses: bool) -> Expr:
    """If `fuses`, a sum of products takes fused multiply-adds, as its loop would."""
    combined = combine_along(reduction.reducer, reduction.body, axis, count, fuses)
    others = tuple(other for other in reduction.over if other is not axis)
    return Reduce.build(reduction.reducer, others, combined) if others else combined


def combine_along(reducer: Reducer, body: Expr, axis: Axis, count: int, fuses: bool) -> Expr:
    choice = operands_of(body, select)
    if choice and reducer is SUM and is_constant(choice[2], 0) and axis not in choice[0].axes:
        return select(choice[0], combine_along(reducer, choice[1], axis, count, fuses), 0)
    terms = [substitute(body, {axis: index(position)}) for position in range(count)]
    if reducer.finds_position:
        best = terms[0]
        place: Expr = const(0, INT64)
        for position, term in enumerate(terms[1:], 1):
            wins = (term > best if reducer is ARGMAX else term < best) | (is_nan(term) & eq(best, best))
            best, place = select(wins, term, best), select(wins, position, place)
        return place

    def step(result: Expr, term: Expr) -> Expr:
        factors = operands_of(term, mul)
        fused = reducer is SUM and factors and term.dtype.is_float and fuses
        return fma(*factors, result) if fused else reducer.combine(result, term)

    return reduce(step, terms)
