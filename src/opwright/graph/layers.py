"""Ready layers. Weights are drawn by NumPy's global generator from a normal distribution, cut at two deviations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opwright.graph import dtypes, ops
from opwright.graph.core.graphs import Tensor
from opwright.graph.errors import mistake
from opwright.graph.modules.module import Module

__all__ = ["Conv2D", "Conv2d", "Embedding", "LayerNorm", "Linear"]

_DEVIATION = 0.02


def _weights(*shape: int) -> np.ndarray:
    if min(shape) < 0:
        raise mistake(f"a layer's sizes cannot be negative, but its weight would be {shape}.")
    values = np.random.standard_normal(shape)
    while (outside := np.abs(values) > 2).any():
        values[outside] = np.random.standard_normal(outside.sum())
    return values * _DEVIATION


def _float(dtype: Any) -> Any:
    if not dtypes.dtype.as_dtype(dtype).is_floating_point:
        raise mistake(f"a layer's weights are floating-point, but these would be {dtype}. Use ops.cast on its input.")
    return dtype


class Linear(Module):
    """`x @ weight + bias`, where `weight` is (in_features, out_features)."""

    def __init__(self, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.out_features = out_features
        self.bias = bias

    def build(self, x: Tensor) -> Tensor:
        y = x @ self.add_variable_input("weight", partial(_weights, x.shape[-1], self.out_features), _float(x.dtype))
        return y + self.add_variable_input("bias", partial(np.zeros, self.out_features), x.dtype) if self.bias else y


class Conv2d(Module):
    """On (N, C, H, W). `paddings` is (top, left, bottom, right), a number, "same_upper", "same_lower" or "valid"."""

    def __init__(
        self,
        out_channels: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        paddings: int | Sequence[int] | str = 0,
        dilations: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.kernel_size = (kernel_size,) * 2 if isinstance(kernel_size, int) else tuple(kernel_size)
        self.strides, self.paddings, self.dilations = strides, paddings, dilations
        self.groups = groups
        self.bias = bias

    def build(self, x: Tensor) -> Tensor:
        if x.rank != 4 or x.shape[1] % self.groups:
            raise mistake(f"Conv2d takes (N, C, H, W) with C a multiple of {self.groups}, but got {x.shape}.")
        shape = self.out_channels, x.shape[1] // self.groups, *self.kernel_size
        weight = self.add_variable_input("weight", partial(_weights, *shape), _float(x.dtype))
        padding, pad_type = (0, self.paddings) if isinstance(self.paddings, str) else (self.paddings, "not_set")
        y = ops.conv(x, weight, self.strides, padding, self.dilations, self.groups, pad_type)
        if not self.bias:
            return y
        return y + self.add_variable_input("bias", partial(np.zeros, (1, self.out_channels, 1, 1)), x.dtype)


Conv2D = Conv2d


class LayerNorm(Module):
    """Normalises the last axis."""

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        weight = self.add_variable_input("weight", partial(np.ones, x.shape[-1]), x.dtype)
        bias = self.add_variable_input("bias", partial(np.zeros, x.shape[-1]), x.dtype)
        return ops.layer_norm(x, weight, bias, eps)


class Embedding(Module):
    """The rows of a (vocab_size, hidden_size) `weight` at some indices."""

    def __init__(self, dtype: Any, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.dtype = _float(dtype)
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size

    def build(self, indices: Tensor) -> Tensor:
        weight = self.add_variable_input("weight", partial(_weights, self.vocab_size, self.hidden_size), self.dtype)
        return ops.gather(weight, indices)
