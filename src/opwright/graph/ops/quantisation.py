"""Weights of 4 bits, in groups that each have a scale and a bias:

    weight = level * scale + bias

The quantised axis is moved last and cut into groups. A uint16 holds four levels, the first in its highest bits.
"""

import numpy as np
import torch

from opwright.graph import dtypes
from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.errors import mistake

_SHIFTS = np.array([12, 8, 4, 0], np.uint16)
_TOP_LEVEL = 15


def packed_shape(shape: tuple[int, ...], group_size: int, dim: int) -> tuple[int, ...]:
    """(..., groups, group_size / 4), for weights of this shape."""
    if not -len(shape) <= dim < len(shape) or group_size < 1 or group_size % 4 or shape[dim] % group_size:
        raise mistake(f"group_size must be a multiple of 4 that divides the axis {dim} of {shape}. Got {group_size}.")
    others = [size for axis, size in enumerate(shape) if axis != dim % len(shape)]
    return (*others, shape[dim] // group_size, group_size // 4)


def group_quantize_compress_numpy(
    t: np.ndarray, group_size: int, dim: int = -1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The packed levels, and each group's scale and bias, which are float16 and have a last axis of 1."""
    shape = packed_shape(t.shape, group_size, dim)
    if not (np.abs(t) <= np.finfo(np.float16).max).all():
        raise mistake("only finite values that float16 can hold are quantised. Clip the others.")
    groups = np.moveaxis(t, dim, -1).reshape(*shape[:-1], group_size).astype(np.float32)
    bias = groups.min(-1, keepdims=True).astype(np.float16)
    scale = (np.maximum(groups.max(-1, keepdims=True) - bias, 0) / _TOP_LEVEL).astype(np.float16)
    levels = np.rint((groups - bias) / np.where(scale == 0, 1, scale)).clip(0, _TOP_LEVEL).astype(np.uint16)
    return (levels.reshape(*shape, 4) << _SHIFTS).sum(-1, np.uint16), scale, bias


def group_quantize_decompress_numpy(
    t: np.ndarray, group_scale: np.ndarray, group_bias: np.ndarray, dim: int = -1
) -> np.ndarray:
    levels = ((t[..., None] >> _SHIFTS) & _TOP_LEVEL).reshape(*t.shape[:-1], -1).astype(np.float32)
    weights = (levels * group_scale + group_bias).astype(group_scale.dtype)
    return np.moveaxis(weights.reshape(*t.shape[:-2], -1), -1, dim)


def group_quantize_decompress(t: Tensor, group_scale: Tensor, group_bias: Tensor, dim: int = -1) -> Tensor:
    """The weights, in the dtype of the scales, from what `group_quantize_compress_numpy` gave."""
    groups = value_of(t).shape[:-1]
    fits = all(value_of(x).shape in (groups, (*groups, 1)) for x in (group_scale, group_bias))
    if t.dtype != dtypes.uint16 or t.rank < 2 or not fits:
        raise mistake(
            "expected uint16 of (..., groups, group_size / 4), and a scale and a bias for each group, "
            f"but got {t.spec}, {group_scale.spec} and {group_bias.spec}."
        )

    def unpack(packed: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor, shifts: torch.Tensor) -> torch.Tensor:
        levels = ((packed.int()[..., None] >> shifts) & _TOP_LEVEL).flatten(-2).float()
        weights = levels * scale.reshape(*groups, 1) + bias.reshape(*groups, 1)
        return weights.to(scale.dtype).flatten(-2).movedim(-1, dim)

    return compute("group_quantize_decompress", unpack, t, group_scale, group_bias, _SHIFTS.astype(np.int32))
