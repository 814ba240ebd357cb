"""ATen's backward operators for activations. Those that are given the result, not the input, are written out."""

from functools import partial
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.expressions import Expr, Operand
from opwright.ir.primitives import select, where
from opwright.trace.lowerings.creation.random import uniform
from opwright.trace.lowerings.elementwise.pointwise import logit
from opwright.trace.lowerings.nn import activations
from opwright.trace.lowerings.pullbacks import backward_of, gradient_of, pull_back
from opwright.trace.table import OPERATORS, lowers, pointwise
from opwright.trace.value import Number, Value, elementwise

for _name in "hardshrink hardsigmoid hardswish hardtanh mish silu softplus softshrink glu".split():
    lowers(f"{_name}_backward", kinds="f")(backward_of(OPERATORS[_name].function))
lowers("logit_backward", kinds="f")(backward_of(logit))

pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("threshold_backward")(lambda grad, x, threshold=0: select(x <= threshold, 0, grad))


@pointwise("leaky_relu_backward")
def leaky_relu_backward(grad: Expr, x: Expr, slope: Operand = 0.01, is_result: bool = False) -> Expr:
    return select(x > 0, grad, grad * slope)


@lowers("gelu_backward", is_pointwise=True)
def gelu_backward(grad: Value, x: Value, *, approximate: str = "none") -> Value:
    return gradient_of(partial(activations.gelu, approximate=approximate), grad, x)


@lowers("elu_backward", is_pointwise=True)
def elu_backward(grad: Value, alpha: Number, scale: Number, input_scale: Number, is_result: bool, x: Value) -> Value:
    def element(g: Expr, a: Expr, floor: Expr, gain: Expr, rate: Expr) -> Expr:
        curve = a + floor * gain if is_result else floor * gain * el.exp(a * rate)
        return g * select(a <= 0, rate * curve, gain)

    return elementwise(element, grad, x, alpha, scale, input_scale)


@lowers("log_sigmoid_forward", kinds="f")
def log_sigmoid_forward(x: Value) -> tuple[Value, Value]:
    return x.map(activations.log_sigmoid), x.map(lambda a: el.exp(-abs(a)))


@lowers("log_sigmoid_backward", kinds="f")
def log_sigmoid_backward(grad: Value, x: Value, buffer: Value) -> Value:
    return elementwise(lambda g, a: g * el.sigmoid(-a), grad, x)


prelu_kernel = pointwise("_prelu_kernel")(lambda x, weight: where(x > 0, x, x * weight))


@lowers("_prelu_kernel_backward", kinds="f")
def prelu_backward(grad: Value, x: Value, weight: Value) -> tuple[Value, ...]:
    """Autograd sums the weight's gradient to its shape."""
    return tuple(pull_back(prelu_kernel, grad, [x, elementwise(lambda a, w: w, x, weight)], [0, 1]))


@lowers("rrelu_with_noise_functional", kinds="f")
def rrelu_with_noise(
    x: Value, noise: Value, lower: Any, upper: Any, training: bool, generator: Any
) -> tuple[Value, Value]:
    if not training:
        return activations.rrelu(x, lower, upper), noise
    drawn = uniform(x, lower, upper, generator=generator)
    slopes = elementwise(lambda a, slope: select(a <= 0, slope, 1), x, drawn)
    return x * slopes, slopes


@lowers("rrelu_with_noise_backward", kinds="f")
def rrelu_backward(
    grad: Value, x: Value, noise: Value, lower: Any, upper: Any, training: bool, is_result: bool
) -> Value:
    return grad * noise if training else gradient_of(activations.rrelu, grad, x, lower, upper)
