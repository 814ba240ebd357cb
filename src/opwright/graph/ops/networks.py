"""Products, norms and softmax. Settings that only tune an IPU are accepted, and change nothing."""

from typing import Any

import torch
import torch.nn.functional as F

from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.ops.pointwise import operands


def matmul(lhs: Any, rhs: Any, available_memory_proportion: Any = None, *, partials_type: Any = None) -> Tensor:
    return compute("matmul", torch.matmul, *operands(lhs, rhs))


def softmax(t: Tensor, axis: int = -1) -> Tensor:
    return compute("softmax", torch.softmax, value_of(t), axis)


def log_softmax(t: Tensor, axis: int = -1) -> Tensor:
    return compute("log_softmax", torch.log_softmax, value_of(t), axis)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalises the last axes, which have the shape of `weight`."""
    return compute("layer_norm", F.layer_norm, value_of(t), value_of(weight).shape, weight, bias, eps)


def group_norm(t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5) -> Tensor:
    """Normalises each group of channels of (N, C, ...)."""
    return compute("group_norm", F.group_norm, value_of(t), num_groups, weight, bias, eps)


def batch_norm_inference(
    t: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float = 1e-5, momentum: float = 0.9
) -> Tensor:
    return compute("batch_norm", F.batch_norm, value_of(t), mean, var, scale, bias, False, 0.0, epsilon)
