"""Floating-point building blocks: bit fields, polynomials, rounding, and sums and products with their errors."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from opwright.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from opwright.ir.expressions import Expr, Operand, const
from opwright.ir.primitives import bitcast, fma, select, typed

Fits = Mapping[DType, Sequence[float]]

FRACTION_BITS = {FLOAT32: 23, FLOAT64: 52}
BIAS = {FLOAT32: 127, FLOAT64: 1023}

LN2 = Fraction(Decimal("0.693147180559945309417232121458176568075500134360255254120680"))
LN10 = Fraction(Decimal("2.302585092994045684017991454684364207601101488628772976033328"))
PI = Fraction(Decimal("3.141592653589793238462643383279502884197169399375105820974945"))


def to_bits(x: Expr) -> Expr:
    return bitcast(x, INT32 if x.dtype is FLOAT32 else INT64)


def from_bits(bits: Expr) -> Expr:
    return bitcast(bits, FLOAT32 if bits.dtype is INT32 else FLOAT64)


def flip_sign(x: Expr, bits: Expr) -> Expr:
    """`x`, negated where the top bit of `bits` is set."""
    return from_bits(to_bits(x) ^ (bits & bits.dtype.limits[0]))


def at_most(x: Expr, limit: Operand) -> Expr:
    """One instruction, which passes on a NaN in `x`."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: Operand) -> Expr:
    return select(x < limit, limit, x)


def polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    """Horner's rule, on coefficients that start with the constant term."""
    total = typed(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def pieces(value: Fraction, dtype: DType, count: int = 2, spare_bits: int = 0) -> list[float]:
    """Positive floats of falling size that add up to `value`. The first ends in `spare_bits` zeros."""
    parts = []
    for position in range(count):
        unit = Fraction(2) ** (int(np.frexp(float(value))[1]) - 1 - FRACTION_BITS[dtype])
        unit *= 2**spare_bits if position == 0 else 1
        part = unit * (round(value / unit) if position == count - 1 else value // unit)
        parts.append(float(part))
        value -= part
    return parts


class Rounded(NamedTuple):
    value: Expr  # a whole number, as a float
    bits: Expr  # an integer whose low bits are those of `value + offset`


def round_product(x: Expr, factor: float, offset: int = 0) -> Rounded:
    """`x * factor` to the nearest whole number, by adding a constant so large that no fraction bits are left."""
    shifter = 1.5 * 2.0 ** FRACTION_BITS[x.dtype] + offset
    shifted = x + shifter if factor == 1 else fma(x, factor, shifter)
    return Rounded(shifted - shifter, to_bits(shifted))


def power_of_two(biased_exponent: Expr) -> Expr:
    """The float whose exponent field is the low bits of an integer."""
    return from_bits(biased_exponent << FRACTION_BITS[from_bits(biased_exponent).dtype])


def exact_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its error. `large` is zero or has at least the exponent of `small`."""
    total = large + small
    return total, (large - total) + small


def exact_product(a: Expr, b: Operand) -> tuple[Expr, Expr]:
    """The rounded product and its error."""
    product = a * b
    return product, fma(a, b, -product)


def choose(condition: Expr, a: float, b: float, like: Expr) -> Expr:
    """One of two numbers, in the type of `like`."""
    return select(condition, const(a, like.dtype), b)
