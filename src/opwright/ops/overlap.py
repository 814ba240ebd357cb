"""Whether a tensor that is written shares memory with another, and PyTorch's rules for when it may."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from opwright.backends.opencl.tensors import is_dense, span

_MOST_WORK = 100_000  # candidates that NumPy's exact test may try, which takes about a millisecond

_Elements = tuple[tuple[int, ...], tuple[int, ...], int]  # a shape, its strides and the size of an element


def reach(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    return span(tensor.shape, tensor.stride()) * tensor.itemsize


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they have a byte in common. Tensors that only interleave, as a matrix's columns do, have none."""
    distance = b.data_ptr() - a.data_ptr()
    if not -reach(b) < distance < reach(a) or a.device != b.device:
        return False
    return _share_a_byte(_elements(a), _elements(b), distance)


def may_overlap_in_storage(a: Tensor, b: Tensor) -> bool:
    """For two views of one storage, which need have no memory. With symbolic layouts, they may."""
    if not all(type(n) is int for t in (a, b) for n in (*t.shape, *t.stride(), t.storage_offset())):
        return True
    distance = int(b.storage_offset() * b.itemsize - a.storage_offset() * a.itemsize)
    return _share_a_byte(_elements(a), _elements(b), distance)


def overlapping_pairs(
    tensors: Sequence[Tensor], written: Collection[int], reaches: Sequence[int] | None = None
) -> Iterator[tuple[int, int]]:
    """The positions of each written tensor and any other that it overlaps, by one sweep over their addresses."""
    starts = [tensor.data_ptr() for tensor in tensors]
    reaches = reaches or list(map(reach, tensors))
    begun: list[int] = []
    end = 0
    for n in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[n] >= end:
            begun, end = [n], starts[n] + reaches[n]
            continue
        begun = [k for k in begun if starts[k] + reaches[k] > starts[n]]
        for k in begun:
            if (k in written or n in written) and may_overlap(tensors[k], tensors[n]):
                yield (k, n) if k in written else (n, k)
        begun.append(n)
        end = max(end, starts[n] + reaches[n])


def repeats_elements(tensor: Tensor) -> bool:
    """Whether it is expanded, which is the only overlap within one tensor that PyTorch looks for."""
    return tensor.numel() > 0 and any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def check_distinct_elements(target: Tensor) -> None:
    if repeats_elements(target):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def check_no_partial_overlap(target: Tensor, source: Tensor) -> None:
    """PyTorch refuses the cases that it can see at a glance. The others must still come out right."""
    if not all(is_dense(t.shape, t.stride()) for t in (target, source)) or not may_overlap(target, source):
        return
    if (target.data_ptr(), reach(target), target.stride()) != (source.data_ptr(), reach(source), source.stride()):
        raise RuntimeError(
            "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single "
            "memory location. Please clone() the tensor before performing the operation."
        )


def _elements(tensor: Tensor) -> _Elements:
    return tuple(tensor.shape), tensor.stride(), tensor.itemsize


@lru_cache(maxsize=4096)
def _share_a_byte(a: _Elements, b: _Elements, distance: int) -> bool:
    arrays = _array(a, max(-distance, 0)), _array(b, max(distance, 0))
    try:
        return bool(np.shares_memory(*arrays, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _array(elements: _Elements, offset: int) -> np.ndarray:
    """It has an address and no memory, and is never read. NumPy would take the address 0 for none."""
    shape, strides, size = elements
    interface = {"shape": shape, "strides": tuple(step * size for step in strides), "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (1 + offset, True), "version": 3}))
