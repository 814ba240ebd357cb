"""Reductions along one axis, several, or by default all."""

from collections.abc import Callable, Iterable

import torch

from opwright.graph.building.recording import compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.ops.unsigned import widened


def _reduction(name: str, function: Callable[..., torch.Tensor]) -> Callable[..., Tensor]:
    """`function` takes the axes and `keepdim`. As in PopXL, integers keep their dtype."""

    def op(t: Tensor, axis: int | Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
        axes = range(value_of(t).rank) if axis is None else axis if isinstance(axis, Iterable) else [axis]
        listed = list(map(int, axes))

        def traced(x: torch.Tensor) -> torch.Tensor:
            result = function(x, listed, keepdims) if listed else function(x[None], [0], False)
            return result.to(x.dtype) if t.dtype.is_int and not result.is_floating_point() else result

        return compute(name, traced, value_of(t))

    return op


def _product(x: torch.Tensor, axes: list[int], keepdim: bool) -> torch.Tensor:
    for axis in axes:
        x = x.prod(axis, True)
    return x if keepdim else x.squeeze(axes)


sum, mean, prod = _reduction("sum", torch.sum), _reduction("mean", torch.mean), _reduction("prod", _product)
max, min = _reduction("max", torch.amax), _reduction("min", torch.amin)
logsumexp = _reduction("logsumexp", torch.logsumexp)
logsum = _reduction("logsum", lambda x, *how: (x if x.is_floating_point() else x.float()).sum(*how).log())
sumsquare = _reduction("sumsquare", lambda x, *how: widened(torch.square)(x).sum(*how))
l1 = _reduction("l1", lambda x, *how: widened(torch.abs, torch.clone)(x).sum(*how))
l2 = _reduction("l2", lambda x, *how: torch.linalg.vector_norm(x, 2, *how))


def lamb_square(t: Tensor) -> Tensor:
    """The sum of squares, in float32."""
    return compute("lamb_square", lambda x: x.float().square().sum(), value_of(t))


def grad_reduce_square_add(t: Tensor, loss_scaling: float | Tensor) -> Tensor:
    """The sum of the squares of `t / loss_scaling`, in float32."""
    return compute("square_add", lambda x, scale: (x.float() / scale).square().sum().float(), value_of(t), loss_scaling)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return compute("argmax", lambda x: x.argmax(dim, keepdim).int(), value_of(t))


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return compute("argmin", lambda x: x.argmin(dim, keepdim).int(), value_of(t))


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    return compute("cumsum", lambda x: x.cumsum(dim).to(x.dtype), value_of(t))
