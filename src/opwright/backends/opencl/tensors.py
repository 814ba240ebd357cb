"""Plain `torch.Tensor`s whose storage is a device buffer. The PyTorch device must have been registered."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch

from opwright.backends.opencl.devices import device
from opwright.backends.opencl.memory import Block, arena_of
from opwright.backends.opencl.torch_internals import CAN_SWAP_MEMORY, kernel_at, private


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, index: int = 0
) -> Callable[[], torch.Tensor]:
    """A function that gives an uninitialised tensor on `ocl:index`."""
    return _allocator(tuple(shape), tuple(strides), dtype, index)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=4096)
def is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether the elements fill one run of memory, in some order, with no gap and no repeat."""
    step = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != step:
            return 0 in shape
        step *= size
    return True


def new_storage(nbytes: int, index: int, capacity: int = 0) -> torch.UntypedStorage:
    opened = device(index)
    if not nbytes:
        return private("storage_at")(0, torch_device(index), 0)
    block = Block(arena_of(opened).pool(max(nbytes, capacity)))
    storage = private("storage_at")(block.address, torch_device(index), nbytes)
    storage.block = block  # PyTorch keeps a storage's Python object for as long as any tensor uses it
    return storage


def tensor_on(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    if index := storage.device.index:
        with private("without_dispatch")():
            wrapper = private("wrapper_subclass")(_Placeholder, (0,), dtype=dtype, device=torch_device(index))
            tensor = private("make_subclass")(torch.Tensor, wrapper)
    else:
        tensor = private("bare_tensor")((0,), dtype)
    return set_storage(tensor, storage, offset, shape, strides)


@cache
def torch_device(index: int) -> torch.device:
    return torch.device(private("backend_name")(), index)


# The CPU's kernel only writes down the geometry, provided that the storage is large enough.
set_storage = kernel_at(torch.ops.aten.set_.source_Storage_storage_offset, "CPU")


class _Placeholder(torch.Tensor):
    """PyTorch makes a tensor on a device other than the first only for a subclass."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@lru_cache(maxsize=8192)
def _allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, index: int
) -> Callable[[], torch.Tensor]:
    nbytes = span(shape, strides) * dtype.itemsize
    if index or not nbytes or not CAN_SWAP_MEMORY:
        device(index)
        return lambda: tensor_on(new_storage(nbytes, index), dtype, 0, shape, strides)
    pool, where = arena_of(device(index)).pool(nbytes), torch_device(index)
    bare, storage_at, swap, reinterpret = map(private, ("bare_tensor", "storage_at", "swap_memory", "reinterpret"))

    def contiguous() -> torch.Tensor:
        tensor = bare(shape, dtype)
        storage = tensor.untyped_storage()
        storage.block = block = Block(pool)
        swap(storage, storage_at(block.address, where, nbytes))
        return tensor

    return contiguous if strides == contiguous_strides(shape) else lambda: reinterpret(contiguous(), shape, strides, 0)
