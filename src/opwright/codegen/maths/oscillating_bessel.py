"""Bessel's J and Y of orders zero and one. They are computed in float64, and PyTorch's are NaN at infinity."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from opwright.codegen.maths.arithmetic import polynomial
from opwright.codegen.maths.logarithms import log
from opwright.codegen.maths.machine import from_library
from opwright.codegen.maths.trigonometric import cos, sin
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Expr, Primitive
from opwright.ir.primitives import cast, eq, is_infinite, select, sqrt
from opwright.ir.special import j1, y0, y1
from opwright.target import Target

_NEAR, _FAR = 8.0, 20.0
_TERMS = 28


def oscillating(primitive: Primitive) -> Callable[[Expr, Target], Expr]:
    def expansion(x: Expr, target: Target) -> Expr:
        wide = cast(x, FLOAT64)
        value = (
            from_library(primitive)(wide) if target.has_bessel_library else _in_three_pieces(primitive, wide, target)
        )
        return select(is_infinite(x), math.nan, cast(value, x.dtype))

    return expansion


def _in_three_pieces(primitive: Primitive, x: Expr, target: Target) -> Expr:
    is_second_kind, order, a = primitive in (y0, y1), int(primitive in (j1, y1)), abs(x)
    between = polynomial((a * 2 - (_NEAR + _FAR)) * (1 / (_FAR - _NEAR)), _interpolant(primitive))
    near, far = (piece(a, order, is_second_kind, target) for piece in (_series, _hankel))
    value = select(a < _NEAR, near, select(a < _FAR, between, far))
    if is_second_kind:
        return select(x < 0, math.nan, select(eq(x, 0), -math.inf, value))
    return select(x < 0, -value, value) if order else value


def _series(x: Expr, order: int, is_second_kind: bool, target: Target) -> Expr:
    """Abramowitz and Stegun, 9.1.10 and 9.1.11."""
    half = x * 0.5
    terms = [(-1) ** k / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    first_kind = polynomial(half * half, terms) * (half if order else 1)
    if not is_second_kind:
        return first_kind
    digammas = [sum(1 / n for n in range(1, k + 1)) - np.euler_gamma for k in range(_TERMS + 1)]
    rest = polynomial(half * half, [term * (digammas[k] + digammas[k + order]) for k, term in enumerate(terms)])
    return (log(half, target) * first_kind * 2 - (rest * half + 1 / half if order else rest)) * (1 / math.pi)


def _hankel(x: Expr, order: int, is_second_kind: bool, target: Target) -> Expr:
    """Abramowitz and Stegun, 9.2.5 to 9.2.10."""
    terms = [1.0]
    for k in range(1, _TERMS):
        terms.append(terms[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k) * (1 if k % 2 else -1))
    inverse = 1 / x
    p, q = polynomial(inverse * inverse, terms[::2]), polynomial(inverse * inverse, terms[1::2]) * inverse
    # The cosine and the sine of x - pi / 4, times the root of two. Each order and kind turns them by a quarter.
    cosine, sine = cos(x, target) + sin(x, target), sin(x, target) - cos(x, target)
    for _ in range(order + is_second_kind):
        cosine, sine = sine, -cosine
    return (p * cosine - q * sine) * sqrt(inverse * (1 / math.pi))


@cache
def _interpolant(primitive: Primitive) -> list[float]:
    fit = np.polynomial.Chebyshev.interpolate(primitive.reference, _TERMS, [_NEAR, _FAR])
    return np.polynomial.chebyshev.cheb2poly(fit.coef).tolist()
