"""PyTorch's rules for a tensor that an operator writes to."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from opwright.ocl.callers import users_level


def check_cast(result: torch.dtype, target: torch.dtype) -> None:
    if not torch.can_cast(result, target):
        raise RuntimeError(f"result type {result} can't be cast to the desired output type {target}")


def resize_output(target: Tensor, shape: Sequence[int]) -> Tensor:
    if target.shape == tuple(shape):
        return target
    if target.numel():
        warnings.warn(
            f"An output with one or more elements was resized since it had shape {list(target.shape)}, which does not "
            f"match the required output shape {list(shape)}. Resize it to zero elements first, with resize_(0).",
            stacklevel=users_level(),
        )
    return target.resize_(shape)
