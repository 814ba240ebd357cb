"""Joining many tensors. One kernel for all would be compiled for each count, and could pass the limit on arguments."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from opwright.ocl.arguments.placement import device_of
from opwright.ocl.compiled import CHANNELS_LAST, is_channels_last
from opwright.ocl.dispatch.operators import kernel_for
from opwright.ocl.dispatch.registry import implements

_MOST_IN_A_KERNEL = 4
_CAT, _STACK = kernel_for(torch.ops.aten.cat.default), kernel_for(torch.ops.aten.stack.default)


@implements("cat")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(tensors) <= _MOST_IN_A_KERNEL:
        return _CAT(tensors, dim)
    parts = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors[:1]  # PyTorch skips empty vectors
    if not all(part.ndim for part in parts):
        raise RuntimeError("a zero-dimensional tensor cannot be concatenated")
    dim = _normalised(dim, parts[0].ndim)
    if len({(part.ndim, part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) > 1:
        shapes = list(dict.fromkeys(tuple(part.shape) for part in parts))
        raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}, but they include {shapes}")
    lengths, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
    shape[dim] = sum(lengths)
    memory_format = CHANNELS_LAST[len(shape)] if all(map(is_channels_last, parts)) else torch.contiguous_format
    result = torch.empty(shape, dtype=_promoted(tensors), device=device_of(tensors), memory_format=memory_format)
    for place, part in zip(result.split_with_sizes(lengths, dim), parts, strict=True):
        place.copy_(part)
    return result


@implements("stack")
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(tensors) <= _MOST_IN_A_KERNEL:
        return _STACK(tensors, dim)
    if len(shapes := dict.fromkeys(tuple(tensor.shape) for tensor in tensors)) > 1:
        raise RuntimeError(f"stack expects each tensor to be equal size, but got {list(shapes)}")
    shape = list(tensors[0].shape)
    shape.insert(_normalised(dim, len(shape) + 1), len(tensors))
    result = torch.empty(shape, dtype=_promoted(tensors), device=device_of(tensors, tensors))
    for place, part in zip(result.unbind(dim), tensors, strict=True):
        place.copy_(part)
    return result


def _promoted(tensors: Sequence[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def _normalised(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})")
    return dim % ndim
