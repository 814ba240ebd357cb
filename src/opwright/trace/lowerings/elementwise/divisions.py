"""Division and remainders, with each of PyTorch's ways of rounding."""

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.expressions import Expr
from opwright.ir.primitives import cast, eq, ne, select
from opwright.trace.lowerings.elementwise.casts import as_step
from opwright.trace.table import lowers, pointwise
from opwright.trace.value import Number, Value


def _nonzero(divisor: Expr) -> Expr:
    return p.check_divisor(ne(divisor, 0), divisor)


def _truncated_quotient(x: Expr, other: Expr) -> Expr:
    return as_step(p.trunc(x / other), x + other) if x.dtype.is_float else p.quotient(x, _nonzero(other))


def _truncated_remainder(x: Expr, other: Expr) -> Expr:
    return el.fmod(x, other) if x.dtype.is_float else p.remainder(x, _nonzero(other))


def _rounds_down_further(rest: Expr, divisor: Expr) -> Expr:
    return ne(rest, 0) & ne(rest < 0, divisor < 0)


def floored_quotient(x: Expr, other: Expr) -> Expr:
    rest = _truncated_remainder(x, other)
    step = cast(_rounds_down_further(rest, other), x.dtype)
    if not x.dtype.is_float:
        return _truncated_quotient(x, other) - step
    # As in Python: through the exact remainder, because floor(1 / 0.1) would be 10 where the answer is 9.
    whole = p.round_even((x - rest) / other - step)
    value = select(eq(other, 0), x / other, select(eq(whole, 0), p.copysign(0, x / other), whole))
    return as_step(value, x + other)


def floored_remainder(x: Expr, other: Expr) -> Expr:
    rest = _truncated_remainder(x, other)
    return select(_rounds_down_further(rest, other), rest + other, rest)


pointwise("fmod")(_truncated_remainder)
pointwise("remainder")(floored_remainder)
floor_divide = pointwise("floor_divide")(floored_quotient)
trunc_divide = pointwise()(_truncated_quotient)
true_divide = pointwise("true_divide", floating=True)(lambda x, other: x / other)


@lowers("div divide", is_pointwise=True)
def divide(x: Value | Number, other: Value | Number, *, rounding_mode: str | None = None) -> Value:
    return {None: true_divide, "floor": floor_divide, "trunc": trunc_divide}[rounding_mode](x, other)
