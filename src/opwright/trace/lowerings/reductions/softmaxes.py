"""Softmax, its logarithm and their backward operators."""

from typing import Any

from opwright.ir import elementary as el
from opwright.ir.primitives import eq, select, zero_if_infinite
from opwright.ir.reductions import MAX, SUM
from opwright.trace.lowerings.creation.constructors import chosen_dtype
from opwright.trace.lowerings.elementwise.casts import contiguous, convert, detach, labelled, widened
from opwright.trace.lowerings.reductions.aggregates import reduce, require_float
from opwright.trace.table import lowers
from opwright.trace.value import Value, from_torch


def _below_maximum(x: Value, dim: int, dtype: Any) -> Value:
    x = convert(x, chosen_dtype(dtype, x.dtype))
    require_float("softmax", x, NotImplementedError)
    return x - reduce(MAX, detach(x), dim, True)


@lowers("softmax")
def softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    weights = _below_maximum(x, dim, dtype).map(el.exp)
    return contiguous(weights * reduce(SUM, weights, dim, True).map(lambda total: 1 / total))


@lowers("log_softmax")
def log_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    shifted = _below_maximum(x, dim, dtype)
    return contiguous(shifted - reduce(SUM, shifted.map(el.exp), dim, True).map(el.log))


lowers("_softmax")(lambda x, dim, half_to_float: softmax(widened(x) if half_to_float else x, dim))
lowers("_log_softmax")(lambda x, dim, half_to_float: log_softmax(widened(x) if half_to_float else x, dim))


def masked_exponentials(x: Value, dim: int) -> tuple[Value, Value, Value]:
    """exp(x - shift), its sum and the shift. A row that is all -inf has zeros, a sum of 1 and a shift of 0."""
    shift = reduce(MAX, detach(x), dim, True).map(zero_if_infinite)
    weights = (x - shift).map(el.exp)
    return weights, reduce(SUM, weights, dim, True).map(lambda a: select(eq(a, 0), 1, a)), shift


@lowers("_safe_softmax", kinds="f")
def safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    weights, total, _ = masked_exponentials(convert(x, chosen_dtype(dtype, x.dtype)), dim)
    return contiguous(weights * total.map(lambda a: 1 / a))


@lowers("_softmax_backward_data", kinds="f")
def softmax_backward(grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    return contiguous(labelled(y * (grad - reduce(SUM, grad * y, dim, True)), from_torch(input_dtype)))


@lowers("_log_softmax_backward_data", kinds="f")
def log_softmax_backward(grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    return contiguous(labelled(grad - y.map(el.exp) * reduce(SUM, grad, dim, True), from_torch(input_dtype)))
