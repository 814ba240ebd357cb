"""exp and the functions built on it. All write x = n ln 2 + r with |r| <= ln(2) / 2, so that e^x = 2^n e^r."""

import math

from opwright.codegen.maths.arithmetic import (
    BIAS,
    FRACTION_BITS,
    LN2,
    Rounded,
    at_least,
    at_most,
    from_bits,
    pieces,
    polynomial,
    power_of_two,
    round_product,
    to_bits,
)
from opwright.codegen.maths.coefficients import EXP
from opwright.codegen.maths.machine import scalef
from opwright.ir.dtypes import FLOAT32, FLOAT64
from opwright.ir.expressions import Expr
from opwright.ir.primitives import copysign, eq, fma, select
from opwright.target import Target

_LOG2_E = 1 / math.log(2)
# Beyond these, e^x rounds to zero, overflows, and drowns 1.
_UNDERFLOW = {FLOAT32: -104.0, FLOAT64: -745.2}
_OVERFLOW = {FLOAT32: 89.0, FLOAT64: 710.0}
_SATURATION = {FLOAT32: 20.0, FLOAT64: 40.0}


def _reduce(x: Expr, offset: int) -> tuple[Rounded, Expr]:
    n = round_product(x, _LOG2_E, offset)
    high, low = pieces(LN2, x.dtype)
    return n, fma(n.value, -low, fma(n.value, -high, x))


def _exp_near_zero(r: Expr) -> Expr:
    return polynomial(r, (1, 1, *EXP[r.dtype]))


def _expm1_near_zero(r: Expr) -> Expr:
    return fma(r * polynomial(r, EXP[r.dtype]), r, r)


def _scale(x: Expr, n: Rounded, vanishes: Expr, target: Target) -> Expr:
    """x 2^n, where the bits of `n` are offset by twice the bias, or zero where the result `vanishes`.

    Scaling a zero is fast, whereas many processors take a hundred cycles over a product that underflows.
    """
    x = select(vanishes, 0, x)
    if target.has_avx512:
        return scalef(x, n.value)
    # Two half-sized powers of two, because 2^n alone overflows at the top of the range and cannot be subnormal.
    first = power_of_two(n.bits >> 1)
    return x * first * from_bits(to_bits(power_of_two(n.bits)) - to_bits(first))


def _bounded_below(x: Expr, limit: float, target: Target) -> Expr:
    """Only the portable scaling needs `n` to be in range where the result vanishes."""
    return x if target.has_avx512 else at_least(x, limit)


def exp(x: Expr, target: Target) -> Expr:
    n, r = _reduce(_bounded_below(at_most(x, _OVERFLOW[x.dtype]), _UNDERFLOW[x.dtype], target), 2 * BIAS[x.dtype])
    return _scale(_exp_near_zero(r), n, x < _UNDERFLOW[x.dtype], target)


def exp_in_range(x: Expr, shift: int = 0) -> Expr:
    """2^shift e^x, where that is known to be a normal number."""
    n, r = _reduce(x, BIAS[x.dtype] + shift)
    return _exp_near_zero(r) * power_of_two(n.bits)


def exp2(x: Expr, target: Target) -> Expr:
    bias = BIAS[x.dtype]
    lowest = -bias - FRACTION_BITS[x.dtype]
    bounded = _bounded_below(at_most(x, bias + 1), lowest, target)
    n = round_product(bounded, 1, 2 * bias)
    return _scale(_exp_near_zero((bounded - n.value) * float(LN2)), n, x <= lowest, target)


def exp_of_sum(high: Expr, low: Expr, target: Target, factor: Expr | None = None) -> Expr:
    """e^(high + low) for a `low` of about the last place of `high`, times a `factor` of at most about 1.

    The error before the last rounding is under half a place, so a result that the type can hold is exact.
    """
    dtype = high.dtype
    bounded = _bounded_below(at_most(high, _OVERFLOW[dtype]), _UNDERFLOW[dtype], target)
    n = round_product(bounded, _LOG2_E, 2 * BIAS[dtype])
    ln2_high, ln2_low = pieces(LN2, dtype)
    r_high = fma(n.value, -ln2_high, bounded)
    r_low = fma(n.value, -ln2_low, select(abs(high) < -_UNDERFLOW[dtype], low, 0))
    r = r_high + r_low
    excess = r_high + fma(r * polynomial(r, EXP[dtype]), r, r_low)
    near_one = 1 + excess if factor is None else fma(factor, excess, factor)
    return _scale(near_one, n, high < _UNDERFLOW[dtype], target)


def expm1(x: Expr, target: Target) -> Expr:
    """2^n (e^r - 1) + (2^n - 1), at half size so that 2^n cannot overflow."""
    n, r = _reduce(at_least(at_most(x, _OVERFLOW[x.dtype]), -_SATURATION[x.dtype]), BIAS[x.dtype] - 1)
    half_scale, excess = power_of_two(n.bits), _expm1_near_zero(r)
    half = fma(half_scale, excess, half_scale - 0.5)
    return select(eq(n.value, 0), copysign(excess, x), half + half)


def sigmoid(x: Expr, target: Target) -> Expr:
    """e^-|x| cannot overflow. Both sides of the quotient are scaled up, so that it cannot be subnormal either."""
    lowest, unit = _UNDERFLOW[x.dtype], 2.0**64
    decay = exp_in_range(at_least(-abs(x), lowest), 64)
    return select(x < lowest, 0, select(x < 0, decay, unit)) / (unit + decay)


def tanh(x: Expr, target: Target) -> Expr:
    """t / (t + 2) for t = e^2|x| - 1. The quotient damps the error of a large t, so one piece of ln 2 is enough."""
    a = at_most(abs(x), _SATURATION[x.dtype] / 2)
    n = round_product(a, 2 * _LOG2_E, BIAS[x.dtype])
    scale = power_of_two(n.bits)
    t = fma(scale, _expm1_near_zero(fma(n.value, -float(LN2), a + a)), scale - 1)
    return copysign(t / (t + 2), x)


def _hyperbolic(x: Expr) -> tuple[Expr, Expr]:
    """sinh|x| and cosh x by the addition formulas on n ln 2 and r, at half size so that 2^n cannot overflow."""
    dtype = x.dtype
    n, r = _reduce(at_most(abs(x), _OVERFLOW[dtype] + 0.6), BIAS[dtype] - 2)
    rising = power_of_two(n.bits)
    # 2^(-n - 2), by subtracting exponent fields; it stops falling once it no longer matters.
    falling = from_bits((2 * BIAS[dtype] - 4 << FRACTION_BITS[dtype]) - to_bits(at_most(rising, 2.0**60)))
    half_sinh, half_cosh = rising - falling, rising + falling
    z = r * r
    cosh_excess, sinh_r = z * polynomial(z, EXP[dtype][::2]), fma(z * polynomial(z, EXP[dtype][1::2]), r, r)
    return (
        2 * (half_sinh + fma(half_cosh, sinh_r, half_sinh * cosh_excess)),
        2 * (half_cosh + fma(half_sinh, sinh_r, half_cosh * cosh_excess)),
    )


def sinh(x: Expr, target: Target) -> Expr:
    return select(abs(x) < 2.0**-30, x, copysign(_hyperbolic(x)[0], x))


def cosh(x: Expr, target: Target) -> Expr:
    return _hyperbolic(x)[1]
