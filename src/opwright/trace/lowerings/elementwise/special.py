"""The special functions of `torch.special`."""

import math
from collections.abc import Callable
from typing import Any

from opwright.ir import elementary as el
from opwright.ir import special as sp
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Expr, const
from opwright.ir.primitives import cast, detach, eq, is_infinite, select, typed
from opwright.trace.context import Unsupported
from opwright.trace.table import lowers, pointwise
from opwright.trace.value import Number, Value, elementwise

_HIGHEST_DEGREE = 512  # a polynomial's recurrence is unrolled
_HIGHEST_NARROW_ORDER = 8


def _function(names: str, element: Callable[[Expr], Expr]) -> None:
    pointwise(names, floating=True)(lambda x: element(x))


def _without_gradient(name: str, element: Callable[[Expr], Expr]) -> None:
    _function(name, lambda x: detach(element(x)))


for _primitive in (sp.erfinv, sp.erfcx, sp.ndtri, sp.log_ndtr, sp.entr, sp.i0, sp.i0e, sp.i1, sp.i1e):
    _function(_primitive.name, _primitive)
_function("lgamma gammaln", sp.lgamma)
_function("digamma psi", sp.digamma)
_function("ndtr", lambda x: 0.5 * el.erfc(x * -math.sqrt(0.5)))
pointwise("zeta", floating=True)(lambda x, other: sp.zeta(x, other))
pointwise("igamma gammainc", floating=True)(lambda x, other: sp.igamma(x, other))
pointwise("igammac gammaincc", floating=True)(lambda x, other: sp.igammac(x, other))


for _primitive in (sp.j0, sp.j1, sp.y0, sp.y1):
    _without_gradient(f"bessel_{_primitive.name}", _primitive)
_without_gradient("modified_bessel_i0", sp.i0)
_without_gradient("modified_bessel_i1", sp.i1)
_without_gradient("modified_bessel_k0", lambda x: el.exp(-x) * sp.k0e(x))
_without_gradient("modified_bessel_k1", lambda x: el.exp(-x) * sp.k1e(x))
_without_gradient("scaled_modified_bessel_k0", sp.k0e)
_without_gradient("scaled_modified_bessel_k1", sp.k1e)
_without_gradient("spherical_bessel_j0", lambda x: select(eq(x, 0), 1, select(is_infinite(x), 0, el.sin(x) / x)))
_without_gradient("airy_ai", sp.airy_ai)


@lowers("polygamma", is_pointwise=True)
def polygamma(x: Any, n: Any) -> Value:
    if not isinstance(x, Value):  # the function takes the order first, and the method takes the tensor first
        x, n = n, x
    order = x.context.static(n)
    if order < 0:
        raise RuntimeError("polygamma(n, x) does not support negative n.")
    if order == 0:
        return elementwise(sp.digamma, x, floating=True)
    # In float64, because the factorial and the zeta function leave the range of float32 before their product does.
    scale = (-1) ** (order + 1) * (float(math.factorial(order)) if order <= 170 else math.inf)
    wide = x.context.precise(x.dtype) if order <= _HIGHEST_NARROW_ORDER else FLOAT64
    return elementwise(lambda a: cast(scale * sp.zeta(order + 1, cast(a, wide)), a.dtype), x, floating=True)


@lowers("mvlgamma multigammaln", is_pointwise=True)
def mvlgamma(x: Value, p: Any) -> Value:
    count = x.context.static(p)
    if count < 1:
        raise RuntimeError("p has to be greater than or equal to 1")

    def element(a: Expr) -> Expr:
        constant = const(count * (count - 1) / 4 * math.log(math.pi), a.dtype)
        return sum((sp.lgamma(a - i / 2) for i in range(count)), constant)

    return elementwise(element, x, floating=True)


def _polynomials(name: str, first: Callable[[Expr], Expr], step: Callable[[Expr, int, Expr, Expr], Expr]) -> None:
    """A family with P_0 = 1, P_1 = first(x) and P_(k+1) = step(x, k, P_k, P_(k-1))."""

    @lowers(name, is_pointwise=True)
    def lowering(x: Value | Number, n: Value | Number) -> Value:
        if isinstance(n, Value) or not isinstance(x, Value):
            raise Unsupported(f"{name} needs its degree as a Python number. Stack one call for each degree.")
        degree = int(x.context.static(n))
        if degree > _HIGHEST_DEGREE:
            raise Unsupported(f"{name} is limited to degree {_HIGHEST_DEGREE}. Call it outside the op.")

        def element(a: Expr) -> Expr:
            if degree <= 0:
                return const(degree == 0, a.dtype)
            wide = cast(a, x.context.precise(a.dtype))
            current, previous = first(wide), typed(1, wide.dtype)
            for k in range(1, degree):
                current, previous = step(wide, k, current, previous), current
            return detach(cast(current, a.dtype))

        return elementwise(element, x, floating=True)


def _chebyshev(kind: str, first: Callable[[Expr], Expr]) -> None:
    name = f"chebyshev_polynomial_{kind}"
    _polynomials(name, first, lambda x, k, p, q: 2 * x * p - q)
    _polynomials(f"shifted_{name}", lambda x: first(2 * x - 1), lambda x, k, p, q: 2 * (2 * x - 1) * p - q)


_chebyshev("t", lambda x: x)
_chebyshev("u", lambda x: 2 * x)
_chebyshev("v", lambda x: 2 * x - 1)
_chebyshev("w", lambda x: 2 * x + 1)
_polynomials("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q)
_polynomials("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_polynomials("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1))
_polynomials("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
