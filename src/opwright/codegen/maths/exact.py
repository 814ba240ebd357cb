"""fmod, nextafter and other functions whose results are exact."""

import math

from opwright.codegen.maths.arithmetic import FRACTION_BITS, choose, from_bits, to_bits
from opwright.codegen.maths.machine import classified_sign, from_library
from opwright.ir import elementary
from opwright.ir.expressions import Expr, const
from opwright.ir.primitives import copysign, eq, floor, fma, is_nan, lazy_select, minimum, select
from opwright.target import Target


def fmod(x: Expr, y: Expr, target: Target) -> Expr:
    """While whole numbers are dense, the rounded quotient is right or one too large, and the remainder is exact."""
    a, b = abs(x), abs(y)
    quotient = floor(a / b)
    rest = fma(-quotient, b, a)
    usual = (quotient < 2.0 ** FRACTION_BITS[x.dtype]) & (b < math.inf)
    if target.language == "opencl":  # at the ends of the range, even a refined quotient may be further off
        usual &= abs(rest) < b
    return lazy_select(~usual, from_library(elementary.fmod)(x, y), copysign(select(rest < 0, rest + b, rest), x))


def nextafter(x: Expr, y: Expr, target: Target) -> Expr:
    """Floats of one sign are ordered as their bits are."""
    bits = to_bits(x)
    stepped = from_bits(bits + choose((x < y) ^ (x < 0), 1, -1, bits))
    stepped = select(eq(x, 0), copysign(from_bits(const(1, bits.dtype)), y), stepped)
    return select(is_nan(x) | is_nan(y), math.nan, select(eq(x, y), y, stepped))


def sign(x: Expr, target: Target) -> Expr:
    return classified_sign(x) if target.has_avx512 else select((x < 0) | (x > 0), copysign(1, x), 0)


def order_key(x: Expr, target: Target) -> Expr:
    bits = to_bits(x)
    size = minimum(bits & bits.dtype.limits[1], to_bits(const(math.inf, x.dtype)) + 1)
    return size ^ choose(x < 0, -1, 0, bits)
