"""Loss functions. `reduction` is ATen's number: 0 for none, 1 for the mean and 2 for the sum."""

from collections.abc import Callable
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.dtypes import BOOL, INT64
from opwright.ir.expressions import Expr
from opwright.ir.primitives import cast, check_probability, detach, eq, maximum, ne, select, where, with_gradient_of
from opwright.trace.lowerings.activations import log_sigmoid
from opwright.trace.lowerings.casts import convert
from opwright.trace.lowerings.gathers import checked, gather_unchecked, select_along
from opwright.trace.lowerings.normalisations import log_softmax
from opwright.trace.lowerings.pointwise import xlogy
from opwright.trace.lowerings.reductions import mean, sum_over
from opwright.trace.lowerings.views import reshape
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Number, Value, elementwise, replaced

FLOAT32 = {"autocast": Autocast.FLOAT32}


def _reduced(losses: Value, reduction: int) -> Value:
    return mean(losses) if reduction == 1 else sum_over(losses) if reduction else losses


def _of_difference(loss: Callable[..., Expr], default: float = 0.0) -> Any:
    def lowering(x: Value, target: Value, reduction: int = 1, threshold: Number = default) -> Value:
        return _reduced(elementwise(lambda a, b, t: loss(a - b, t), x, target, threshold), reduction)

    return lowering


lowers("mse_loss", **FLOAT32)(_of_difference(lambda d, _: d * d))
lowers("l1_loss", **FLOAT32)(_of_difference(lambda d, _: abs(d)))
lowers("huber_loss", **FLOAT32)(_of_difference(lambda d, t: where(abs(d) < t, d * d / 2, t * (abs(d) - t / 2)), 1.0))
lowers("smooth_l1_loss", **FLOAT32)(_of_difference(lambda d, t: where(abs(d) < t, d * d / 2 / t, abs(d) - t / 2), 1.0))


@lowers("kl_div", **FLOAT32)
def kl_div(x: Value, target: Value, reduction: int = 1, log_target: bool = False) -> Value:
    return _reduced(target.map(el.exp) * (target - x) if log_target else xlogy(target, target) - target * x, reduction)


@lowers("binary_cross_entropy", **FLOAT32)
def binary_cross_entropy(x: Value, target: Value, weight: Value | None = None, reduction: int = 1) -> Value:
    def loss(chance: Expr, label: Expr) -> Expr:
        chance = check_probability((chance >= 0) & (chance <= 1), chance)
        # PyTorch's limits: logarithms stop at -100, and the slope at 1e12.
        hit, miss = (with_gradient_of(maximum(log, -100), log) for log in (el.log(chance), el.log1p(-chance)))
        spread, fixed = chance * (1 - chance), detach(chance)
        steep = chance * detach((chance - label) * 1e12) - label * (el.log(fixed) - el.log1p(-fixed))
        value = (label - 1) * miss - label * hit
        return with_gradient_of(value, where(spread < 1e-12, steep, value))

    losses = elementwise(loss, x, target)
    return _reduced(losses if weight is None else losses * weight, reduction)


@lowers("binary_cross_entropy_with_logits", **FLOAT32)
def binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None = None, pos_weight: Value | None = None, reduction: int = 1
) -> Value:
    positive = x.map(log_sigmoid)
    positive = positive if pos_weight is None else positive * ((pos_weight - 1) * target + 1)
    losses = elementwise(lambda logit, label, term: (1 - label) * logit - term, x, target, positive)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _class_dim(x: Value) -> int:
    return int(x.ndim > 1)


def _by_class(x: Value, weight: Value | None) -> Value:
    if weight is not None and not x.context.same_shape(weight.shape, [x.shape[_class_dim(x)]]):
        raise RuntimeError("weight tensor should be defined either for all classes or no classes")
    return x if weight is None else x * reshape(weight, [weight.numel] + [1] * (x.ndim - 2))


@lowers("nll_loss_nd nll_loss", **FLOAT32)
def nll_loss(
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: Any = 0,
) -> Value:
    context, dim = x.context, _class_dim(x)
    if not x.ndim or not context.same_shape(target.shape, replaced(x.shape, dim)):
        error = ValueError if x.ndim < 3 and target.ndim <= 1 else RuntimeError
        raise error(
            f"a target of shape {context.hints(target.shape)} does not match an input of {context.hints(x.shape)}"
        )
    if target.dtype.name not in ("int64", "uint8"):
        raise RuntimeError(f"expected class indices of dtype int64, but got {target.dtype}")
    labels = convert(target, INT64)
    counted = labels.map(lambda label: ne(label, ignore_index), BOOL)
    classes = checked(labels.map(lambda label: select(eq(label, ignore_index), 0, label)), x.shape[dim])
    weighted = _by_class(x, weight)
    scores = gather_unchecked(weighted, dim, classes)
    if context.holds(smoothing > 0):
        scores = scores * (1 - smoothing) + mean(weighted, dim) * smoothing
    losses = scores.new(scores.shape, lambda i: where(counted.at(i), -scores.at(i), 0))
    if reduction != 1:
        return _reduced(losses, reduction)
    shares = losses.new(losses.shape, lambda i: cast(counted.at(i), x.dtype.compute))
    return sum_over(losses) / sum_over(shares if weight is None else shares * select_along(weight, 0, classes))


@lowers("cross_entropy_loss", **FLOAT32)
def cross_entropy(
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: Any = 0.0,
) -> Value:
    dim = _class_dim(x)
    scores = log_softmax(x, dim)
    if not target.dtype.is_float:
        return nll_loss(scores, target, weight, reduction, ignore_index, label_smoothing)
    if not x.context.same_shape(x.shape, target.shape):
        raise RuntimeError("class probabilities must have the shape of the input")
    target = elementwise(lambda t, s, n: t * (1 - s) + s / n, target, label_smoothing, x.shape[dim])
    return _reduced(sum_over(_by_class(scores * target, weight), dim) * -1, reduction)
