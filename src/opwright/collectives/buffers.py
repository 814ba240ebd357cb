"""The forms that tensors take as messages and as running sums."""

import torch


def packed(x: torch.Tensor) -> torch.Tensor:
    """`x` with its values in memory in order, as a message needs them. Copies only if they are not already."""
    return x.contiguous().resolve_conj().resolve_neg()


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to keep a running sum, so that a 16-bit result is rounded once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
