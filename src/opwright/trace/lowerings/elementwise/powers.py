"""Powers, roots and the logarithm, which notice when they complete a norm or a log-sum-exp."""

import math
from collections.abc import Callable

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.definitions import Define, Load
from opwright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from opwright.ir.expressions import Apply, Const, Expr, const, is_constant, operands_of
from opwright.ir.node import postorder
from opwright.ir.primitives import cast, eq, select, where
from opwright.ir.reductions import SUM, Reduce
from opwright.trace.lowerings.elementwise.casts import as_step
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, elementwise

_LARGEST_MULTIPLIED_OUT = 4  # further products would pass 4 ULP
_LARGEST_WIDENED = 7  # so these are taken in float64, which holds that power of any float32


def _defining(expr: Expr) -> Expr:
    while isinstance(expr, Load) and isinstance(expr.source, Define):
        expr = expr.source.body
    return expr


def _is_sum_of(x: Value | Number, is_term: Callable[[Expr], bool]) -> bool:
    """Whether `x` adds up such terms, each perhaps scaled by a number."""

    def parts(expr: Expr) -> list[Expr]:
        if isinstance(expr, Reduce) and expr.reducer is SUM:
            inner = [expr.body]
        elif isinstance(expr, Apply) and not is_term(expr) and expr.primitive in (p.add, p.CAST, p.row_major):
            inner = list(expr.operands)
        elif isinstance(expr, Apply) and not is_term(expr) and expr.primitive in (p.mul, p.div):
            inner = [operand for operand in expr.operands if isinstance(operand, Load) or operand.axes]
            inner = inner if len(inner) == 1 and (expr.primitive is p.mul or inner[0] is expr.operands[0]) else []
        else:
            inner = []
        return list(map(_defining, inner))

    if not isinstance(x, Value) or not isinstance(x.definition, Define):
        return False
    return all(is_term(node) for node in postorder([_defining(x.definition.body)], parts) if not parts(node))


def _is_square(expr: Expr) -> bool:
    factors = operands_of(expr, p.mul)
    return bool(factors) and factors[0] is factors[1]


def _is_magnitude(expr: Expr) -> bool:
    """A square, or a power of an absolute value."""
    pending = [expr]
    while pending:
        expr = _defining(pending.pop())
        factors, raised = operands_of(expr, p.mul), operands_of(expr, el.power) or operands_of(expr, p.sqrt)
        if raised and isinstance(raised[-1], Const) and raised[-1].value % 2 == 0:
            continue
        if raised or (factors and factors[0] is not factors[1]):
            pending += raised[:1] or factors
        elif not factors and not operands_of(expr, p.absolute):
            return False
    return True


def root_of_norm(total: Expr, root: Expr) -> Expr:
    """`root`, whose slope is infinite where `total` is zero. The gradient there is taken to be zero."""
    return p.with_gradient_of(root, where(eq(total, 0), 0, root))


def sqrt_of_squares(total: Expr) -> Expr:
    """The same for a square root. Squares have finite slopes, so a plain zero will do, and the sum needs no mask."""
    return p.with_gradient_of(p.sqrt(total), p.sqrt(select(eq(total, 0), 1, total)))


@lowers("sqrt", is_pointwise=True)
def sqrt(x: Value) -> Value:
    if _is_sum_of(x, _is_square):
        return elementwise(sqrt_of_squares, x, floating=True)
    is_norm = _is_sum_of(x, _is_magnitude)
    return elementwise(lambda a: root_of_norm(a, p.sqrt(a)) if is_norm else p.sqrt(a), x, floating=True)


def log_of_exponentials(total: Expr) -> Expr:
    return where(eq(total, 0), -math.inf, el.log(total))


@lowers("log", is_pointwise=True)
def log(x: Value) -> Value:
    is_log_sum_exp = _is_sum_of(x, lambda term: bool(operands_of(term, el.exp)))
    return elementwise(log_of_exponentials if is_log_sum_exp else el.log, x, floating=True)


@lowers("square", is_pointwise=True)
def square(x: Value) -> Value:
    return power(x, 2)


@lowers("pow", is_pointwise=True)
def power(x: Value | Number, exponent: Value | Number) -> Value:
    if isinstance(x, Value) and isinstance(exponent, float) and exponent == 0.5:
        return sqrt(x)
    context = next(operand.context for operand in (x, exponent) if isinstance(operand, Value))
    is_norm = isinstance(exponent, float | Expr) and _is_sum_of(x, _is_magnitude)

    def element(base: Expr, raised_to: Expr) -> Expr:
        if not base.dtype.is_float:
            return _integer_power(base, raised_to)
        value = float_power(base, raised_to, context.precise(base.dtype))
        return root_of_norm(select(raised_to < 1, base, 1), value) if is_norm else value

    return elementwise(element, x, exponent)


@lowers("float_power", is_pointwise=True)
def double_power(x: Value | Number, exponent: Value | Number) -> Value:
    return power(*(v.map(lambda a: cast(a, FLOAT64), FLOAT64) if isinstance(v, Value) else v for v in (x, exponent)))


def float_power(base: Expr, exponent: Expr, widest: DType = FLOAT32) -> Expr:
    if isinstance(exponent, Const):
        count = abs(exponent.value)
        if count == 0:
            return as_step(const(1, base.dtype), base)
        if count == 0.5 or exponent.value in (-1, -2, *range(1, _LARGEST_MULTIPLIED_OUT + 1)):
            positive = p.sqrt(base) if count == 0.5 else _multiplied_out(base, int(count))
            # The reciprocal's own gradient would be 0 * inf at zero, where the power rule gives an infinity.
            return positive if exponent.value > 0 else _reciprocal_power(base, positive, count)
        if base.dtype.size < widest.size and exponent.value in range(_LARGEST_MULTIPLIED_OUT + 1, _LARGEST_WIDENED + 1):
            return cast(_multiplied_out(cast(base, FLOAT64), int(count)), FLOAT32)
    return el.exp2(exponent) if is_constant(base, 2) else el.power(base, exponent)


def _reciprocal_power(base: Expr, positive: Expr, count: float) -> Expr:
    return p.with_gradient_of(1 / positive, el.power(base, -count)) if count == 2 else 1 / positive


def _multiplied_out(base: Expr, count: int) -> Expr:
    if count <= 1:
        return base if count else const(1, base.dtype)
    half = _multiplied_out(base, count // 2)
    return half * half * base if count % 2 else half * half


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype is BOOL:
        return base | ~exponent
    if isinstance(exponent, Const) and exponent.value >= 0:
        return _multiplied_out(base, exponent.value)
    result: Expr = const(1, base.dtype)
    squared = base
    for bit in range(8 * base.dtype.size - (base.dtype.kind == "i")):
        result = select(eq((exponent >> bit) & 1, 1), result * squared, result)
        squared = squared * squared
    return select((exponent < 0) & ~eq(abs(cast(base, INT64)), 1), 0, result)
