"""pow and hypot."""

import math

from opwright.codegen.maths.arithmetic import choose, exact_product, flip_sign, to_bits
from opwright.codegen.maths.exponentials import exp_of_sum
from opwright.codegen.maths.logarithms import extended_log
from opwright.codegen.maths.machine import from_library
from opwright.ir import elementary
from opwright.ir.dtypes import FLOAT32, FLOAT64
from opwright.ir.expressions import Expr
from opwright.ir.primitives import cast, eq, floor, fma, is_infinite, is_nan, lazy_select, ne, select, sqrt
from opwright.target import Target


def positive_power(x: Expr, y: Expr, target: Target) -> Expr:
    """e^(y ln x) for a positive, finite x. The exponential magnifies the error of y ln x, so that has extra bits."""
    log_high, log_low = extended_log(x, target)
    high, low = exact_product(log_high, y)
    return exp_of_sum(high, fma(log_low, y, low), target)


def _general_power(x: Expr, y: Expr, target: Target) -> Expr:
    a = abs(x)
    magnitude = positive_power(a, y, target)
    # The special cases of C's pow.
    whole = eq(floor(y), y)
    odd = whole & ne(floor(y * 0.5), y * 0.5)
    extreme = eq(a, 0) | is_infinite(a)
    special = select(extreme & ~is_nan(y), choose((a < 1) ^ (y < 0), 0, math.inf, x), magnitude)
    special = select(
        eq(y, 0) | (eq(a, 1) & (whole | (x > 0))), 1, select((x < 0) & ~extreme & ~whole, math.nan, special)
    )
    special = select(odd, flip_sign(special, to_bits(x)), special)
    return lazy_select(~((x > 0) & (x < math.inf) & (abs(y) < math.inf)), special, magnitude)


def power(x: Expr, y: Expr, target: Target) -> Expr:
    """An exponent that every lane shares is usually a simple one, and then only a few instructions run.

    As in PyTorch, such an exponent of 1/2 or -1/2 is a square root, which differs from C's pow at -0 and -inf.
    """
    general = _general_power(x, y, target)
    if y.axes:
        return general
    small_whole = eq(y, 0) | eq(y, 1) | eq(y, 2) | eq(y, 3)
    product = select(eq(y, 1) | eq(y, 3), x, 1) * select(y >= 2, x * x, 1)
    is_root, is_inverse = eq(abs(y), 0.5), eq(y, -1) | eq(y, -2)
    root = lazy_select(is_root, sqrt(x), x)
    inverse = 1 / root
    simple = lazy_select(is_inverse | eq(y, -0.5), inverse * select(eq(y, -2), inverse, 1), root)
    return lazy_select(~small_whole, lazy_select(~(is_root | is_inverse), general, simple), product)


def hypot(x: Expr, y: Expr, target: Target) -> Expr:
    """The squares are kept in range by widening float32, and by scaling float64."""
    if not target.has_float64:
        return from_library(elementary.hypot)(x, y)
    if x.dtype is FLOAT32:
        a, b = cast(x, FLOAT64), cast(y, FLOAT64)
        length = cast(sqrt(fma(a, a, b * b)), FLOAT32)
    else:
        size = abs(x) + abs(y)
        huge, tiny = size > 2.0**400, size < 2.0**-400
        scale = select(huge, 2.0**-600, choose(tiny, 2.0**600, 1, x))
        a, b = x * scale, y * scale
        length = sqrt(fma(a, a, b * b)) * select(huge, 2.0**600, choose(tiny, 2.0**-600, 1, x))
    return select(is_infinite(x) | is_infinite(y), math.inf, length)
