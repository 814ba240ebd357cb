"""The error functions, their inverse, and the normal distribution."""

import math

from opwright.codegen.maths.arithmetic import at_most, exact_product, from_bits, polynomial, round_product
from opwright.codegen.maths.coefficients import ERF, ERF_PIECES, ERFC_EXPONENT, ERFCX
from opwright.codegen.maths.exponentials import exp_in_range, exp_of_sum
from opwright.codegen.maths.logarithms import log, log1p
from opwright.codegen.maths.machine import table_lookup
from opwright.codegen.maths.special_coefficients import ERFINV, ERFINV_TAIL
from opwright.ir.dtypes import FLOAT32
from opwright.ir.expressions import Expr
from opwright.ir.primitives import copysign, fma, lazy_select, select, sqrt
from opwright.target import Target

_PIECE_WIDTH = 17 / 64


def _scaled_erfc(a: Expr) -> Expr:
    """exp(a^2) erfc(a) for a >= 0: a slowly changing function of a variable in [-1, 1], over 1 + 2 a."""
    bounded = at_most(a, 2.0**60)
    excess = polynomial(fma(bounded / (bounded + 3), 2, -1), ERFCX[a.dtype])
    return fma(excess, 0.5, 0.5) / (a + 0.5)


def _upper_tail(a: Expr, target: Target) -> Expr:
    """erfc(a) for a >= 0. The exponential magnifies the rounding error of a^2, so that error is carried along."""
    return exp_of_sum(*exact_product(a, -a), target, _scaled_erfc(a))


def _erf_near_zero(x: Expr) -> Expr:
    return fma(polynomial(x * x, ERF[x.dtype]), x, x)


def erfc(x: Expr, target: Target) -> Expr:
    tail = _upper_tail(abs(x), target)
    return select(abs(x) < 0.5, 1 - _erf_near_zero(x), select(x < 0, 2 - tail, tail))


def _erf_from_tables(a: Expr) -> Expr:
    """One of sixteen short polynomials, whose coefficients each come from a register."""
    piece = round_product(a, 1 / _PIECE_WIDTH)
    coefficients = [from_bits(table_lookup(column)(piece.bits)) for column in zip(*ERF_PIECES, strict=True)]
    return polynomial(fma(piece.value, -_PIECE_WIDTH, a), coefficients)


def erf(x: Expr, target: Target) -> Expr:
    # erf has rounded to 1 by the bound.
    a = at_most(abs(x), 4 if x.dtype is FLOAT32 else 6)
    if x.dtype is not FLOAT32:
        tail = exp_in_range(a * -a) * _scaled_erfc(a)
    elif target.has_avx512:
        return copysign(_erf_from_tables(a), x)
    else:
        tail = exp_in_range(polynomial(a - 1, ERFC_EXPONENT[FLOAT32]) - fma(a, a, a))
    return copysign(select(a < 1, _erf_near_zero(a), 1 - tail), x)


def erfcx(x: Expr, target: Target) -> Expr:
    positive = _scaled_erfc(abs(x))
    return lazy_select(x < 0, fma(exp_of_sum(*exact_product(x, x), target), 2, -positive), positive)


def log_ndtr(x: Expr, target: Target) -> Expr:
    """The tail beyond |x| is `scaled` exp(-x^2 / 2). In the lower tail that would underflow before its logarithm."""
    scaled = 0.5 * _scaled_erfc(abs(x) * math.sqrt(0.5))
    high, low = exact_product(x, x * -0.5)
    return select(x < 0, log(scaled, target) + high, log1p(-exp_of_sum(high, low, target, scaled), target))


def _inverse(x: Expr, complement: Expr, target: Target) -> Expr:
    """erfinv(x), given 1 - x^2 without cancellation."""
    w = -log(complement, target)
    tail = sqrt(w) * polynomial(1 / sqrt(w) - 0.25, ERFINV_TAIL[x.dtype])
    return x * lazy_select(w > 5, select(w < math.inf, tail, w), polynomial(w - 2.5, ERFINV[x.dtype]))


def erfinv(x: Expr, target: Target) -> Expr:
    return _inverse(x, fma(x, -x, 1), target)


def ndtri(p: Expr, target: Target) -> Expr:
    return math.sqrt(2) * _inverse(fma(p, 2, -1), 4 * p * (1 - p), target)
