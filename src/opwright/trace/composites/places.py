"""Calling a function of one query and one key, such as a `score_mod`, for all of them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opwright.trace.scanning import mapped
from opwright.trace.symbolic import Symbolic


def at_each_place(
    name: str, function: Callable[..., Any], shape: Sequence[int], device: Any, *tensors: Tensor
) -> Tensor:
    """`out[b, h, i, j] = function(*(x[b, h, i, j] for x in tensors), b, h, i, j)`, where each argument is 0-d."""

    def inside(place: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
        if len(place) < len(shape):
            positions = torch.arange(shape[len(place)], device=device)
            return mapped(lambda position, *slices: inside([*place, position], slices), [positions, *parts])
        with nullcontext() if isinstance(place[0], Symbolic) else _Gathering():
            result = function(*(x.clone() for x in (*parts, *place)))  # which it may update
        if not isinstance(result, Tensor) or result.ndim:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"a {name} must return one number, as a 0-d tensor, but got {found}")
        return result

    return inside([], tensors)


class _Gathering(TorchFunctionMode):
    """PyTorch turns a 0-d index into a Python int, which `vmap` forbids. This keeps it a tensor."""

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            key = args[1] if isinstance(args[1], tuple) else args[1:]
            if key and all(isinstance(item, Tensor) or type(item) is int for item in key):
                return torch.ops.aten.index(args[0], [torch.as_tensor(item) for item in key])
        return func(*args, **(kwargs or {}))
