"""Modified Bessel functions of orders zero and one, and Airy's function: series near zero, asymptotic beyond."""

import math

from opwright.codegen.maths import special_coefficients as fits
from opwright.codegen.maths.arithmetic import Fits, polynomial
from opwright.codegen.maths.exponentials import exp
from opwright.codegen.maths.logarithms import log
from opwright.codegen.maths.trigonometric import cos, sin
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Expr
from opwright.ir.primitives import cast, copysign, eq, fma, is_infinite, lazy_select, select, sqrt
from opwright.target import Target


def _i0_series(x: Expr) -> Expr:
    return polynomial(x * x, fits.I0[x.dtype])


def _i1_series(x: Expr) -> Expr:
    return x * polynomial(x * x, fits.I1[x.dtype])


def _scaled_i_tail(x: Expr, tail: Fits) -> Expr:
    inverse = 1 / abs(x)
    return polynomial(inverse - 1 / 16, tail[x.dtype]) / sqrt(abs(x))


def i0(x: Expr, target: Target) -> Expr:
    return lazy_select(abs(x) > 8, exp(abs(x), target) * _scaled_i_tail(x, fits.I0_TAIL), _i0_series(x))


def i1(x: Expr, target: Target) -> Expr:
    return lazy_select(abs(x) > 8, copysign(exp(abs(x), target) * _scaled_i_tail(x, fits.I1_TAIL), x), _i1_series(x))


def i0e(x: Expr, target: Target) -> Expr:
    return lazy_select(abs(x) > 8, _scaled_i_tail(x, fits.I0_TAIL), exp(-abs(x), target) * _i0_series(x))


def i1e(x: Expr, target: Target) -> Expr:
    return lazy_select(abs(x) > 8, copysign(_scaled_i_tail(x, fits.I1_TAIL), x), exp(-abs(x), target) * _i1_series(x))


def _scaled_k(x: Expr, near: Expr, tail: Fits, target: Target) -> Expr:
    far = polynomial(1 / (x + 1) - 0.25, tail[x.dtype]) / sqrt(x)
    return lazy_select(x < 1, select(eq(x, 0), math.inf, exp(x, target) * near), far)


def k0e(x: Expr, target: Target) -> Expr:
    near = fma(-log(x, target), _i0_series(x), polynomial(x * x, fits.K0[x.dtype]))
    return _scaled_k(x, near, fits.K0_TAIL, target)


def k1e(x: Expr, target: Target) -> Expr:
    near = fma(log(x, target), _i1_series(x), polynomial(x * x, fits.K1[x.dtype]) / x)
    return _scaled_k(x, near, fits.K1_TAIL, target)


def airy_ai(x: Expr, target: Target) -> Expr:
    """In float64, because the phase grows as |x|^(3/2)."""
    dtype, x = x.dtype, cast(x, FLOAT64)
    root = sqrt(abs(x))
    z = abs(x) * root * (2 / 3)
    inverse, phase = 1 / z, z - math.pi / 4
    decay = exp(-z, target) * polynomial(inverse - 0.25, fits.AIRY_DECAY[FLOAT64])
    wave = fma(
        cos(phase, target),
        polynomial(inverse * inverse, fits.AIRY_COSINE[FLOAT64]),
        sin(phase, target) * inverse * polynomial(inverse * inverse, fits.AIRY_SINE[FLOAT64]),
    )
    far = select(is_infinite(x), math.nan, lazy_select(x < 0, wave, decay) / sqrt(root))
    return cast(lazy_select((x < -4) | (x > 2), far, polynomial(x + 1, fits.AIRY[FLOAT64])), dtype)
