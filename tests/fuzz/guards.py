"""CPU tensors that lie against pages which cannot be touched, so that a stray access kills the process."""

import ctypes
import mmap
import random

import torch

_POISON = 0xFF  # as a float it is NaN, so an element that is never written, or a gap that is read, shows
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(shape, strides, dtype, at_start=False, values=None):
    """It ends at a guard page, or else starts at one. Given `values`, it cannot be written either."""
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    size = dtype.itemsize * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
    usable = size + -size % mmap.PAGESIZE
    memory = mmap.mmap(-1, usable + 2 * mmap.PAGESIZE)
    start = torch.frombuffer(memory, dtype=torch.uint8).fill_(_POISON).data_ptr()
    offset = mmap.PAGESIZE + (0 if at_start else usable - size)
    tensor = torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize, offset=offset).as_strided(
        shape, strides
    )
    tensor = tensor.detach() if values is None else tensor.copy_(values).detach()
    assert _protect(start, len(memory), 0) == 0
    assert _protect(start + mmap.PAGESIZE, usable, mmap.PROT_READ | mmap.PROT_WRITE * (values is None)) == 0
    return tensor


def laid_out(values, layout, device, at_start):
    """The same values, with dimensions in any order, and gaps between elements and rows."""
    rng, strides, step = random.Random(layout), [0] * values.ndim, 1
    dims = range(values.ndim)
    for dim in rng.sample(dims, len(dims)) if layout and rng.random() < 0.6 else reversed(dims):
        if layout and rng.random() < 0.3:
            step = rng.choice([2 * step, 5 * step, step + 1, step + 3])
        strides[dim], step = step, step * max(1, values.shape[dim])
    if device == "cpu":
        return guarded(values.shape, strides, values.dtype, at_start, values)
    offset = rng.choice([0, 1, 3]) if layout else 0
    room = torch.full((offset + step,), torch.nan if values.is_floating_point() else 1, dtype=values.dtype)
    room.as_strided(values.shape, strides, offset).copy_(values)
    return room.to(device).as_strided(values.shape, strides, offset).detach()
