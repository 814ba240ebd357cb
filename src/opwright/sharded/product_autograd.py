"""Derivatives of the sharded products, to any order.

A layout's three products are the partial derivatives of one form, <z, x y> over the unsharded matrices, which is linear
in each of x, y and z. So the gradient of any of them for one operand is the product that yields that operand, with the
incoming gradient in the place of the result.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.collectives.autograd import apply_map
from opwright.collectives.operators import define_operator
from opwright.collectives.replicas import Replicas, replicas_named
from opwright.sharded.local_products import local_products
from opwright.sharded.pipelined_products import x_from, y_from, z_from

Products = Mapping[str, Callable[[Tensor, Tensor], Tensor]]

_OPERANDS = {"x": "yz", "y": "xz", "z": "xy"}


def rowcolrow(x: Tensor, y: Tensor, replicas: Replicas, num_chunks: int) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.ops.opwright_distributed.rowcolrow(x, y, "z", num_chunks, replicas.size, replicas.name)
    return _EagerProduct.apply(x, y, "z", _pipelined_products(num_chunks, replicas))


def repcolcol(x: Tensor, y: Tensor, replicas: Replicas) -> Tensor:
    if torch.compiler.is_compiling():
        return apply_map(x, "copy", replicas) @ y
    return _EagerProduct.apply(x, y, "z", local_products("x", y, replicas))


def colrowrep(x: Tensor, y: Tensor, replicas: Replicas) -> Tensor:
    if torch.compiler.is_compiling():
        return apply_map(x @ y, "sum", replicas)
    return _EagerProduct.apply(x, y, "z", local_products("z", y, replicas))


def _pipelined_products(num_chunks: int, replicas: Replicas) -> Products:
    products = {"x": x_from, "y": y_from, "z": z_from}
    return {name: partial(product, num_chunks=num_chunks, replicas=replicas) for name, product in products.items()}


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.result, *ctx.options = inputs
    ctx.save_for_backward(a, b)


def _gradients(ctx: Any, grad: Tensor, compute: Callable[..., Tensor]) -> tuple[Tensor | None, ...]:
    operands = _OPERANDS[ctx.result]
    known = {name: x.conj() for name, x in zip(operands, ctx.saved_tensors, strict=True)} | {ctx.result: grad}
    gradients = [
        compute(*(known[other] for other in _OPERANDS[name]), name, *ctx.options) if needed else None
        for name, needed in zip(operands, ctx.needs_input_grad[:2], strict=True)
    ]
    return (*gradients, None, *(None for _ in ctx.options))


class _EagerProduct(torch.autograd.Function):
    """Computes `result`, one of "x", "y" and "z", from the other two in alphabetical order."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, result: str, products: Products) -> Tensor:
        return products[result](a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, grad, _EagerProduct.apply)

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, b_tangent: Tensor, *_: None) -> Tensor:
        a, b = ctx.saved_tensors
        options = ctx.result, *ctx.options
        return _EagerProduct.apply(a_tangent, b, *options) + _EagerProduct.apply(a, b_tangent, *options)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], a: Tensor, b: Tensor, *options: Any) -> tuple[Tensor, int]:
        def sample(index: int) -> list[Tensor]:
            return [x if dim is None else x.select(dim, index) for x, dim in zip((a, b), in_dims[:2], strict=True)]

        return torch.stack([_EagerProduct.apply(*sample(index), *options) for index in range(info.batch_size)]), 0


def _run(a: Tensor, b: Tensor, result: str, num_chunks: int, size: int, group: str) -> Tensor:
    return _pipelined_products(num_chunks, replicas_named(group))[result](a, b)


def _fake(a: Tensor, b: Tensor, result: str, num_chunks: int, size: int, group: str) -> Tensor:
    if result == "x":
        return a.new_empty(b.shape[0], a.shape[0])
    if result == "y":
        return a.new_empty(a.shape[1], b.shape[1] // size)
    return a.new_empty(a.shape[0], b.shape[1] * size)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, grad, torch.ops.opwright_distributed.rowcolrow)


_SCHEMA = "(Tensor a, Tensor b, str result, int num_chunks, int size, str group) -> Tensor"
define_operator("rowcolrow", _SCHEMA, _run, _fake, _setup_context, _backward)
