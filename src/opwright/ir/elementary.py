"""The transcendental primitives. A back end takes them from its maths library or from `codegen.maths`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.ir.expressions import Expr, Primitive, const
from opwright.ir.primitives import detach, eq, select, sqrt, trunc

_LN2, _LN10, _ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)


def _unary(name: str, reference: Callable[..., Any], derivative: Callable[..., Expr], cost: int = 20) -> Primitive:
    """The reference is taken in float64, so that a folded float32 constant is correctly rounded."""
    return Primitive(name, lambda x: reference(x.astype(np.float64)), lambda *given: (derivative(*given),), cost=cost)


exp = _unary("exp", np.exp, lambda g, y, x: g * y, cost=14)
exp2 = _unary("exp2", np.exp2, lambda g, y, x: g * y * _LN2, cost=14)
expm1 = _unary("expm1", np.expm1, lambda g, y, x: g * (y + 1))
log = _unary("log", np.log, lambda g, y, x: g / x)
log2 = _unary("log2", np.log2, lambda g, y, x: g / (x * _LN2))
log10 = _unary("log10", np.log10, lambda g, y, x: g / (x * _LN10))
log1p = _unary("log1p", np.log1p, lambda g, y, x: g / (x + 1))
sigmoid = _unary("sigmoid", lambda x: np.exp(-np.logaddexp(0, -x)), lambda g, y, x: g * ((1 - y) * y))

sin: Primitive = _unary("sin", np.sin, lambda g, y, x: g * cos(x))
cos: Primitive = _unary("cos", np.cos, lambda g, y, x: g * -sin(x))
tan = _unary("tan", np.tan, lambda g, y, x: g * (1 + y * y))
asin = _unary("asin", np.arcsin, lambda g, y, x: g / sqrt((1 - x) * (1 + x)))
acos = _unary("acos", np.arccos, lambda g, y, x: -g / sqrt((1 - x) * (1 + x)))
atan = _unary("atan", np.arctan, lambda g, y, x: g / (1 + x * x))

sinh: Primitive = _unary("sinh", np.sinh, lambda g, y, x: g * cosh(x))
cosh: Primitive = _unary("cosh", np.cosh, lambda g, y, x: g * sinh(x))
tanh = _unary("tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
asinh = _unary("asinh", np.arcsinh, lambda g, y, x: g / sqrt(x * x + 1), cost=40)
acosh = _unary("acosh", np.arccosh, lambda g, y, x: g / sqrt((x - 1) * (x + 1)), cost=40)
atanh = _unary("atanh", np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)), cost=30)

erf = _unary("erf", np.vectorize(math.erf, otypes=[float]), lambda g, y, x: g * (_ERF_SLOPE * exp(-(x * x))))
erfc = _unary("erfc", np.vectorize(math.erfc, otypes=[float]), lambda g, y, x: g * (-_ERF_SLOPE * exp(-(x * x))))


def _power_derivative(g: Expr, y: Expr, base: Expr, exponent: Expr) -> tuple[Expr, Expr]:
    """Where a slope is replaced by zero its base is replaced too, so that the next derivative meets no infinity."""
    is_flat, vanishes = eq(exponent, 0), eq(base, 0) & (exponent >= 0)
    return (
        select(is_flat, 0, g * (exponent * power(select(is_flat, 1, base), exponent - 1))),
        g * select(vanishes, 0, y * log(select(vanishes, 1, base))),
    )


def _atan2_derivative(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    squared = a * a + b * b
    scaled = g * select(eq(squared, 0), 0, 1 / squared)
    return scaled * b, -(scaled * a)


def _hypot_derivative(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    length = select(eq(y, 0), 1, y)  # a norm, so its gradient at the origin is zero
    return g * (a / length), g * (b / length)


power: Primitive = Primitive("pow", lambda a, b: np.power(a.astype(np.float64), b), _power_derivative, cost=60)
atan2 = Primitive("atan2", np.arctan2, _atan2_derivative, cost=30)
hypot = Primitive("hypot", np.hypot, _hypot_derivative, cost=20)
fmod = Primitive("fmod", np.fmod, lambda g, y, a, b: (g, -(g * trunc(detach(a / b)))), cost=20)
nextafter = Primitive("nextafter", np.nextafter, lambda g, y, a, b: (g, const(0, g.dtype)), cost=10)
