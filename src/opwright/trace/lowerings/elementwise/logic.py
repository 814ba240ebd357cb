"""Comparisons, tests, selection, and the logical, bit and integer operators."""

import math
from collections.abc import Callable

from opwright.ir import primitives as p
from opwright.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from opwright.ir.expressions import FALSE, TRUE, Expr
from opwright.ir.primitives import cast, eq, is_infinite, is_nan, lazy_select, ne, select
from opwright.trace.context import Unsupported
from opwright.trace.table import lowers, pointwise
from opwright.trace.value import Number, Value, elementwise, promote, scalar


def _comparison(names: str, compare: Callable[[Expr, Expr], Expr]) -> Callable[[Value, Value | Number], Value]:
    def lowering(x: Value, other: Value | Number) -> Value:
        dtype = promote(x.context, [x, other])

        def rounded(operand: Value | Number, value: Expr) -> Expr:
            """A number is compared as the tensor's type holds it, so `bfloat16(0.1) == 0.1`."""
            is_own = isinstance(operand, Value) and operand.dtype is dtype
            return value if is_own else cast(cast(value, dtype), dtype.compute)

        return elementwise(lambda a, b: compare(rounded(x, a), rounded(other, b)), x, other)

    return lowers(names, is_pointwise=True)(lowering)


equal = _comparison("eq __eq__", eq)
_comparison("ne not_equal __ne__", ne)
_comparison("lt less __lt__", lambda a, b: a < b)
_comparison("le less_equal __le__", lambda a, b: a <= b)
_comparison("gt greater __gt__", lambda a, b: a > b)
_comparison("ge greater_equal __ge__", lambda a, b: a >= b)

isnan = pointwise("isnan")(lambda x: is_nan(x))
pointwise("isinf")(lambda x: is_infinite(x))
pointwise("isfinite")(lambda x: abs(x) < math.inf if x.dtype.is_float else TRUE)
pointwise("isposinf")(lambda x: eq(x, math.inf) if x.dtype.is_float else FALSE)
pointwise("isneginf")(lambda x: eq(x, -math.inf) if x.dtype.is_float else FALSE)
pointwise("isreal")(lambda x: TRUE)
pointwise("signbit")(lambda x: (p.bitcast(x, INT32 if x.dtype is FLOAT32 else INT64) if x.dtype.is_float else x) < 0)

pointwise("logical_not")(lambda x: ~cast(x, BOOL))
pointwise("logical_and")(lambda x, other: cast(x, BOOL) & cast(other, BOOL))
pointwise("logical_or")(lambda x, other: cast(x, BOOL) | cast(other, BOOL))
pointwise("logical_xor")(lambda x, other: cast(x, BOOL) ^ cast(other, BOOL))
pointwise("bitwise_not __invert__")(lambda x: ~x)
pointwise("bitwise_and __and__ __rand__")(lambda x, other: x & other)
pointwise("bitwise_or __or__ __ror__")(lambda x, other: x | other)
pointwise("bitwise_xor __xor__ __rxor__")(lambda x, other: x ^ other)


@pointwise("bitwise_left_shift __lshift__")
def left_shift(x: Expr, other: Expr) -> Expr:
    top = 8 * x.dtype.size - 1
    return select((other < 0) | (other > top), 0, x << (other & top))


@pointwise("bitwise_right_shift __rshift__")
def right_shift(x: Expr, other: Expr) -> Expr:
    top = 8 * x.dtype.size - 1
    return select((other < 0) | (other > top), x >> top >> 1, x >> (other & top))


@lowers("isclose", is_pointwise=True)
def isclose(x: Value, other: Value, rtol: Number = 1e-5, atol: Number = 1e-8, equal_nan: bool = False) -> Value:
    def element(left: Expr, right: Expr) -> Expr:
        a, b = (value if value.dtype.is_float else cast(value, FLOAT32) for value in (left, right))
        allowed = abs(b * scalar(rtol, b.dtype)) + scalar(atol, b.dtype)
        close = eq(left, right) | ((abs(a - b) < math.inf) & (abs(a - b) <= allowed))
        return close | (is_nan(a) & is_nan(b)) if equal_nan else close

    return elementwise(element, x, other)


def _gcd(a: Expr, b: Expr) -> Expr:
    """Euclid's algorithm written out for the worst case, which is under 1.5 steps a bit. It stops when all are done."""
    pairs = [(abs(a), abs(b))]
    for _ in range(12 * a.dtype.size):
        a, b = pairs[-1]
        pairs.append((select(eq(b, 0), a, b), select(eq(b, 0), 0, p.remainder(a, b))))
    result = pairs[-1][0]
    for a, b in pairs[-1::-4]:
        result = lazy_select(ne(b, 0), result, a)
    return result


pointwise("gcd")(lambda x, other: _gcd(x, other))


@pointwise("lcm")
def lcm(x: Expr, other: Expr) -> Expr:
    wide = INT32 if x.dtype.size < 4 else x.dtype  # as in C, a short product wraps only after its sign is dropped
    product = cast(p.quotient(x, _gcd(x, other)), wide) * cast(other, wide)
    return select(eq(x, 0), 0, cast(abs(product), x.dtype))


@lowers("where", is_pointwise=True)
def where(condition: Value, input: Value | Number | None = None, other: Value | Number | None = None) -> Value:
    if input is None or other is None:
        raise Unsupported("the shape of torch.where(condition) depends on data. Use torch.where(condition, a, b).")
    return elementwise(p.where, condition, input, other, conditions=1)
