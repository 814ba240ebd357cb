"""The operators that allocate a tensor, or change how one looks at its storage. None touches any data."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opwright.backends.opencl.tensors import allocator, contiguous_strides, new_storage, set_storage, span
from opwright.backends.opencl.torch_internals import kernel_at
from opwright.ocl.arguments.schemas import overload
from opwright.ocl.backend.storages import grown
from opwright.ocl.dispatch.registry import implement, implement_composite, implements

for _name in "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to".split():
    implement(overload(_name), kernel_at(overload(_name), "CPU"))


@implements("empty.memory_format")
def empty(size: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any) -> Tensor:
    return empty_strided(size, _strides_in(tuple(size), memory_format), **options)


@implements("empty_strided")
def empty_strided(
    size: Sequence[int],
    stride: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: torch.device,
    pin_memory: bool | None = None,
) -> Tensor:
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    return _checked_allocator(tuple(size), tuple(stride), dtype or torch.get_default_dtype(), device.index or 0)()


@lru_cache(maxsize=4096)
def _checked_allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, index: int
) -> Callable[[], Tensor]:
    _check_geometry(shape, strides)
    return allocator(shape, strides, dtype, index)


def _check_geometry(shape: Sequence[int], strides: Sequence[int]) -> None:
    if any(size < 0 for size in shape):
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(shape)}: {list(shape)}")
    if len(shape) != len(strides) or any(stride < 0 for stride in strides):
        raise RuntimeError(f"a tensor of shape {list(shape)} cannot have the strides {list(strides)}")


@lru_cache(maxsize=4096)
def _strides_in(shape: tuple[int, ...], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    if memory_format in (None, torch.contiguous_format):
        return contiguous_strides(shape)
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


@implements("resize_")
def resize(tensor: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    if tensor.shape == tuple(size) and memory_format is None:
        return tensor
    strides = _strides_in(tuple(size), memory_format)
    return _set_geometry(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), size, strides)


@implements("set_.source_Storage_storage_offset")
def _set_geometry(tensor: Tensor, source: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()) -> Tensor:
    storage = source.untyped()
    if storage.device != tensor.device:
        raise RuntimeError(f"a tensor on {tensor.device} cannot be set to a storage on {storage.device}. Move one.")
    stride = stride or contiguous_strides(size)
    _check_geometry(size, stride)
    if 0 not in size and (needed := (offset + span(size, stride)) * tensor.itemsize) > storage.nbytes():
        storage = grown(storage, needed)
    return set_storage(tensor, storage, offset, size, stride)


@implements("set_.source_Storage")
def _set_storage(tensor: Tensor, source: Any) -> Tensor:
    return _set_geometry(tensor, source, 0, [source.nbytes() // tensor.itemsize])


@implements("set_.source_Tensor")
def _set_tensor(tensor: Tensor, source: Tensor) -> Tensor:
    if source.dtype != tensor.dtype:
        raise RuntimeError(f"Could not set tensor of type {source.dtype} to a tensor of type {tensor.dtype}")
    return _set_geometry(tensor, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


@implements("set_")
def _set_empty(tensor: Tensor) -> Tensor:
    return _set_storage(tensor, new_storage(0, tensor.device.index))


def _can_take_data_of(tensor: Tensor, source: Tensor) -> bool:
    """Without this, `Module.to` makes new parameters, which unties shared weights and orphans optimizers."""
    return all(t.layout is torch.strided and (t.is_cpu or t.device.type == "ocl") for t in (tensor, source))


implement_composite(overload("_has_compatible_shallow_copy_type"), _can_take_data_of)


@implements("_efficientzerotensor")
def _zeros(size: Sequence[int], **options: Any) -> Tensor:
    return empty(size, **options).zero_()


@implements("record_stream")
def _record_stream(tensor: Tensor, stream: torch.Stream) -> None:
    """A device has one queue, so no other can be using the memory."""
