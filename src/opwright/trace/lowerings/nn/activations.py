"""Activations. Each takes PyTorch's side at its corners, so the gradient there is the same."""

import math
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Expr, Operand
from opwright.ir.index import ONE
from opwright.ir.primitives import eq, is_nan, maximum, minimum, select, where, with_gradient_of
from opwright.trace.lowerings.creation.random import uniform
from opwright.trace.lowerings.shapes.slices import chunk
from opwright.trace.lowerings.shapes.views import reshape
from opwright.trace.table import Autocast, lowers, pointwise
from opwright.trace.value import Value, elementwise, normalise_dim, scalar

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772848170429916717, 1.0507009873554804934193349852946

pointwise("relu")(lambda x: select(x <= 0, 0, x))
pointwise("threshold")(lambda x, threshold=0, value=0: select(x <= threshold, value, x))
pointwise("silu")(lambda x: x * el.sigmoid(x))
pointwise("relu6")(lambda x: _hardtanh(x, 0, 6))
pointwise("hardtanh")(lambda x, min_val=-1, max_val=1: _hardtanh(x, min_val, max_val))
pointwise("hardsigmoid")(lambda x: with_gradient_of(_hardtanh(x + 3, 0, 6), select(abs(x) < 3, x, 0)) * (1 / 6))
pointwise("hardswish")(lambda x: with_gradient_of(x * _hardtanh(x + 3, 0, 6) * (1 / 6), _hardswish_pieces(x)))
pointwise("hardshrink")(lambda x, lambd=0.5: select(abs(x) <= lambd, 0, x))
pointwise("selu")(lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE, 1))
pointwise("elu")(lambda x, alpha=1, scale=1, input_scale=1: _elu(x, alpha, scale, input_scale))
pointwise("celu")(lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha))


def _hardtanh(x: Expr, low: Operand, high: Operand) -> Expr:
    value = minimum(maximum(x, low), high)
    return with_gradient_of(value, select((x <= low) | (x >= high), 0, x)) if x.dtype.is_float else value


def _hardswish_pieces(x: Expr) -> Expr:
    return select(x <= -3, 0, where(x < 3, x * (x + 3) * (1 / 6), x))


def _elu(x: Expr, alpha: Operand, scale: Operand, input_scale: Operand) -> Expr:
    # The gradient comes from exp, because expm1(x) + 1 loses it all for very negative x.
    scaled = x * input_scale
    curve = with_gradient_of(el.expm1(scaled), where(eq(x, 0), scaled, el.exp(scaled)))  # it does not bend at zero
    return where(x > 0, x, curve * alpha) * scale


@pointwise("leaky_relu")
def leaky_relu(x: Expr, negative_slope: Operand = 0.01) -> Expr:
    return where(x > 0, x, x * negative_slope)


@lowers("rrelu", kinds="f")
def rrelu(x: Value, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False, generator: Any = None) -> Value:
    low, high = scalar(lower, FLOAT64), scalar(upper, FLOAT64)
    if x.context.holds(low > high):
        raise RuntimeError("Lower bound should be less than or equal to the upper bound")
    middle = (scalar(lower, x.dtype) + scalar(upper, x.dtype)) / 2
    return leaky_relu(x, uniform(x, lower, upper, generator=generator) if training else middle)


@lowers("prelu", autocast=Autocast.LOW, kinds="f")
def prelu(x: Value, weight: Value) -> Value:
    channels = x.shape[1] if x.ndim > 1 else ONE
    if (
        x.dtype is not weight.dtype
        or weight.ndim > 1
        or not (weight.numel is ONE or x.context.same(weight.numel, channels))
    ):
        raise RuntimeError("prelu: the weight must have the input's dtype, and one element or one for each channel")
    slope = reshape(weight, [-1] + [1] * (x.ndim - 2) if x.ndim else [])
    return elementwise(lambda a, w: where(a > 0, a, a * w), x, slope)


@pointwise("softshrink")
def softshrink(x: Expr, lambd: Operand = 0.5) -> Expr:
    return select(abs(x) <= lambd, 0, select(x > 0, x - lambd, x + lambd))


@pointwise("gelu")
def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and exact in the left tail
        scale = 2 * math.sqrt(2 / math.pi)
        return x * el.sigmoid(x * (x * x * (0.044715 * scale) + scale))
    return x * 0.5 * (1 + el.erf(x * math.sqrt(0.5)))


@pointwise("softplus")
def softplus(x: Expr, beta: Operand = 1, threshold: Operand = 20) -> Expr:
    return where(x * beta > threshold, x, el.log1p(el.exp(x * beta)) / beta)


@pointwise("mish")
def mish(x: Expr) -> Expr:
    """With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2). Past 20 it is 1.

    For a large n it is written 1 - 2 / (n + 2), since the derivatives of the first form would cancel.
    """
    e = el.exp(x)
    n = e * (e + 2)
    share = select(x > 0, -2, n) / (n + 2)
    return where(x > 20, x, x * select(x > 0, 1 + share, share))


def log_sigmoid(x: Expr) -> Expr:
    negative = (x < 0) | is_nan(x)
    return select(negative, x, 0) - el.log1p(el.exp(select(negative, x, -x)))


pointwise("log_sigmoid")(log_sigmoid)


@lowers("glu", kinds="f")
def glu(x: Value, dim: int = -1) -> Value:
    if not x.ndim or not x.context.equal(x.shape[normalise_dim(dim, x.ndim)] % 2, 0):
        raise RuntimeError(f"glu: dimension {dim} of a tensor of shape {x.context.hints(x.shape)} cannot be halved")
    return elementwise(lambda a, b: a * el.sigmoid(b), *chunk(x, 2, dim), floating=True)
