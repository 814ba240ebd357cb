"""Logarithms and the inverse hyperbolic functions. All find m = 2^k x in [3/4, 3/2), so that ln x = ln m - k ln 2."""

import math
from fractions import Fraction

from opwright.codegen.maths.arithmetic import (
    BIAS,
    FRACTION_BITS,
    LN2,
    LN10,
    choose,
    exact_product,
    exact_sum,
    from_bits,
    pieces,
    polynomial,
    to_bits,
)
from opwright.codegen.maths.coefficients import ATANH, ATANH_TAIL, LOG1P
from opwright.codegen.maths.machine import getexp, getmant
from opwright.ir.dtypes import FLOAT32, INT32
from opwright.ir.expressions import Expr, const
from opwright.ir.primitives import cast, copysign, eq, fma, lazy_select, select, sqrt
from opwright.target import Target

# Above this, x^2 drowns 1.
_LARGE = 2.0**28


def _normalise(x: Expr, target: Target) -> tuple[Expr, Expr]:
    """m and k. Special values are carried by k: +inf for zero, -inf for infinity, NaN for NaN or a negative x."""
    if target.has_avx512:
        m = getmant(x)
        return m, getexp(m) - getexp(x)
    dtype, width = x.dtype, FRACTION_BITS[x.dtype]
    subnormal = x < 2.0 ** (1 - BIAS[dtype])
    bits = to_bits(select(subnormal, x * 2.0**width, x))
    field = (to_bits(const(1.5, dtype)) - 1 - bits) & -(1 << width)
    k = cast(cast(field >> width, INT32), dtype)
    unusual = select(x > 0, select(subnormal, k + width, -x), choose(eq(x, 0), math.inf, math.nan, x))
    return from_bits(bits + field), lazy_select(subnormal | ~(x < math.inf), unusual, k)


def _log1p_near_zero(f: Expr) -> Expr:
    if f.dtype is FLOAT32:
        return fma(f * polynomial(f, LOG1P[FLOAT32]), f, f)
    # ln(1 + f) = 2 atanh(s) for s = f / (2 + f), and 2 s = f - s f keeps the error of s out of the leading term.
    s = f / (2 + f)
    z = s * s
    return fma(-s, fma(-z, polynomial(z, ATANH[f.dtype]), f), f)


def log(x: Expr, target: Target) -> Expr:
    m, k = _normalise(x, target)
    return fma(k, -float(LN2), _log1p_near_zero(m - 1))


def log2(x: Expr, target: Target) -> Expr:
    m, k = _normalise(x, target)
    return fma(_log1p_near_zero(m - 1), float(1 / LN2), -k)


def log10(x: Expr, target: Target) -> Expr:
    """Two pieces of log10(2), so that powers of ten give whole numbers."""
    m, k = _normalise(x, target)
    high, low = pieces(LN2 / LN10, x.dtype)
    return fma(k, -high, fma(_log1p_near_zero(m - 1), float(1 / LN10), k * -low))


def log1p(x: Expr, target: Target) -> Expr:
    """Rounding 1 + x costs more than about one place only where k is zero, and there m - 1 is x itself."""
    m, k = _normalise(1 + x, target)
    return fma(k, -float(LN2), _log1p_near_zero(select(eq(k, 0), x, m - 1)))


def entr(x: Expr, target: Target) -> Expr:
    return select(x <= 0, choose(x < 0, -math.inf, 0, x), -x * log(x, target))


def extended_log(x: Expr, target: Target) -> tuple[Expr, Expr]:
    """ln x as a sum of two floats, with about ten extra bits, for a positive and finite x.

    ln m = 2 s + 2/3 s^3 + s^5 P(s^2) for s = (m - 1) / (m + 1). The first two terms carry their rounding errors.
    """
    dtype = x.dtype
    m, k = _normalise(x, target)
    f, inverse = m - 1, 1 / (m + 1)
    s = f * inverse
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    z, z_low = exact_product(s, s)
    cube, cube_low = exact_product(z, s)
    third_high, third_low = pieces(Fraction(2, 3), dtype)
    cubic, cubic_low = exact_product(cube, third_high)
    low = fma(fma(z_low, s, cube_low), third_high, cubic_low)
    low = fma(s_low, polynomial(z, (2, 2, 2)), low)
    low = fma(cube, fma(z, polynomial(z, ATANH_TAIL[dtype]), third_low), low)
    ln2_high, ln2_low = pieces(LN2, dtype, spare_bits=BIAS[dtype].bit_length() + 1)
    series, series_low = exact_sum(s + s, cubic)
    total, total_low = exact_sum(k * -ln2_high, series)
    return exact_sum(total, fma(k, -ln2_low, low + series_low) + total_low)


def _area(a: Expr, excess: Expr, target: Target) -> Expr:
    """ln(1 + excess), which tends to ln(2 a). That is used instead for a large `a`, where `excess` may overflow."""
    large = a > _LARGE
    return log1p(select(large, a - 1, excess), target) + choose(large, float(LN2), 0, a)


def asinh(x: Expr, target: Target) -> Expr:
    a = abs(x)
    return copysign(_area(a, a + a * a / (1 + sqrt(fma(a, a, 1))), target), x)


def acosh(x: Expr, target: Target) -> Expr:
    t = select(x < 1, math.nan, x - 1)
    return _area(x, t + sqrt(fma(t, t, t + t)), target)


def atanh(x: Expr, target: Target) -> Expr:
    a = abs(x)
    return copysign(0.5 * log1p(select(a > 1, math.nan, (a + a) / (1 - a)), target), x)
