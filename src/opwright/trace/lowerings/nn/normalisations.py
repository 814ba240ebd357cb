"""The normalising layers."""

from collections.abc import Sequence
from typing import Any

import torch

from opwright.ir.dtypes import FLOAT64
from opwright.ir.index import ZERO, IndexLike
from opwright.ir.primitives import sqrt, where
from opwright.ir.reductions import SUM
from opwright.trace.lowerings.elementwise.bounds import clamp
from opwright.trace.lowerings.elementwise.casts import contiguous, labelled, widened
from opwright.trace.lowerings.reductions.aggregates import count_of, mean, reduce, require_float, vector_norm
from opwright.trace.lowerings.shapes.views import broadcast_tensors, reshape, unflatten
from opwright.trace.table import WithStatistics, lowers
from opwright.trace.value import Dims, Number, Value, elementwise, listed, normalise_dim, replaced, scalar, to_torch


def inverse_root(square: Value, eps: Number) -> Value:
    return (square + eps).map(lambda a: 1 / sqrt(a))


def standardised(x: Value, dims: Dims, eps: Number) -> tuple[Value, Value, Value]:
    """The result, the mean and the variance."""
    require_float("a normalisation", x, NotImplementedError)
    centre = mean(x, dims, True)
    centred = x - centre
    variance = mean(centred * centred, dims, True)
    return centred * inverse_root(variance, eps), centre, variance


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if any(given and given.dtype not in (x.dtype, x.dtype.compute) for given in (weight, bias)):
        raise RuntimeError(f"expected a weight and a bias of the input's dtype, {x.dtype}")
    result = x if weight is None else x * weight
    return labelled(result if bias is None else result + bias, x.dtype)


def per_channel(x: Value, parameter: Value | None) -> Value | None:
    if parameter is not None and not x.context.same_shape(parameter.shape, x.shape[1:2]):
        raise RuntimeError(f"expected one value for each of {x.context.hint(x.shape[1])} channels")
    return parameter and reshape(parameter, [x.shape[1]] + [1] * (x.ndim - 2))


def trailing_dims(x: Value, normalized_shape: Any, *parameters: Value | None) -> list[int]:
    context, shape = x.context, listed([normalized_shape])
    for own in [x.shape[-len(shape) :], *(parameter.shape for parameter in parameters if parameter)]:
        if not shape or not context.same_shape(own, shape):
            raise RuntimeError(f"Given normalized_shape={context.hints(shape)}, got a shape of {context.hints(own)}")
    return list(range(-len(shape), 0))


@lowers("layer_norm")
def layer_norm(
    x: Value,
    normalized_shape: Sequence[IndexLike],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: Number = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    normalised = standardised(x, trailing_dims(x, normalized_shape, weight, bias), eps)[0]
    return contiguous(affine(normalised, weight, bias))


@lowers("rms_norm")
def rms_norm(
    x: Value, normalized_shape: Sequence[IndexLike], weight: Value | None = None, eps: Number | None = None
) -> Value:
    require_float("rms_norm", x, NotImplementedError)
    eps = torch.finfo(to_torch(x.dtype.compute)).eps if eps is None else eps
    scaled = x * inverse_root(mean(x * x, trailing_dims(x, normalized_shape, weight), True), eps)
    return scaled if weight is None else labelled(scaled * weight, x.dtype)


@lowers("group_norm")
def group_norm(
    x: Value,
    num_groups: IndexLike,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: Number = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    groups = unflatten(x, 1, [num_groups, -1])
    normalised = reshape(standardised(groups, list(range(2, groups.ndim)), eps)[0], x.shape)
    return affine(normalised, per_channel(x, weight), per_channel(x, bias))


def blended(running: Value, batch: Value, momentum: Number) -> Value:
    """A running statistic after one more batch."""
    rate = scalar(momentum, batch.dtype)
    return labelled(widened(running) * (1 - rate) + reshape(widened(batch), running.shape) * rate, running.dtype)


def _channel_norm(across_batch: bool) -> Any:
    def lowering(
        x: Value,
        weight: Value | None,
        bias: Value | None,
        running_mean: Value | None,
        running_var: Value | None,
        training: bool,
        momentum: Number,
        eps: Number,
        cudnn_enabled: bool = True,
    ) -> WithStatistics:
        if x.ndim < 2:
            raise IndexError(f"expected a batch and channels, but got a tensor of {x.ndim} dimensions")
        centre, variance = per_channel(x, running_mean), per_channel(x, running_var)
        updates = []
        if training:
            dims = [0] * across_batch + list(range(2, x.ndim))
            normalised, centre, variance = standardised(x, dims, eps)
            count = scalar(count_of(x, dims), x.dtype)
            for running, batch in ((running_mean, centre), (running_var, variance * (count / (count - 1)))):
                if running is not None and x.numel is not ZERO:
                    batch = batch if across_batch else mean(batch, 0, True)
                    updates.append((running, blended(running, batch, momentum)))
        elif centre is not None and variance is not None:
            normalised = labelled((x - centre) * inverse_root(variance, eps), x.dtype)
        else:
            raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
        return WithStatistics(affine(normalised, per_channel(x, weight), per_channel(x, bias)), updates)

    return lowering


lowers("batch_norm", kinds="f")(_channel_norm(across_batch=True))
lowers("instance_norm", kinds="f")(_channel_norm(across_batch=False))


@lowers("cosine_similarity")
def cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: Number = 1e-8) -> Value:
    a, b = (x / clamp(vector_norm(x, 2, dim, True), eps) for x in broadcast_tensors(x1, x2))
    return reduce(SUM, a * b, dim, False)


@lowers("pairwise_distance", kinds="iuf")
def pairwise_distance(x1: Value, x2: Value, p: Any = 2.0, eps: Number = 1e-6, keepdim: bool = False) -> Value:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@lowers("renorm", kinds="f")
def renorm(x: Value, p: Any, dim: int, maxnorm: Number) -> Value:
    if x.ndim < 2 or x.context.holds(scalar(p, FLOAT64) <= 0) or x.context.holds(scalar(maxnorm, FLOAT64) < 0):
        raise RuntimeError("renorm needs at least 2 dimensions, a positive p and a maxnorm that is not negative")
    norms = vector_norm(x, p, replaced(range(x.ndim), normalise_dim(dim, x.ndim)), True)
    return x * elementwise(lambda norm, most: where(norm > most, most / (norm + 1e-7), 1), norms, maxnorm)
