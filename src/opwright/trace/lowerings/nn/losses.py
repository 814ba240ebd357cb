"""Loss functions. `reduction` is ATen's number: 0 for none, 1 for the mean and 2 for the sum."""

import math
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.dtypes import BOOL, FLOAT64, INT64
from opwright.ir.expressions import Expr, IndexValue
from opwright.ir.index import ZERO, Shape
from opwright.ir.primitives import (
    cast,
    check_probability,
    detach,
    eq,
    maximum,
    ne,
    select,
    sqrt,
    where,
    with_gradient_of,
)
from opwright.trace.lowerings.elementwise.bounds import clamp
from opwright.trace.lowerings.elementwise.casts import convert, labelled
from opwright.trace.lowerings.elementwise.pointwise import minimum, xlogy
from opwright.trace.lowerings.indexing.gathers import checked, gather_unchecked, select_along
from opwright.trace.lowerings.nn.activations import log_sigmoid
from opwright.trace.lowerings.nn.normalisations import pairwise_distance
from opwright.trace.lowerings.reductions.aggregates import mean, sum_over
from opwright.trace.lowerings.reductions.softmaxes import log_softmax
from opwright.trace.lowerings.shapes.views import at_least, reshape, unsqueeze
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Number, Value, elementwise, replaced, scalar

LOSS = {"autocast": Autocast.FLOAT32, "kinds": "f"}


def reduced(losses: Value, reduction: int) -> Value:
    return mean(losses) if reduction == 1 else sum_over(losses) if reduction else losses


@lowers("mse_loss", autocast=Autocast.FLOAT32)
def mse_loss(x: Value, target: Value, reduction: int = 1) -> Value:
    return reduced((x - target).map(lambda d: d * d), reduction)


@lowers("l1_loss", autocast=Autocast.FLOAT32)
def l1_loss(x: Value, target: Value, reduction: int = 1) -> Value:
    return reduced((x - target).map(abs), reduction)


@lowers("huber_loss", **LOSS)
def huber_loss(x: Value, target: Value, reduction: int = 1, delta: Any = 1.0) -> Value:
    if x.context.holds(scalar(delta, FLOAT64) <= 0):
        raise RuntimeError("huber_loss does not support non-positive values for delta.")
    return reduced(
        elementwise(lambda d, t: where(abs(d) < t, d * d / 2, t * (abs(d) - t / 2)), x - target, delta), reduction
    )


@lowers("smooth_l1_loss", **LOSS)
def smooth_l1_loss(x: Value, target: Value, reduction: int = 1, beta: Any = 1.0) -> Value:
    if x.context.holds(scalar(beta, FLOAT64) < 0):
        raise RuntimeError("smooth_l1_loss does not support negative values for beta.")
    return reduced(
        elementwise(lambda d, t: where(abs(d) < t, d * d * (0.5 / t), abs(d) - t / 2), x - target, beta), reduction
    )


@lowers("soft_margin_loss", **LOSS)
def soft_margin_loss(x: Value, target: Value, reduction: int = 1) -> Value:
    return reduced(labelled(x * target, x.dtype).map(lambda agreement: -log_sigmoid(agreement)), reduction)


@lowers("poisson_nll_loss", **LOSS)
def poisson_nll_loss(x: Value, target: Value, log_input: bool, full: bool, eps: Number, reduction: int) -> Value:
    def loss(rate: Expr, count: Expr, floor: Expr) -> Expr:
        value = el.exp(rate) - count * rate if log_input else rate - count * el.log(rate + floor)
        stirling = count * el.log(count) - count + 0.5 * el.log(count * (2 * math.pi))
        return value + where(count <= 1, 0, stirling) if full else value

    return reduced(elementwise(loss, x, target, eps), reduction)


@lowers("margin_ranking_loss", autocast=Autocast.FLOAT32)
def margin_ranking_loss(x: Value, other: Value, target: Value, margin: Number = 0.0, reduction: int = 1) -> Value:
    if not x.ndim == other.ndim == target.ndim:
        raise RuntimeError("margin_ranking_loss: all input tensors should have the same number of dimensions")
    return reduced(clamp((other - x) * target + margin, 0), reduction)


@lowers("hinge_embedding_loss", **LOSS)
def hinge_embedding_loss(x: Value, target: Value, margin: Number = 1.0, reduction: int = 1) -> Value:
    def loss(distance: Expr, label: Expr, shortfall: Expr) -> Expr:
        return where(ne(label, 1), shortfall, 0) + where(ne(label, -1), distance, 0)

    return reduced(labelled(elementwise(loss, x, target, clamp(x * -1 + margin, 0)), x.dtype), reduction)


@lowers("cosine_embedding_loss", **LOSS)
def cosine_embedding_loss(x: Value, other: Value, target: Value, margin: Number = 0.0, reduction: int = 1) -> Value:
    if target.ndim > 1 or not x.ndim == other.ndim == target.ndim + 1:
        raise RuntimeError("cosine_embedding_loss expects a 0-d or 1-d target, and inputs with one dimension more")
    squares = (sum_over(x * x, -1) + 1e-12) * (sum_over(other * other, -1) + 1e-12)
    cosine = sum_over(x * other, -1) / squares.map(sqrt)

    def loss(similarity: Expr, label: Expr, excess: Expr) -> Expr:
        return where(eq(label, 1), 1 - similarity, where(eq(label, -1), excess, 0))

    return reduced(labelled(elementwise(loss, cosine, target, clamp(cosine - margin, 0)), cosine.dtype), reduction)


@lowers("triplet_margin_loss", **LOSS)
def triplet_margin_loss(
    anchor: Value,
    positive: Value,
    negative: Value,
    margin: Number = 1.0,
    p: Number = 2.0,
    eps: Number = 1e-6,
    swap: bool = False,
    reduction: int = 1,
) -> Value:
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise RuntimeError("the anchor, positive and negative tensors must have the same number of dimensions")
    apart = pairwise_distance(anchor, negative, p, eps)
    apart = minimum(apart, pairwise_distance(positive, negative, p, eps)) if swap else apart
    return reduced(clamp(pairwise_distance(anchor, positive, p, eps) + margin - apart, 0), reduction)


@lowers("multi_margin_loss", **LOSS)
def multi_margin_loss(
    x: Value, target: Value, p: Number = 1, margin: Number = 1.0, weight: Value | None = None, reduction: int = 1
) -> Value:
    context, scores = x.context, at_least(x, 2)
    if x.ndim > 2 or target.ndim > 1 or scores.shape[1] is ZERO or not context.same(target.numel, scores.shape[0]):
        raise RuntimeError("multi_margin_loss expects a non-empty vector or matrix, and one target for each row")
    if weight is not None and not context.same(weight.numel, scores.shape[1]):
        raise RuntimeError("multi_margin_loss expects one weight for each class")
    classes, is_squared = checked(at_least(target, 1), scores.shape[1]), context.static(p) == 2
    gaps = scores - unsqueeze(gather_unchecked(scores, 1, classes), 1) + margin

    def term(i: Shape) -> Expr:
        gap, is_rival = gaps.at(i), ne(classes.at(i[:1]), IndexValue.build(i[1]))
        return where(is_rival & (gap > 0), gap * gap if is_squared else gap, 0)

    losses = mean(gaps.new(gaps.shape, term), 1)
    losses = losses if weight is None else losses * select_along(weight, 0, classes)
    return reduced(reshape(losses, target.shape), reduction)


@lowers("kl_div", **LOSS)
def kl_div(x: Value, target: Value, reduction: int = 1, log_target: bool = False) -> Value:
    return reduced(target.map(el.exp) * (target - x) if log_target else xlogy(target, target) - target * x, reduction)


@lowers("binary_cross_entropy", **LOSS)
def binary_cross_entropy(x: Value, target: Value, weight: Value | None = None, reduction: int = 1) -> Value:
    if target.dtype is not x.dtype:
        raise RuntimeError(f"Found dtype {target.dtype} but expected {x.dtype}")

    def loss(chance: Expr, label: Expr) -> Expr:
        chance = check_probability((chance >= 0) & (chance <= 1), chance)
        # PyTorch's limits: logarithms stop at -100, and the slope at 1e12.
        hit, miss = (with_gradient_of(maximum(log, -100), log) for log in (el.log(chance), el.log1p(-chance)))
        spread, fixed = chance * (1 - chance), detach(chance)
        steep = chance * detach((chance - label) * 1e12) - label * (el.log(fixed) - el.log1p(-fixed))
        value = (label - 1) * miss - label * hit
        return with_gradient_of(value, where(spread < 1e-12, steep, value))

    losses = elementwise(loss, x, target)
    return reduced(losses if weight is None else losses * weight, reduction)


@lowers("binary_cross_entropy_with_logits", **LOSS)
def binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None = None, pos_weight: Value | None = None, reduction: int = 1
) -> Value:
    positive = x.map(log_sigmoid)
    positive = positive if pos_weight is None else positive * ((pos_weight - 1) * target + 1)
    losses = elementwise(lambda logit, label, term: (1 - label) * logit - term, x, target, positive)
    return reduced(losses if weight is None else losses * weight, reduction)


def _class_dim(x: Value) -> int:
    return int(x.ndim > 1)


def _by_class(x: Value, weight: Value | None) -> Value:
    if weight is not None and weight.dtype is not x.dtype:
        raise RuntimeError(f"expected class weights of dtype {x.dtype}, but got {weight.dtype}")
    if weight is not None and not x.context.same_shape(weight.shape, [x.shape[_class_dim(x)]]):
        raise RuntimeError("weight tensor should be defined either for all classes or no classes")
    return x if weight is None else x * reshape(weight, [weight.numel] + [1] * (x.ndim - 2))


@lowers("nll_loss_nd nll_loss", **LOSS)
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
    counted, classes = _classes(x, target, ignore_index)
    weighted = _by_class(x, weight)
    scores = gather_unchecked(weighted, dim, classes)
    if context.holds(smoothing > 0):
        scores = scores * (1 - smoothing) + mean(weighted, dim) * smoothing
    losses = scores.new(scores.shape, lambda i: where(counted.at(i), -scores.at(i), 0))
    if reduction != 1:
        return reduced(losses, reduction)
    return sum_over(losses) / total_weight(x, target, weight, ignore_index)


def _classes(x: Value, target: Value, ignore_index: int) -> tuple[Value, Value]:
    """Which targets count, and a class for each that is safe to read at."""
    labels = convert(target, INT64)
    classes = checked(labels.map(lambda label: select(eq(label, ignore_index), 0, label)), x.shape[_class_dim(x)])
    return labels.map(lambda label: ne(label, ignore_index), BOOL), classes


def total_weight(x: Value, target: Value, weight: Value | None, ignore_index: int) -> Value:
    counted, classes = _classes(x, target, ignore_index)
    shares = counted.map(lambda counts: cast(counts, x.dtype.compute), x.dtype)
    return sum_over(shares if weight is None else shares * select_along(weight, 0, classes))


@lowers("cross_entropy_loss", **LOSS)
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
    return reduced(sum_over(_by_class(scores * target, weight), dim) * -1, reduction)
