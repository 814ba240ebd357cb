"""Tensors to receive messages into and to keep running sums in."""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch

_HUGE_PAGE = 2 << 20


def new_buffer(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
    """`like.new_empty(shape)`, in huge pages where Linux has them.

    Faulting a large new buffer in 4 KiB at a time takes as long as receiving a message into it.
    """
    buffer = like.new_empty(tuple(shape), dtype=dtype)
    if sys.platform == "linux" and buffer.is_cpu and buffer.nbytes >= 2 * _HUGE_PAGE:
        skipped = -buffer.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(buffer.data_ptr() + skipped), ctypes.c_size_t(buffer.nbytes - skipped)
        ctypes.pythonapi.madvise(start, length, mmap.MADV_HUGEPAGE)  # Only advice: a refusal does no harm.
    return buffer


def packed(x: torch.Tensor) -> torch.Tensor:
    """`x` with its values in memory in order, as a message needs them. Copies only if they are not already."""
    if x.is_contiguous() and not x.is_conj() and not x.is_neg():
        return x
    return new_buffer(x, x.shape).copy_(x)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to keep a running sum, so that a 16-bit result is rounded once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
