"""Ready layers. Weights are drawn by NumPy's global generator from a normal distribution, cut at two deviations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from opwright.graph import dtypes, ops
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.weights import WeightsDict
from opwright.graph.errors import mistake
from opwright.graph.modules.module import Module
from opwright.graph.ops.quantisation import group_quantize_compress_numpy, packed_shape

__all__ = ["Conv2D", "Conv2d", "Embedding", "GroupNorm", "LayerNorm", "LayerNormDistributed", "Linear", "LinearGQ"]

_DEVIATION = 0.02
_VOCABULARY_MULTIPLE = 16  # what popxl_addons pads a shard to, and so what its programs and checkpoints expect

Grouping = ReplicaGrouping | None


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


class _Layer(Module):
    """Each group of `replica_grouping` has weights of its own."""

    replica_grouping: Grouping = None

    def _variable(self, name: str, initialiser: Callable[[], np.ndarray], dtype: Any) -> Tensor:
        return self.add_variable_input(name, initialiser, dtype, replica_grouping=self.replica_grouping)

    @staticmethod
    def torch_mapping(variables: NamedTensors, nn_layer: Any, dtype: Any = dtypes.float32) -> WeightsDict:
        """The values for this layer's variables, from the same layer of `torch.nn`."""
        weights = WeightsDict()
        for name in ("weight", "bias"):
            if name in variables:
                array = dtypes.to_numpy(getattr(nn_layer, name), dtype)
                array = array.T if isinstance(nn_layer, torch.nn.Linear) else array
                is_flat = name == "bias" or variables[name].rank == 1
                weights[variables[name]] = array.reshape(variables[name].shape) if is_flat else array
        return weights


class Linear(_Layer):
    """`x @ weight + bias`, where `weight` is (in_features, out_features)."""

    def __init__(self, out_features: int, bias: bool = True, replica_grouping: Grouping = None) -> None:
        super().__init__()
        self.out_features = out_features
        self.bias = bias
        self.replica_grouping = replica_grouping

    def build(self, x: Tensor) -> Tensor:
        y = x @ self._variable("weight", partial(_weights, x.shape[-1], self.out_features), _float(x.dtype))
        return y + self._variable("bias", partial(np.zeros, self.out_features), x.dtype) if self.bias else y


class LinearGQ(_Layer):
    """`Linear` for inference, with a weight of 4 bits whose axis `dim` is quantised in groups. It starts as zero."""

    _PARTS = "weight_compressed", "weight_decompression_scale", "weight_decompression_bias"

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        replica_grouping: Grouping = None,
        group_size: int = 0,
        dim: int = -1,
    ) -> None:
        super().__init__()
        self.out_features = out_features
        self.bias = bias
        self.replica_grouping = replica_grouping
        self.group_size = group_size
        self.dim = dim

    def build(self, x: Tensor) -> Tensor:
        shape = packed_shape((x.shape[-1], self.out_features), self.group_size, self.dim)
        levels = self._variable(self._PARTS[0], partial(np.zeros, shape), dtypes.uint16)
        zeros = partial(np.zeros, (*shape[:-1], 1))
        scale, offset = (self._variable(name, zeros, _float(x.dtype)) for name in self._PARTS[1:])
        y = x @ ops.group_quantize_decompress(levels, scale, offset, self.dim)
        return y + self._variable("bias", partial(np.zeros, self.out_features), x.dtype) if self.bias else y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: Any = dtypes.float32, group_size: int = 64, dim: int = -1
    ) -> WeightsDict:
        """Quantises a `torch.nn.Linear`. `group_size` and `dim` are the layer's."""
        weights = _Layer.torch_mapping(variables, nn_layer, dtype)
        parts = group_quantize_compress_numpy(dtypes.to_numpy(nn_layer.weight).T, group_size, dim)
        for name, part in zip(LinearGQ._PARTS, parts, strict=True):
            weights[variables[name]] = dtypes.to_numpy(part, variables[name].dtype)
        return weights


class Conv2d(_Layer):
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
        available_memory_proportions: Any = None,
        partials_types: Any = None,
        enable_conv_dithering: Any = None,
        replica_grouping: Grouping = None,
    ) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.kernel_size = (kernel_size,) * 2 if isinstance(kernel_size, int) else tuple(kernel_size)
        self.strides, self.paddings, self.dilations = strides, paddings, dilations
        self.groups = groups
        self.replica_grouping = replica_grouping
        self.bias = bias

    def build(self, x: Tensor) -> Tensor:
        if x.rank != 4 or x.shape[1] % self.groups:
            raise mistake(f"Conv2d takes (N, C, H, W) with C a multiple of {self.groups}, but got {x.shape}.")
        shape = self.out_channels, x.shape[1] // self.groups, *self.kernel_size
        weight = self._variable("weight", partial(_weights, *shape), _float(x.dtype))
        padding, pad_type = (0, self.paddings) if isinstance(self.paddings, str) else (self.paddings, "not_set")
        y = ops.conv(x, weight, self.strides, padding, self.dilations, self.groups, pad_type)
        if not self.bias:
            return y
        return y + self._variable("bias", partial(np.zeros, (1, self.out_channels, 1, 1)), x.dtype)


Conv2D = Conv2d


class LayerNorm(_Layer):
    """Normalises the last axis."""

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        weight = self._variable("weight", partial(np.ones, x.shape[-1]), x.dtype)
        bias = self._variable("bias", partial(np.zeros, x.shape[-1]), x.dtype)
        return ops.layer_norm(x, weight, bias, eps)


class LayerNormDistributed(_Layer):
    """Normalises a last axis that is split among the replicas of each group."""

    def __init__(self, replica_grouping: Grouping = None) -> None:
        super().__init__()
        self.replica_grouping = replica_grouping

    def build(self, x: Tensor, eps: float = 1e-5) -> Tensor:
        owners = x.graph.ir.checked_grouping(self.replica_grouping).transpose()
        weight = self.add_variable_input("weight", partial(np.ones, x.shape[-1]), x.dtype, replica_grouping=owners)
        bias = self.add_variable_input("bias", partial(np.zeros, x.shape[-1]), x.dtype, replica_grouping=owners)
        return ops.layer_norm_distributed(x, weight, bias, eps, self.replica_grouping)


class GroupNorm(_Layer):
    """Normalises each of `num_groups` groups of the channels of (N, C, ...)."""

    def __init__(
        self, num_groups: int, replica_grouping: Grouping = None, eps: float = 1e-5, cache: bool = False
    ) -> None:
        super().__init__(cache)
        self.num_groups = num_groups
        self.replica_grouping = replica_grouping
        self.eps = eps

    def build(self, x: Tensor) -> Tensor:
        if x.rank < 2:
            raise mistake(f"GroupNorm takes (N, C, ...), but got {x.shape}.")
        weight = self._variable("weight", partial(np.ones, x.shape[1]), _float(x.dtype))
        bias = self._variable("bias", partial(np.zeros, x.shape[1]), x.dtype)
        return ops.group_norm(x, weight, bias, self.num_groups, self.eps)


class Embedding(_Layer):
    """The rows of a (vocab_size, hidden_size) `weight` at some indices.

    With a `replica_grouping`, each group has `get_vocab_shard_size` rows of the padded vocabulary. It takes indices
    less its entry in `offsets`, and gives zeros for those of other groups, so the groups' results add up. Without
    one it is not padded, and padded arrays that are written to it lose their padding.
    """

    axis = 0  # for those that were pickled without one

    def __init__(
        self, dtype: Any, vocab_size: int, hidden_size: int, axis: int = 0, replica_grouping: Grouping = None
    ) -> None:
        super().__init__()
        if not isinstance(replica_grouping, ReplicaGrouping | None):
            raise mistake(f"expected a grouping from ir.replica_grouping, but got {replica_grouping!r}.")
        self.dtype = _float(dtype)
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.axis = axis
        self.replica_grouping = replica_grouping
        self.n_shards = replica_grouping.num_groups if replica_grouping else 1
        self.vocab_shard_size = self.get_vocab_shard_size(vocab_size, self.n_shards) if replica_grouping else vocab_size
        self.offsets = self.get_offsets(vocab_size, self.n_shards)

    @staticmethod
    def get_vocab_shard_size(vocab_size: int, n_shards: int) -> int:
        """An even share of the vocabulary, rounded up to a multiple of 16."""
        return -(-vocab_size // (n_shards * _VOCABULARY_MULTIPLE)) * _VOCABULARY_MULTIPLE

    @staticmethod
    def get_offsets(vocab_size: int, n_shards: int) -> np.ndarray:
        """The first index of each shard."""
        return np.arange(n_shards) * Embedding.get_vocab_shard_size(vocab_size, n_shards)

    def build(self, indices: Tensor) -> Tensor:
        if self.replica_grouping is None:
            rows, is_split = self.vocab_size, False
            get_current_graph().ir.vocabularies[rows] = self.get_vocab_shard_size(rows, 1)
        else:
            rows, is_split = self.vocab_shard_size, self.n_shards > 1
        self.weight = self._variable("weight", partial(_weights, rows, self.hidden_size), self.dtype)
        return ops.gather(self.weight, indices, self.axis, zero_OOR=is_split)

    def __getstate__(self) -> dict[str, Any]:
        """Without `weight`, which is there to be tied, and belongs to the last graph that was built."""
        return {name: value for name, value in vars(self).items() if name != "weight" or not isinstance(value, Tensor)}
