"""The cotangent of each term of a reduction, given that of its result."""

from opwright.autodiff.flows import Flow
from opwright.ir.definitions import Define, defined
from opwright.ir.expressions import Expr
from opwright.ir.primitives import cast, detach, eq, select, where, with_gradient_of
from opwright.ir.reductions import MIN, PRODUCT, SUM, Reduce, Reducer


def term_flow(reduction: Define, flow: Flow) -> Flow:
    body = reduction.body
    assert isinstance(body, Reduce)
    if body.reducer is SUM:
        return flow
    term = body.body

    def reduced(reducer: Reducer, term: Expr) -> Expr:
        return defined(reduction.shape, Reduce.build(reducer, body.over, term)).element

    def other_terms(is_apart: Expr) -> Expr:
        """Their product, without dividing by a term that is set apart. If several are, they must be zeros."""
        rest, apart, count = where(is_apart, 1, term), where(is_apart, term, 0), cast(is_apart, term.dtype)
        others_apart = reduced(SUM, count) - count
        factor = where(eq(others_apart, 0), 1, where(eq(others_apart, 1), reduced(SUM, apart) - apart, 0))
        return reduced(PRODUCT, rest) / rest * factor

    if body.reducer is PRODUCT:
        # Dividing by a tiny term gives the right value, but its derivative is the difference of two huge numbers.
        is_zero, is_least = eq(term, 0), eq(abs(term), reduced(MIN, detach(abs(term))))
        is_tiny = is_zero | (is_least & eq(reduced(SUM, cast(is_least, term.dtype)), 1))
        return Flow(flow.value * with_gradient_of(other_terms(is_zero), other_terms(is_tiny)), flow.live)

    # A maximum or a minimum: ties share the gradient. A NaN result matches no term, and 1/0 makes every share NaN.
    hit = eq(term, reduction.element)
    share = flow.value / reduced(SUM, cast(hit, term.dtype))
    return Flow(select(hit, share, share * 0), flow.live)
