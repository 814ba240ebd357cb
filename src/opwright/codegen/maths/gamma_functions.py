"""lgamma, digamma, Hurwitz's zeta function and the incomplete gamma functions."""

import math
from collections.abc import Callable

from opwright.codegen.maths.arithmetic import at_least, choose, polynomial
from opwright.codegen.maths.error_functions import erfc
from opwright.codegen.maths.exponentials import exp
from opwright.codegen.maths.logarithms import log, log1p
from opwright.codegen.maths.special_coefficients import DIGAMMA, DIGAMMA_TAIL, LGAMMA, STIRLING, TEMME
from opwright.codegen.maths.trigonometric import sin_and_cos_of_half_turns
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Const, Expr, const
from opwright.ir.primitives import cast, copysign, eq, floor, fma, is_infinite, lazy_select, ne, select, sqrt
from opwright.target import Target

# The Bernoulli numbers B_2, B_4, ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798, -174611 / 330)
_ZETA_TERMS, _SERIES_TERMS, _FRACTION_TERMS = 7, 36, 18


def _is_whole(x: Expr) -> Expr:
    return eq(floor(x), x)


def _positive_lgamma(a: Expr, target: Target) -> Expr:
    """Stirling's series from 3 up. Below, Gamma(a + 1) = a Gamma(a) moves the argument into [1, 2] in one step."""
    logarithm = log(select((a >= 2) & (a < 3), a - 1, a), target)
    u = a - floor(a)
    near = fma(
        u * (u - 1), polynomial(u - 0.5, LGAMMA[a.dtype]), select(a < 1, -logarithm, select(a < 2, 0, logarithm))
    )
    inverse = 1 / a
    series = fma(inverse, polynomial(inverse * inverse, STIRLING[a.dtype]), (math.log(2 * math.pi) - 1) / 2)
    return select(a < 3, near, fma(a - 0.5, logarithm - 1, series))


def lgamma(x: Expr, target: Target) -> Expr:
    """For x = -a < 0, |Gamma(x)| = pi / (a |sin(pi a)| Gamma(a)). The product a sin(pi a) underflows for a tiny a."""
    a = abs(x)
    positive = _positive_lgamma(a, target)
    sine, _ = sin_and_cos_of_half_turns(a)
    reflected = -log(abs(sine) * (a * (1 / math.pi)), target) - positive
    return lazy_select(x < -(2.0**-55), select(is_infinite(x), math.inf, reflected), positive)


def digamma(x: Expr, target: Target) -> Expr:
    """As lgamma, with digamma(a + 1) = digamma(a) + 1 / a and digamma(x) = digamma(1 - x) - pi / tan(pi x)."""
    a = select(x < 0, 1 - x, x)
    inverse = 1 / select((a >= 2) & (a < 3), a - 1, a)
    near = polynomial(a - floor(a) - 0.5, DIGAMMA[x.dtype]) + select(a < 1, -inverse, select(a < 2, 0, inverse))
    far = fma(-inverse, fma(inverse, polynomial(inverse * inverse, DIGAMMA_TAIL[x.dtype]), 0.5), log(a, target))
    positive = select(a < 3, near, far)
    sine, cosine = sin_and_cos_of_half_turns(x)
    return lazy_select(x < 0, select(_is_whole(x), math.nan, fma(cosine / sine, -math.pi, positive)), positive)


def _whole_power(x: Expr, n: int) -> Expr:
    if n == 1:
        return x
    half = _whole_power(x, n // 2)
    return half * half * x if n % 2 else half * half


def _positive_zeta(s: Expr, q: Expr, inverse_power: Callable[[Expr], Expr]) -> Expr:
    """The first terms of the sum of (q + k)^-s, and the Euler-Maclaurin formula for the rest."""
    far = q + _ZETA_TERMS
    inverse, rising, coefficients = 1 / far, s, []
    for j, bernoulli in enumerate(_BERNOULLI, 1):
        coefficients.append(rising * (bernoulli / math.factorial(2 * j)))
        rising = rising * ((s + (2 * j - 1)) * (s + 2 * j))
    last = inverse_power(far)
    rest = last * fma(inverse, polynomial(inverse * inverse, coefficients), far / (s - 1) + 0.5)
    total = select(eq(last, 0), 0, rest)
    for k in reversed(range(_ZETA_TERMS)):
        total = total + inverse_power(q + k)
    return total


def zeta(s: Expr, q: Expr, target: Target) -> Expr:
    """In float64. A constant whole `s`, as the polygamma functions have, needs no exponentials."""
    dtype, s, q = s.dtype, cast(s, FLOAT64), cast(q, FLOAT64)

    def inverse_power(base: Expr) -> Expr:
        if isinstance(s, Const) and s.value >= 1 and s.value.is_integer():
            return _whole_power(1 / base, int(s.value))
        return select(eq(base, 1), 1, exp(-s * log(base, target), target))

    # For a negative q, the terms below zero are those from 1 - fraction on, less those from 1 - q on.
    fraction = q - floor(q)
    positive = _positive_zeta(s, select(q < 0, fraction, q), inverse_power)
    below = _positive_zeta(s, floor(q) + 1 - q, inverse_power) - _positive_zeta(s, 1 - q, inverse_power)
    negative = select(_is_whole(s), positive + select(_is_whole(s * 0.5), below, -below), math.nan)
    value = lazy_select(q <= 0, select(_is_whole(q), math.inf, negative), positive)
    return cast(select(s <= 1, choose(eq(s, 1), math.inf, math.nan, s), value), dtype)


def _lower_series(a: Expr, x: Expr) -> Expr:
    """P(a, x) over x^a e^-x / Gamma(a): DLMF 8.7.1."""
    total: Expr = const(1, FLOAT64)
    for n in range(_SERIES_TERMS, 0, -1):
        total = fma(total, x / (a + n), 1)
    return total / a


def _upper_fraction(a: Expr, x: Expr) -> Expr:
    """Q(a, x) over x^a e^-x / Gamma(a): Legendre's continued fraction, from its far end."""
    gap = x - a
    denominator = gap + (2 * _FRACTION_TERMS + 1)
    for n in range(_FRACTION_TERMS, 0, -1):
        denominator = fma((a - n) / denominator, n, gap + (2 * n - 1))
    return 1 / denominator


def _uniform_expansion(a: Expr, x: Expr, lower: Expr, target: Target) -> Expr:
    """P(a, x) where `lower`, and otherwise Q(a, x), for a large `a` and an `x` near it: DLMF 8.12."""
    excess = (x - a) / a
    half_square = at_least(excess - log1p(excess, target), 0)
    eta = copysign(sqrt(half_square + half_square), excess)
    series = polynomial(1 / a, [polynomial(eta, coefficients) for coefficients in TEMME])
    correction = exp(-a * half_square, target) / sqrt(a * (2 * math.pi)) * series
    return fma(erfc(sqrt(a * half_square), target), 0.5, select(lower, -correction, correction))


def _incomplete_gamma(a: Expr, x: Expr, target: Target) -> tuple[Expr, Expr]:
    """P(a, x) and Q(a, x), in float64. Each method has a fixed length, for an error of about 1e-12 in its region."""
    dtype, a, x = a.dtype, cast(a, FLOAT64), cast(x, FLOAT64)
    lower = (x < a) | (x < 3)
    factor = exp(fma(a, log(x, target), -x) - _positive_lgamma(a, target), target)
    tail = factor * lazy_select(~lower, _upper_fraction(a, x), _lower_series(a, x))
    central = (a >= 10) & (x > a * 0.31) & (x < a * 2.35)
    tail = lazy_select(central, _uniform_expansion(a, x, lower, target), tail)
    # At the edges of the domain one of the two is zero.
    edge = eq(a, 0) | eq(x, 0) | is_infinite(a) | is_infinite(x)
    tail = select(edge, choose(ne(a, x), 0, math.nan, a), tail)
    tail = select((a >= 0) & (x >= 0), tail, math.nan)
    lower = lower & ne(a, 0)
    return cast(select(lower, tail, 1 - tail), dtype), cast(select(lower, 1 - tail, tail), dtype)


def igamma(a: Expr, x: Expr, target: Target) -> Expr:
    return _incomplete_gamma(a, x, target)[0]


def igammac(a: Expr, x: Expr, target: Target) -> Expr:
    return _incomplete_gamma(a, x, target)[1]
