"""PyTorch's rules for a tensor that an operator writes to."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from opwright.ocl.callers import users_level
from opwright.runtime.opencl.tensors import is_dense, span


def check_distinct_elements(target: Tensor) -> None:
    if target.numel() and any(n > 1 and not step for n, step in zip(target.shape, target.stride(), strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def check_cast(result: torch.dtype, target: torch.dtype) -> None:
    if not torch.can_cast(result, target):
        raise RuntimeError(f"result type {result} can't be cast to the desired output type {target}")


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the runs of memory that hold them meet."""
    return a.data_ptr() < b.data_ptr() + _reach(b) and b.data_ptr() < a.data_ptr() + _reach(a)


def check_no_partial_overlap(target: Tensor, source: Tensor) -> None:
    """PyTorch refuses the cases that it can see at a glance. The others must still come out right."""
    if not all(is_dense(t.shape, t.stride()) for t in (target, source)) or not may_overlap(target, source):
        return
    if (target.data_ptr(), _reach(target), target.stride()) != (source.data_ptr(), _reach(source), source.stride()):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )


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


def _reach(tensor: Tensor) -> int:
    return span(tensor.shape, tensor.stride()) * tensor.itemsize
