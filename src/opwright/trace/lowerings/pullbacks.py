"""Backward operators that are derived from their forward lowerings."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright.autodiff.reverse import gradients
from opwright.ir.definitions import Cotangent
from opwright.ir.index import IndexLike
from opwright.ir.node import rewrite
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.shapes.views import expand
from opwright.trace.value import Value


def pull_back(forward: Callable[..., Value], grad: Value, arguments: Sequence[Any], wanted: Sequence[int]) -> list[Any]:
    """The gradients of the arguments at the `wanted` positions, given that of `forward(*arguments)`."""
    context = grad.context
    # Placeholders keep autodiff from looking at how the arguments were made, and tell two equal ones apart.
    given = {n: value for n, value in enumerate([*arguments, grad]) if isinstance(value, Value)}
    holders = {n: Cotangent(-1 - n, value.shape, value.dtype.compute) for n, value in given.items()}
    *stand_ins, cotangent = (
        Value(context, holders[n], value.dtype) if n in given else value for n, value in enumerate([*arguments, grad])
    )
    result = forward(*stand_ins)
    ends = [result.definition, expand(cotangent, result.shape).definition]
    known = context.resolved([*ends, *holders.values()])
    found = gradients([known[ends[0]]], [known[ends[1]]], [known[holders[n]] for n in wanted])
    actual = {known[holders[n]]: value.map(lambda a: a).definition for n, value in given.items()}
    placed = rewrite(filter(None, found), given=actual)
    return [
        zeros(given[n], given[n].shape) if gradient is None else Value(context, placed[gradient], given[n].dtype)
        for n, gradient in zip(wanted, found, strict=True)
    ]


def gradient_of(forward: Callable[..., Value], grad: Value, *arguments: Any) -> Value:
    """The gradient of the first argument."""
    return pull_back(forward, grad, arguments, [0])[0]


def backward_of(forward: Callable[..., Value]) -> Callable[..., Value]:
    """ATen's usual backward, which takes the gradient and then the forward operator's own arguments."""
    return lambda grad, *arguments: gradient_of(forward, grad, *arguments)


def transpose_of(forward: Callable[..., Value]) -> Callable[..., Value]:
    """The backward of a linear operator, which takes its input's shape in place of the input."""
    return lambda grad, sizes, *settings: gradient_of(forward, grad, zeros(grad, sizes), *settings)


def zeros(like: Value, sizes: Sequence[IndexLike]) -> Value:
    return filled(like.context, sizes, 0, like.dtype)


def only(mask: Sequence[bool], *results: Value | None) -> tuple[Value | None, ...]:
    """The results that a backward operator's `output_mask` asks for."""
    return tuple(result if is_wanted else None for is_wanted, result in zip(mask, results, strict=False))
