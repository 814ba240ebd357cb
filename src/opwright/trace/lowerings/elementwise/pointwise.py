"""Arithmetic, rounding and the elementary functions."""

import math
from collections.abc import Callable
from typing import Any

import torch

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.dtypes import FLOAT32, INT32, INT64
from opwright.ir.expressions import Expr, Operand, const
from opwright.ir.primitives import cast, eq, is_infinite, is_nan, select, where
from opwright.trace.lowerings.elementwise.casts import as_step
from opwright.trace.table import Aliasing, lowers, pointwise
from opwright.trace.value import Value, to_torch


def _unary(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: function(x)


def _binary(function: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda x, other: function(x, other)


for _primitive in (el.exp, el.exp2, el.expm1, el.log2, el.log10, el.log1p, el.erf, el.erfc):
    pointwise(_primitive.name, floating=True)(_unary(_primitive))
for _primitive in (el.sin, el.cos, el.tan, el.sinh, el.cosh, el.tanh):
    pointwise(_primitive.name, floating=True)(_unary(_primitive))
for _primitive in (el.asin, el.acos, el.atan, el.asinh, el.acosh, el.atanh):
    pointwise(f"{_primitive.name} arc{_primitive.name[1:]}", floating=True)(_unary(_primitive))
for _primitive in (el.hypot, el.nextafter, p.copysign):
    pointwise(_primitive.name, floating=True)(_binary(_primitive))

pointwise("atan2 arctan2", floating=True)(_binary(el.atan2))
pointwise("sigmoid expit", floating=True)(_unary(el.sigmoid))
pointwise("neg negative")(_unary(p.neg))
lowers("positive real conj conj_physical resolve_conj resolve_neg", aliasing=Aliasing.SELF, is_pointwise=True)(
    lambda x: x
)
pointwise("sign sgn")(lambda x: as_step(p.sign(x), x))
pointwise("reciprocal", floating=True)(lambda x: 1 / x)
pointwise("rsqrt", floating=True)(lambda x: 1 / p.sqrt(x))
pointwise("deg2rad", floating=True)(lambda x: x * (math.pi / 180))
pointwise("rad2deg", floating=True)(lambda x: x * (180 / math.pi))
pointwise("angle", floating=True)(lambda x: as_step(select(is_nan(x), x, cast(x < 0, x.dtype) * math.pi), x))
pointwise("floor")(lambda x: p.floor(x) if x.dtype.is_float else x)
pointwise("ceil")(lambda x: p.ceil(x) if x.dtype.is_float else x)
pointwise("trunc fix")(lambda x: p.trunc(x) if x.dtype.is_float else x)
pointwise("frac")(lambda x: x - p.trunc(x))
pointwise("mul multiply")(_binary(p.mul))
pointwise("ldexp", floating=True)(lambda x, other: x * el.exp2(other))
pointwise("heaviside")(lambda x, values: select(eq(x, 0), values, cast(x > 0, x.dtype)))
absolute = pointwise("abs absolute")(_unary(p.absolute))
maximum = pointwise("maximum")(_binary(p.maximum))
minimum = pointwise("minimum")(_binary(p.minimum))


@pointwise("add")
def add(x: Expr, other: Expr, *, alpha: Operand = 1) -> Expr:
    return x + other * alpha


@pointwise("sub subtract")
def sub(x: Expr, other: Expr, *, alpha: Operand = 1) -> Expr:
    return x - other * alpha


@pointwise("rsub")
def rsub(x: Expr, other: Expr, alpha: Operand = 1) -> Expr:
    return other - x * alpha


@pointwise("addcmul")
def addcmul(x: Expr, tensor1: Expr, tensor2: Expr, *, value: Operand = 1) -> Expr:
    return x + tensor1 * value * tensor2


@pointwise("addcdiv")
def addcdiv(x: Expr, tensor1: Expr, tensor2: Expr, *, value: Operand = 1) -> Expr:
    return x + tensor1 * value / tensor2


@pointwise("lerp")
def lerp(x: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that weights 0 and 1 are exact."""
    return where(abs(weight) < 0.5, x + weight * (end - x), end - (end - x) * (1 - weight))


@pointwise("round")
def round_to(x: Expr, decimals: int = 0) -> Expr:
    if not x.dtype.is_float:
        return x
    scale = 10.0 ** abs(decimals)
    return p.round_even(x * scale) / scale if decimals >= 0 else p.round_even(x / scale) * scale


@lowers("nan_to_num", is_pointwise=True)
def nan_to_num(x: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(to_torch(x.dtype)).max
    return _replace_specials(
        x, 0.0 if nan is None else nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    )


@pointwise()
def _replace_specials(x: Expr, nan: Expr, posinf: Expr, neginf: Expr) -> Expr:
    return select(is_nan(x), nan, select(is_infinite(x), select(x > 0, posinf, neginf), x))


@pointwise("logit", floating=True)
def logit(x: Expr, eps: Operand | None = None) -> Expr:
    if eps is not None:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    value = el.log(x / (1 - x))
    outside = select((x < 0) | (x > 1), math.nan, const(1, x.dtype))
    return p.with_gradient_of(value, (el.log(x) - el.log1p(-x)) * outside)


@pointwise("sinc", floating=True)
def sinc(x: Expr) -> Expr:
    """Near zero it is a Taylor series, since the derivatives of the quotient would cancel."""
    angle = x * math.pi
    square = angle * angle
    series = 1 - square * (1 / (18 * 19))
    for k in range(16, 0, -2):
        series = 1 - series * square * (1 / (k * (k + 1)))
    return where(square < 1, series, el.sin(angle) / angle)


def _times_logarithm(x: Expr, other: Expr, logarithm: Expr, is_singular: Expr) -> Expr:
    return p.with_gradient_of(
        select(eq(x, 0) & ~is_nan(other), 0, x * logarithm),
        select(eq(x, 0) & is_singular, p.detach(x), x) * logarithm,
    )


xlogy = pointwise("xlogy", floating=True)(lambda x, other: _times_logarithm(x, other, el.log(other), other <= 0))
pointwise("xlog1py", floating=True)(lambda x, other: _times_logarithm(x, other, el.log1p(other), other <= -1))


def _log_add_exp(x: Expr, other: Expr, scale: float) -> Expr:
    first_leads = x >= other
    high, low = where(first_leads, x, other), where(first_leads, other, x)
    both_infinite = is_infinite(x) & eq(x, other)
    return where(both_infinite, (x + other) * 0.5, high + el.log1p(el.exp((low - high) * scale)) * (1 / scale))


pointwise("logaddexp", floating=True)(lambda x, other: _log_add_exp(x, other, 1.0))
pointwise("logaddexp2", floating=True)(lambda x, other: _log_add_exp(x, other, math.log(2)))


@lowers("frexp", is_pointwise=True)
def frexp(x: Value) -> dict[str, Value]:
    integer, digits, bias = (INT32, 23, 126) if x.dtype.compute is FLOAT32 else (INT64, 52, 1022)

    def exponent(value: Expr) -> Expr:
        is_subnormal = abs(value) < 2.0**-bias
        bits = p.bitcast(abs(select(is_subnormal, value * 2.0**64, value)), integer)
        found = (bits >> digits) - bias - cast(is_subnormal, integer) * 64
        return cast(select((abs(value) > 0) & (abs(value) < math.inf), found, 0), INT32)

    def mantissa(value: Expr) -> Expr:
        half = exponent(value) >> 1  # in two steps, because the whole power of two may be out of range
        parts = half, exponent(value) - half
        scales = [p.bitcast((bias + 1 - cast(part, integer)) << digits, value.dtype) for part in parts]
        return value * scales[0] * scales[1]

    return {"mantissa": x.map(mantissa), "exponent": x.map(exponent, INT32)}
