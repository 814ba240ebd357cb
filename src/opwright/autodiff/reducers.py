"""The cotangent of each term of a reduction, given that of its result."""

from opwright.autodiff.flows import Flow
from opwright.ir.definitions import Define, defined
from opwright.ir.expressions import Expr
from opwright.ir.primitives import cast, eq, select, where
from opwright.ir.reductions import PRODUCT, SUM, Reduce, Reducer


def term_flow(reduction: Define, flow: Flow) -> Flow:
    body = reduction.body
    assert isinstance(body, Reduce)
    if body.reducer is SUM:
        return flow

    def reduced(reducer: Reducer, term: Expr) -> Expr:
        return defined(reduction.shape, Reduce.build(reducer, body.over, term)).element

    term = body.body
    if body.reducer is PRODUCT:
        # The product of the other terms, without dividing by a zero. With z zeros among them it is the product of
        # their non-zero part times 1, that one zero, or 0. The zero is kept as a sum, for its second derivative.
        is_zero = eq(term, 0)
        nonzero, zero, count = where(is_zero, 1, term), where(is_zero, term, 0), cast(is_zero, term.dtype)
        other_zeros = reduced(SUM, count) - count
        factor = where(eq(other_zeros, 0), 1, where(eq(other_zeros, 1), reduced(SUM, zero) - zero, 0))
        return Flow(flow.value * (reduced(PRODUCT, nonzero) / nonzero * factor), flow.live)

    # A maximum or a minimum: ties share the gradient. A NaN result matches no term, and 1/0 makes every share NaN.
    hit = eq(term, reduction.element)
    share = flow.value / reduced(SUM, cast(hit, term.dtype))
    return Flow(select(hit, share, share * 0), flow.live)
