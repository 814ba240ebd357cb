"""Trying an op that writes to its inputs, without changing the caller's tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opwright.trace.trees import leaves_of, tree_map


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, gaps included, so that it runs the same kernels. It has a gradient if `tensor` has."""
    if 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class Substituting(TorchFunctionMode):
    """PyTorch is given copies in place of some tensors, which are named by their `id`."""

    def __init__(self, copies: Mapping[int, torch.Tensor]) -> None:
        super().__init__()
        self._copies = copies

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        given, named = tree_map(lambda item: self._copies.get(id(item), item), (tuple(args), kwargs or {}))
        result = func(*given, **named)
        originals = (
            item for item in leaves_of((args, kwargs)) if id(item) in self._copies and self._copies[id(item)] is result
        )
        return next(originals, result)  # `self.total += 1` assigns it
