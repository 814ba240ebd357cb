"""CPU tensors that lie against pages which cannot be touched, so that a stray access kills the process."""

import ctypes
import mmap
import random
import sys

import torch

_LIBC = None if sys.platform == "win32" else ctypes.CDLL(None)
_POISON = 0xFF  # as a float it is NaN, so an element that is never written, or a gap that is read, shows


def _protect(address, size, access):
    """`access` is "", "r" or "rw"."""
    where = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if sys.platform == "win32":
        before = ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(*where, {"": 1, "r": 2, "rw": 4}[access], ctypes.byref(before))
    else:
        assert _LIBC.mprotect(*where, mmap.PROT_READ * ("r" in access) | mmap.PROT_WRITE * ("w" in access)) == 0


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
    _protect(start, len(memory), "")
    _protect(start + mmap.PAGESIZE, usable, "rw" if values is None else "r")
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
