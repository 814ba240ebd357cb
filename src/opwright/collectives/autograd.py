"""The collectives as linear maps: each one's backward is another, so all are differentiable to any order.

The maps differ in how they count a value that every rank holds. `gather` treats its R copies as R values, each with a
gradient of its own. `gather_replicated` and `sum` treat them as one value, whose gradient every rank already has.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwright.collectives import algorithms
from opwright.collectives.operators import define_operator
from opwright.collectives.replicas import Replicas, replicas_named

Shape = tuple[int, ...]


@dataclass(frozen=True)
class LinearMap:
    run: Callable[[Tensor, Replicas], Tensor]
    shape: Callable[[Shape, int], Shape]  # The result's, from the input's and the number of ranks.
    adjoint: str


MAPS = {
    "gather": LinearMap(algorithms.all_gather, lambda shape, size: (size, *shape), adjoint="scatter_sum"),
    "scatter_sum": LinearMap(algorithms.reduce_scatter, lambda shape, size: shape[1:], adjoint="gather"),
    "gather_replicated": LinearMap(algorithms.all_gather, lambda shape, size: (size, *shape), adjoint="own_slice"),
    "own_slice": LinearMap(algorithms.own_slice, lambda shape, size: shape[1:], adjoint="gather_replicated"),
    "sum": LinearMap(algorithms.all_reduce, lambda shape, size: shape, adjoint="copy"),
    "copy": LinearMap(algorithms.copy, lambda shape, size: shape, adjoint="sum"),
    "all_to_all": LinearMap(algorithms.all_to_all, lambda shape, size: shape, adjoint="all_to_all"),
}


def apply_map(x: Tensor, name: str, replicas: Replicas) -> Tensor:
    """Applies `MAPS[name]` to `x`, differentiably."""
    if torch.compiler.is_compiling():
        return torch.ops.opwright_distributed.collective(x, name, replicas.size, replicas.name)
    return _Eager.apply(x, name, replicas)


class _Eager(torch.autograd.Function):
    """Serves autograd and torch.func, which a library operator cannot. Dynamo, in turn, refuses a custom `jvp`."""

    @staticmethod
    def forward(x: Tensor, name: str, replicas: Replicas) -> Tensor:
        return MAPS[name].run(x, replicas)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.map_name, ctx.replicas = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return apply_map(grad, MAPS[ctx.map_name].adjoint, ctx.replicas), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return apply_map(tangent, ctx.map_name, ctx.replicas)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], x: Tensor, name: str, replicas: Replicas) -> tuple[Tensor, int]:
        # Every map acts on the first axis or on none, so the batch can ride along as the last.
        result = apply_map(x.movedim(in_dims[0], -1), name, replicas)
        return result, result.ndim - 1


def _run(x: Tensor, name: str, size: int, group: str) -> Tensor:
    return MAPS[name].run(x, replicas_named(group))


def _fake(x: Tensor, name: str, size: int, group: str) -> Tensor:
    return x.new_empty(MAPS[name].shape(x.shape, size))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.map_name, ctx.size, ctx.group = inputs


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    adjoint = MAPS[ctx.map_name].adjoint
    return torch.ops.opwright_distributed.collective(grad, adjoint, ctx.size, ctx.group), None, None, None


_SCHEMA = "(Tensor x, str name, int size, str group) -> Tensor"
define_operator("collective", _SCHEMA, _run, _fake, _setup_context, _backward)
