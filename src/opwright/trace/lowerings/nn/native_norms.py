"""The normalising layers as ATen splits them: a forward that returns its statistics, and a backward that uses them."""

from collections.abc import Sequence
from typing import Any

import torch

from opwright.ir.dtypes import UINT8
from opwright.ir.index import IndexLike
from opwright.ir.primitives import sqrt
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.casts import contiguous, labelled, widened
from opwright.trace.lowerings.nn.normalisations import (
    affine,
    blended,
    inverse_root,
    per_channel,
    standardised,
    trailing_dims,
)
from opwright.trace.lowerings.pullbacks import only, pull_back, zeros
from opwright.trace.lowerings.reductions.aggregates import count_of, mean, sum_over
from opwright.trace.lowerings.shapes.views import reshape, unflatten
from opwright.trace.table import WithStatistics, lowers
from opwright.trace.value import Number, Value, normalise_dim, replaced, scalar, to_torch

Optional = Value | None
Results = tuple[Optional, ...]
Mask = Sequence[bool]


def _saved(statistic: Value, x: Value, *parameters: Optional) -> Value:
    """Only the CPU keeps the statistics of a 16-bit layer in 16 bits."""
    is_narrow = x.context.device_type == "cpu" and all(p is None or p.dtype is x.dtype for p in parameters)
    return contiguous(labelled(statistic, x.dtype if is_narrow else x.dtype.compute))


def _summed_like(terms: Value, dims: Sequence[int], like: Value) -> Value:
    return labelled(sum_over(terms, dims) if dims else terms, like.dtype)


@lowers("native_layer_norm", kinds="f")
def layer_norm(x: Value, shape: Sequence[IndexLike], weight: Optional, bias: Optional, eps: Number) -> Results:
    normalised, centre, variance = standardised(x, trailing_dims(x, shape, weight, bias), eps)
    statistics = (_saved(value, x, weight, bias) for value in (centre, inverse_root(variance, eps)))
    return contiguous(affine(normalised, weight, bias)), *statistics


@lowers("native_layer_norm_backward", kinds="f")
def layer_norm_backward(
    grad: Value, x: Value, shape: Any, centre: Value, scale: Value, weight: Optional, bias: Optional, mask: Mask
) -> Results:
    dims = trailing_dims(x, shape, weight, bias)
    rows = list(range(x.ndim - len(dims)))
    centre, scale = (reshape(value, [*x.shape[: len(rows)], *[1] * len(dims)]) for value in (centre, scale))
    normalised, pulled = (widened(x) - centre) * scale, widened(grad) if weight is None else widened(grad) * weight
    moved = (pulled - mean(pulled, dims, True) - normalised * mean(pulled * normalised, dims, True)) * scale
    return only(
        mask,
        contiguous(labelled(moved, x.dtype)),
        weight and _summed_like(normalised * grad, rows, weight),
        bias and _summed_like(grad, rows, bias),
    )


@lowers("_fused_rms_norm.default", kinds="f")
def rms_norm(x: Value, shape: Sequence[IndexLike], weight: Optional, eps: Number | None) -> Results:
    eps = torch.finfo(to_torch(x.dtype.compute)).eps if eps is None else eps
    scale = inverse_root(mean(widened(x) * x, trailing_dims(x, shape, weight), True), eps)
    return contiguous(labelled(x * scale if weight is None else x * scale * weight, x.dtype)), scale


@lowers("_fused_rms_norm_backward", kinds="f")
def rms_norm_backward(grad: Value, x: Value, shape: Any, scale: Value, weight: Optional, mask: Mask) -> Results:
    dims = trailing_dims(x, shape, weight)
    normalised, pulled = x * scale, widened(grad) if weight is None else widened(grad) * weight
    moved = (pulled - normalised * mean(pulled * normalised, dims, True)) * scale
    rows = list(range(x.ndim - len(dims)))
    return only(mask, contiguous(labelled(moved, x.dtype)), weight and _summed_like(normalised * grad, rows, weight))


@lowers("native_group_norm", kinds="f")
def group_norm(
    x: Value, weight: Optional, bias: Optional, batch: Any, channels: Any, area: Any, groups: IndexLike, eps: Number
) -> Results:
    grouped = unflatten(x, 1, [groups, -1])
    normalised, centre, variance = standardised(grouped, list(range(2, grouped.ndim)), eps)
    parameters = (p and unflatten(p, 0, [groups, -1]) for p in (per_channel(x, weight), per_channel(x, bias)))
    statistics = (_saved(reshape(v, grouped.shape[:2]), x, weight, bias) for v in (centre, inverse_root(variance, eps)))
    return reshape(affine(normalised, *parameters), x.shape), *statistics


@lowers("native_group_norm_backward", kinds="f")
def group_norm_backward(
    grad: Value, x: Value, centre: Value, scale: Value, weight: Optional, *sizes_and_mask: Any
) -> Results:
    *_, groups, mask = sizes_and_mask
    x.context.same_shape(grad.shape, x.shape)
    grouped, grad = unflatten(widened(x), 1, [groups, -1]), unflatten(widened(grad), 1, [groups, -1])
    places, ones = list(range(3, grouped.ndim)), [1] * (x.ndim - 2)
    centre, scale = (reshape(value, [*grouped.shape[:2], 1, *ones]) for value in (centre, scale))
    gain = filled(x.context, (), 1, grad.dtype) if weight is None else reshape(weight, [*grouped.shape[1:3], *ones])
    normalised, count = (grouped - centre) * scale, count_of(grouped, [2, *places])
    plain, aligned = (sum_over(terms, places, True) if places else terms for terms in (grad, grad * normalised))
    drift, stretch = (sum_over(sums * gain, 2, True) / count for sums in (plain, aligned))
    moved = reshape((grad * gain - drift - normalised * stretch) * scale, x.shape)
    totals = (reshape(_summed_like(sums, [0], weight or x), x.shape[1:2]) for sums in (aligned, plain))
    return only(mask, labelled(moved, x.dtype), *totals)


def _other_dims(x: Value) -> list[int]:
    if x.ndim < 2:
        raise IndexError(f"expected a batch and channels, but got a tensor of {x.ndim} dimensions")
    return [0, *range(2, x.ndim)]


@lowers("_native_batch_norm_legit_functional", kinds="f")
def batch_norm(
    x: Value,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: Number,
    eps: Number,
) -> Results:
    """The result, the batch's mean and inverse deviation, and the new running statistics."""
    dims, channels = _other_dims(x), x.shape[1:2]
    centre, variance = per_channel(x, running_mean), per_channel(x, running_var)
    if training:
        _, centre, variance = standardised(widened(x), dims, eps)
        count = scalar(count_of(x, dims), x.dtype)
        running_mean = running_mean and blended(running_mean, centre, momentum)
        running_var = running_var and blended(running_var, variance * (count / (count - 1)), momentum)
    if centre is None or variance is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    scale = inverse_root(widened(variance), eps)
    result = affine(labelled((widened(x) - centre) * scale, x.dtype), per_channel(x, weight), per_channel(x, bias))
    statistics = [reshape(value, channels) if training else zeros(x, [0]) for value in (centre, scale)]
    return result, *(_saved(v, x, weight, bias, running_mean) for v in statistics), running_mean, running_var


@lowers("native_batch_norm", kinds="f")
def batch_norm_in_place(x: Value, weight: Optional, bias: Optional, *rest: Any) -> WithStatistics:
    results, training = batch_norm(x, weight, bias, *rest), rest[2]
    pairs = zip(rest[:2], results[3:], strict=True)
    return WithStatistics(results[:3], [(old, new) for old, new in pairs if training and old and new])


@lowers("_native_batch_norm_legit.no_stats", kinds="f")
def batch_norm_without_statistics(x: Value, weight: Optional, bias: Optional, *settings: Any) -> Results:
    return batch_norm(x, weight, bias, None, None, *settings)[:3]


@lowers("_native_batch_norm_legit_no_training", kinds="f")
def batch_norm_in_evaluation(x: Value, weight: Any, bias: Any, centre: Any, variance: Any, *rest: Any) -> Results:
    return batch_norm(x, weight, bias, centre, variance, False, *rest)[:3]


@lowers("_batch_norm_no_update", kinds="f")
def batch_norm_no_update(x: Value, *rest: Any) -> Results:
    return *batch_norm_in_evaluation(x, *rest), filled(x.context, [0], 0, UINT8)


@lowers("_batch_norm_with_update_functional", kinds="f")
def batch_norm_with_update(x: Value, weight: Any, bias: Any, centre: Any, variance: Any, *rest: Any) -> Results:
    results = batch_norm(x, weight, bias, centre, variance, True, *rest)
    return *results[:3], filled(x.context, [0], 0, UINT8), *results[3:]


@lowers("native_batch_norm_backward batch_norm_backward", kinds="f")
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Optional,
    running_mean: Any,
    running_var: Any,
    batch_mean: Any,
    batch_scale: Any,
    training: bool,
    eps: Number,
    mask: Mask,
    reserve: Optional = None,
) -> Results:
    dims, grad = _other_dims(x), widened(grad)
    statistics = (batch_mean, batch_scale) if training else (running_mean, inverse_root(widened(running_var), eps))
    centre, scale = (reshape(widened(value), [x.shape[1]] + [1] * (x.ndim - 2)) for value in statistics)
    centred, count = widened(x) - centre, count_of(x, dims)
    plain, aligned = sum_over(grad, dims, True), sum_over(grad * centred, dims, True) * scale
    moved = grad - plain / count - centred * (aligned * scale / count) if training else grad
    gain = per_channel(x, weight)
    totals = (labelled(reshape(sums, x.shape[1:2]), (weight or running_mean or x).dtype) for sums in (aligned, plain))
    return only(mask, labelled(moved * (scale if gain is None else scale * gain), x.dtype), *totals)


@lowers("_weight_norm_interface", kinds="f")
def weight_norm(v: Value, g: Value, dim: int = 0) -> tuple[Value, Value]:
    others = replaced(range(v.ndim), normalise_dim(dim, v.ndim))
    squares = widened(v) * v
    norms = reshape((sum_over(squares, others, True) if others else squares).map(sqrt), g.shape)
    return labelled(v * (g / norms), v.dtype), norms


@lowers("_weight_norm_interface_backward", kinds="f")
def weight_norm_backward(grad: Value, v: Value, g: Value, norms: Value, dim: int) -> Results:
    return tuple(pull_back(lambda *given: weight_norm(*given)[0], grad, [v, g, dim], [0, 1]))
