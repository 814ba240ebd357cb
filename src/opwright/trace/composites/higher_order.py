"""PyTorch's own `scan` and `associative_scan`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opwright.trace.scanning import scan
from opwright.trace.torch_internals import flatten_tree, unflatten_tree


def flat_scan(run: Any, combine: Callable[..., Any], init: Sequence[Tensor], xs: Sequence[Tensor]) -> Any:
    """What is left once PyTorch's `scan` has flattened its arguments, and put time first. That differs by release."""
    structures = []

    def step(carry: Sequence[Tensor], x: Sequence[Tensor]) -> Any:
        (nexts, of_carry), (ys, of_y) = map(flatten_tree, combine(*carry, *x))
        structures.extend([of_carry, of_y])
        return nexts, ys

    return tuple(map(unflatten_tree, scan(step, init, xs, 0, False), structures))


def associative_scan(
    combine_fn: Callable[[Any, Any], Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    """The elements are combined one after another, in either mode and on any device."""
    if combine_mode not in ("pointwise", "generic"):
        raise ValueError(f"combine_mode must be either 'pointwise' or 'generic', but got {combine_mode!r}")
    leaves, structure = flatten_tree(xs)
    if not leaves or not all(isinstance(x, Tensor) for x in leaves):
        raise ValueError("xs must hold at least one tensor, and nothing else")
    dim = dim + leaves[0].ndim if -leaves[0].ndim <= dim < 0 else dim
    leaves = [x.movedim(dim, 0) for x in leaves]
    if any(x.shape[0] == 0 or x.shape[0] != leaves[0].shape[0] for x in leaves):
        raise ValueError(f"all of xs must have one size along dimension {dim}, and it cannot be 0")

    def step(before: Sequence[Tensor], x: Sequence[Tensor]) -> Any:
        combined = flatten_tree(combine_fn(unflatten_tree(before, structure), unflatten_tree(x, structure)))[0]
        return combined, combined

    firsts = [x[-1 if reverse else 0] for x in leaves]
    _, others = scan(step, firsts, [x[:-1] if reverse else x[1:] for x in leaves], 0, reverse)
    parts = [
        [rest, first[None]] if reverse else [first[None], rest] for first, rest in zip(firsts, others, strict=True)
    ]
    return unflatten_tree([torch.cat(pair).movedim(0, dim) for pair in parts], structure)
