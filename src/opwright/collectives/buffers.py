"""The forms that tensors take as messages and as running sums."""

import torch

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def packed(x: torch.Tensor) -> torch.Tensor:
    """`x` with its values in memory in order, as a message needs them. Copies only if they are not already."""
    return x.contiguous().resolve_conj().resolve_neg()


def summable(x: torch.Tensor) -> torch.Tensor:
    """A view of `x` that PyTorch can add. It cannot add wide unsigned integers, whose sums have signed ones' bits."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to keep a running sum, so that a 16-bit result is rounded once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
