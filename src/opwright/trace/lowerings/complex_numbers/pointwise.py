"""Arithmetic, the elementary functions and the comparisons."""

import inspect
import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from opwright.ir.dtypes import FLOAT16
from opwright.ir.expressions import Expr
from opwright.ir.index import Shape, indices_of
from opwright.ir.primitives import cast, eq, is_infinite, is_nan
from opwright.trace.complex import Complex, complex_dtype
from opwright.trace.lowerings.complex_numbers import scalars
from opwright.trace.lowerings.complex_numbers.scalars import Pair
from opwright.trace.lowerings.complex_numbers.table import lowers
from opwright.trace.table import Autocast
from opwright.trace.value import Value, broadcast_shape, make, promote


def elementwise(function: Callable[..., Pair | Expr], *operands: Any) -> Any:
    """Apply `function` to tensors and numbers, real or not, as pairs. They are promoted as their real parts are."""
    reals = [x.real if isinstance(x, Complex | complex | Pair) else x for x in operands]
    tensors = [x for x in reals if isinstance(x, Value)]
    context = tensors[0].context
    dtype = promote(context, reals)
    dtype = dtype if dtype is FLOAT16 else dtype.compute  # as in PyTorch, where complex32 is another matter
    complex_dtype(dtype)

    def pair(x: Any, i: Shape) -> Pair:
        if isinstance(x, Complex):
            return Pair(cast(x.real.broadcast_at(i), dtype), cast(x.imag.broadcast_at(i), dtype))
        return Pair.of(x.broadcast_at(i) if isinstance(x, Value) else x, dtype)

    shape = broadcast_shape(context, (tensor.shape for tensor in tensors))
    found = function(*(pair(x, indices_of(shape)) for x in operands))
    if isinstance(found, Pair):
        return Complex.of(*(make(context, shape, lambda _, x=x: x, dtype) for x in (found.real, found.imag)))  # type: ignore[misc]
    return make(context, shape, lambda _: found, found.dtype)


def pointwise(names: str) -> Callable[[Callable[..., Pair | Expr]], Callable[..., Any]]:
    """Register a function on pairs. The parameters that have defaults are numbers, and take no part in promotion."""

    def register(function: Callable[..., Pair | Expr]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @wraps(function)
        def lowering(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            keys = [key for key, parameter in signature.parameters.items() if parameter.default is parameter.empty]
            return elementwise(
                lambda *pairs: function(**given | dict(zip(keys, pairs, strict=True))), *(given[key] for key in keys)
            )

        return lowers(names, is_pointwise=True)(lowering)

    return register


def _unary(function: Callable[[Pair], Pair | Expr]) -> Callable[[Pair], Pair | Expr]:
    return lambda x: function(x)


def _times(z: Pair, factor: Any) -> Pair:
    return z if type(factor) is int and factor == 1 else z * z.like(factor)


for _name in "exp expm1 log log1p sqrt sin cos tan sinh cosh tanh reciprocal angle".split():
    pointwise(_name)(_unary(getattr(scalars, _name)))
pointwise("sigmoid expit")(_unary(scalars.sigmoid))
pointwise("sgn")(_unary(scalars.sign))
pointwise("exp2")(lambda x: scalars.exp(x.scaled(math.log(2))))
pointwise("log2")(lambda x: scalars.log(x).scaled(1 / math.log(2)))
pointwise("log10")(lambda x: scalars.log(x).scaled(1 / math.log(10)))
pointwise("rsqrt")(lambda x: scalars.reciprocal(scalars.sqrt(x)))
pointwise("square")(lambda x: x * x)
pointwise("pow")(lambda x, exponent: scalars.power(x, exponent))
pointwise("neg negative")(lambda x: -x)
pointwise("conj_physical _conj_physical")(lambda x: x.conjugate())
absolute = pointwise("abs absolute")(_unary(scalars.magnitude))
nonzero = pointwise("")(lambda x: ~x.is_zero)

add = pointwise("add")(lambda x, other, *, alpha=1: x + _times(other, alpha))
subtract = pointwise("sub subtract")(lambda x, other, *, alpha=1: x - _times(other, alpha))
multiply = pointwise("mul multiply")(lambda x, other: x * other)
pointwise("rsub")(lambda x, other, alpha=1: other - _times(x, alpha))
pointwise("div divide true_divide")(lambda x, other, *, rounding_mode=None: x / other)  # PyTorch refuses a mode
pointwise("addcmul")(lambda x, tensor1, tensor2, *, value=1: x + _times(tensor1, value) * tensor2)
pointwise("addcdiv")(lambda x, tensor1, tensor2, *, value=1: x + _times(tensor1, value) / tensor2)

pointwise("eq __eq__")(lambda x, other: scalars.equal(x, other))
pointwise("ne not_equal __ne__")(lambda x, other: ~scalars.equal(x, other))
pointwise("logical_not")(lambda x: x.is_zero)
pointwise("isreal")(lambda x: eq(x.imag, 0))
pointwise("isnan")(lambda x: is_nan(x.real) | is_nan(x.imag))
pointwise("isinf")(lambda x: is_infinite(x.real) | is_infinite(x.imag))
pointwise("isfinite")(lambda x: (abs(x.real) < math.inf) & (abs(x.imag) < math.inf))


@pointwise("lerp")
def lerp(x: Pair, end: Pair, weight: Pair) -> Pair:
    """From the nearer end, so that weights 0 and 1 are exact."""
    return scalars.choose(abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (x.like(1) - weight))


@pointwise("isclose")
def isclose(x: Pair, other: Pair, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Expr:
    distance, allowed = abs(x - other), abs(other) * x.like(rtol).real + x.like(atol).real
    close = scalars.equal(x, other) | ((distance < math.inf) & (distance <= allowed))
    return close | (~scalars.equal(x, x) & ~scalars.equal(other, other)) if equal_nan else close


@lowers("complex", is_pointwise=True)
def from_parts(real: Value, imag: Value) -> Complex:
    return elementwise(lambda a, b: Pair(a.real, b.real), real, imag)


@lowers("polar", autocast=Autocast.FLOAT32)
def polar(abs: Value, angle: Value) -> Complex:
    if not (isinstance(abs, Value) and isinstance(angle, Value) and abs.dtype is angle.dtype and abs.dtype.is_float):
        raise RuntimeError("polar expects two real floating-point tensors of one dtype")
    return elementwise(lambda a, b: scalars.polar(a.real, b.real), abs, angle)
