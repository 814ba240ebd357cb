"""The forms that tensors take as messages and as running sums."""

import torch

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def packed(x: torch.Tensor) -> torch.Tensor:
    """`x` with its values in memory in order, as a message needs them. Copies only if they are not already."""
    return x.contiguous().resolve_conj().resolve_neg()


def summable(x: torch.Tensor) -> torch.Tensor:
    """A view of `x` that PyTorch can add. It cannot add wide unsigned integers, whose sums have signed ones' bits."""
    return x.view(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def as_bytes(x: torch.Tensor) -> torch.Tensor:
    """A flat view of a packed tensor's memory. NCCL lacks several dtypes, int16 among them, but moves any as bytes."""
    return x.as_strided([x.numel()], [1]).view(torch.uint8)


def summable_by_nccl(x: torch.Tensor) -> torch.Tensor:
    """A flat view of a packed tensor. For int16 it is a copy in int32, whose sums have the right low bits."""
    flat = (torch.view_as_real(x) if x.is_complex() else x).view(-1)
    return flat.int() if x.dtype is torch.int16 else flat


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to keep a running sum, so that a 16-bit result is rounded once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
