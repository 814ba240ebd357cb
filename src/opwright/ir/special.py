"""The special functions of `torch.special`. A back end takes them from `codegen.maths`.

The references are plain sums and integrals, independent of those expansions. They are good to about nine digits for
ordinary arguments, which serves the interpreter, but not for folding constants.
"""

import cmath
import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from opwright.ir.elementary import exp, log
from opwright.ir.expressions import FALSE, Expr, Primitive
from opwright.ir.primitives import new_check, sign, where

_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)


def _special(
    name: str, value: Callable[..., float], derivative: Callable[..., tuple[Expr, ...]] | None, cost: int = 50
) -> Primitive:
    def guarded(*operands: float) -> float:
        try:
            return value(*map(np.float64, operands))
        except OverflowError:
            return math.inf
        except ValueError:
            return math.nan

    return Primitive(name, np.vectorize(guarded, otypes=[float]), derivative, cost=cost, folds=False)


def _is_pole(x: float) -> bool:
    return x <= 0 and x == np.floor(x)


def _lgamma(x: float) -> float:
    return math.inf if _is_pole(x) else math.lgamma(x)


def _digamma(x: float) -> float:
    if _is_pole(x):
        return -1 / x if x == 0 else math.nan
    if x < 0:
        return _digamma(1 - x) - math.pi / math.tan(math.pi * (x % 1))
    far = x + 1000
    return math.log(far) - 0.5 / far - 1 / (12 * far * far) - np.sum(1 / (x + np.arange(1000)))


def _zeta(s: float, q: float) -> float:
    if s <= 1 or _is_pole(q):
        return math.nan if s < 1 else math.inf
    count = 1000 + (math.ceil(-q) if -1e6 < q < 0 else 0)
    far = q + count
    return np.sum((q + np.arange(count)) ** -s) + far**-s * (far / (s - 1) + 0.5 + s / (12 * far))


def _igamma(a: float, x: float) -> float:
    if x > a + 40 * (math.sqrt(a) + 1):
        return 1.0
    terms = np.cumprod(x / (a + np.arange(1, 200 + 100 * math.sqrt(a))))
    return np.exp(a * np.log(x) - x - math.lgamma(a + 1)) * (1 + terms.sum())


lgamma = _special("lgamma", _lgamma, lambda g, y, x: (g * digamma(x),))
digamma: Primitive = _special("digamma", _digamma, lambda g, y, x: (g * zeta(2, x),))
# Hurwitz's zeta function, which also gives the polygamma functions.
zeta: Primitive = _special("zeta", _zeta, lambda g, y, s, q: _second_only(g, -s * zeta(s + 1, q)), cost=400)
igamma = _special("igamma", _igamma, lambda g, y, a, x: _second_only(g, _gamma_density(a, x)), cost=400)
igammac = _special(
    "igammac", lambda a, x: 1 - _igamma(a, x), lambda g, y, a, x: _second_only(g, -_gamma_density(a, x)), cost=400
)

_check_differentiable = new_check(
    "check_differentiable",
    NotImplementedError("zeta, igamma and igammac have no derivative in their first argument. Detach it."),
)


def _second_only(g: Expr, slope: Expr) -> tuple[Expr, Expr]:
    """As in PyTorch, a backward pass that needs the gradient of the first operand raises."""
    return _check_differentiable(FALSE, g), g * slope


def _gamma_density(a: Expr, x: Expr) -> Expr:
    return exp((a - 1) * log(x) - x - lgamma(a))


def _ndtri(p: float) -> float:
    return (p - 0.5) * math.inf if p in (0, 1) else NormalDist().inv_cdf(p)


def _erfinv(x: float) -> float:
    return x * _ROOT_PI / 2 if abs(x) < 1e-5 else math.copysign(_ndtri((1 - abs(x)) / 2), x) / _ROOT_2


def _erfcx(x: float) -> float:
    if x < 25:
        return math.exp(x * x) * math.erfc(x)
    return float(np.polyval([105, -15, 3, -1, 1], 0.5 / (x * x))) / (x * _ROOT_PI)


def _log_ndtr(x: float) -> float:
    return np.log(_erfcx(-x / _ROOT_2) / 2) - x * x / 2 if x < 0 else math.log1p(-math.erfc(x / _ROOT_2) / 2)


def _log_ndtr_slope(x: Expr, y: Expr) -> Expr:
    """The density over the distribution. In the lower tail their common factor exp(-x^2 / 2) is cancelled first."""
    return where(x < 0, 2 / erfcx(x * -(1 / _ROOT_2)), exp(x * x * -0.5 - y)) * (1 / (_ROOT_2 * _ROOT_PI))


def _entr(x: float) -> float:
    return -math.inf if x < 0 else 0.0 if x == 0 else -x * math.log(x)


erfinv = _special("erfinv", _erfinv, lambda g, y, x: (g * (_ROOT_PI / 2 * exp(y * y)),))
ndtri = _special("ndtri", _ndtri, lambda g, y, p: (g * (_ROOT_2 * _ROOT_PI * exp(y * y * 0.5)),))
erfcx = _special("erfcx", _erfcx, lambda g, y, x: (g * (2 * (x * y) - 2 / _ROOT_PI),))
log_ndtr = _special("log_ndtr", _log_ndtr, lambda g, y, x: (g * _log_ndtr_slope(x, y),), cost=80)
entr = _special("entr", _entr, lambda g, y, x: (g * (-1 - log(x)),), cost=25)


def _scaled_i(order: int, x: float) -> float:
    """exp(-|x|) I(x), as a mean over half a turn."""
    cosine = np.cos((np.arange(2048) + 0.5) * (math.pi / 2048))
    return np.mean(np.exp(x * cosine - abs(x)) * cosine**order)


def _scaled_k(order: float, z: complex) -> complex:
    """exp(z) K(z), by the trapezoid rule in ln t on DLMF 10.32.8."""
    t = np.exp(np.arange(-90, 4, 0.125))
    integral = np.sum(np.exp(-t) * t ** (order + 0.5) * (1 + t / (2 * z)) ** (order - 0.5)) * 0.125
    return np.sqrt(math.pi / (2 * z)) / math.gamma(order + 0.5) * integral


def _hankel(order: float, x: float) -> complex:
    """J(x) + i Y(x) for a positive x."""
    return 2 / math.pi * 1j ** (-order - 1) * cmath.exp(1j * x) * _scaled_k(order, -1j * x)


def _bessel_j(order: int, x: float) -> float:
    return (x / 2) ** order if abs(x) < 1e-4 else np.sign(x) ** order * _hankel(order, abs(x)).real


def _bessel_y(order: int, x: float) -> float:
    return _hankel(order, x).imag if x > 0 else -math.inf if x == 0 else math.nan


def _real_scaled_k(order: int, x: float) -> float:
    return math.inf if x == 0 else _scaled_k(order, x).real


def _airy_ai(x: float) -> float:
    a = max(abs(x), 1e-12)
    z = 2 / 3 * a**1.5
    wave = math.exp(-z) * _scaled_k(1 / 3, z) / math.pi if x >= 0 else 1j ** (1 / 3) * _hankel(1 / 3, z)
    return math.sqrt(a / 3) * wave.real


def _order_one_slope(x: Expr, slope: Expr) -> Expr:
    """The slope of I1 is 1/2 at zero, where its formula is 0 / 0."""
    return where(abs(x) <= np.finfo(x.dtype.name).eps.item(), 0.5, slope)


i0: Primitive = _special("i0", lambda x: _scaled_i(0, x) * np.exp(abs(x)), lambda g, y, x: (g * i1(x),))
i1: Primitive = _special(
    "i1", lambda x: _scaled_i(1, x) * np.exp(abs(x)), lambda g, y, x: (g * _order_one_slope(x, i0(x) - y / x),)
)
i0e: Primitive = _special("i0e", lambda x: _scaled_i(0, x), lambda g, y, x: (g * (i1e(x) - sign(x) * y),))
i1e: Primitive = _special(
    "i1e", lambda x: _scaled_i(1, x), lambda g, y, x: (g * _order_one_slope(x, i0e(x) - y * (sign(x) + 1 / x)),)
)

# PyTorch gives the rest no gradient. The first four are named as in the C library.
j0 = _special("j0", lambda x: _bessel_j(0, x), None, cost=400)
j1 = _special("j1", lambda x: _bessel_j(1, x), None, cost=400)
y0 = _special("y0", lambda x: _bessel_y(0, x), None, cost=400)
y1 = _special("y1", lambda x: _bessel_y(1, x), None, cost=400)
k0e = _special("k0e", lambda x: _real_scaled_k(0, x), None)
k1e = _special("k1e", lambda x: _real_scaled_k(1, x), None)
airy_ai = _special("airy_ai", _airy_ai, None, cost=300)
