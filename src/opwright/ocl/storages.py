"""Making and resizing storages. PyTorch would use the device's C++ allocator, and crash on finding none."""

import operator
from typing import Any

import torch

from opwright.ocl.torch_internals import private, replace
from opwright.runtime.opencl import transfers
from opwright.runtime.opencl.devices import device
from opwright.runtime.opencl.tensors import new_storage

_CONSTRUCT, _NEW, _RESIZE = torch.UntypedStorage.__new__, torch.UntypedStorage.new, torch.UntypedStorage.resize_


def resize_storage(storage: Any, nbytes: int) -> None:
    index, kept = storage.device.index, min(nbytes, storage.nbytes())
    # Tensors that were made for its largest size may still be about, and a kernel must not run past the buffer.
    capacity = max(nbytes, storage.nbytes(), getattr(storage, "capacity", 0))
    new: Any = new_storage(nbytes, index, capacity)
    if kept:
        transfers.copy(device(index), new.data_ptr(), storage.data_ptr(), kept)
    # PyTorch swaps the memory of storages of different sizes only if one is empty.
    private("swap_memory")(storage, new_storage(0, index))
    private("swap_memory")(storage, new)
    storage.block, storage.capacity = getattr(new, "block", None), capacity


def _construct(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
    named = kwargs.get("device")
    where = None if named is None else torch.device(named)
    if where is None or where.type != "ocl":
        return _CONSTRUCT(cls, *args, **kwargs)
    given = args[0] if args else kwargs.get("size", kwargs.get("sequence", 0))
    if hasattr(given, "__len__"):
        return new_storage(len(given), where.index or 0).copy_(_CONSTRUCT(cls, given))
    return new_storage(_byte_count(given), where.index or 0)


def _new(storage: torch.UntypedStorage) -> Any:
    return new_storage(0, storage.device.index) if storage.device.type == "ocl" else _NEW(storage)


def _resize(storage: torch.UntypedStorage, size: int) -> Any:
    if storage.device.type != "ocl":
        return _RESIZE(storage, size)
    if size != storage.nbytes():
        resize_storage(storage, _byte_count(size))
    return storage


def _swap_bytes(storage: torch.UntypedStorage, width: int) -> None:
    host = storage.cpu() if storage.device.type == "ocl" else storage
    private("swap_bytes")(host, width)
    if host is not storage:
        storage.copy_(host)


def _byte_count(size: Any) -> int:
    if operator.index(size) < 0:
        raise RuntimeError(f"a storage cannot have {size} bytes")
    return operator.index(size)


def patch_storages() -> None:
    for name, method in {"__new__": staticmethod(_construct), "new": _new, "resize_": _resize}.items():
        setattr(torch.UntypedStorage, name, method)
    replace("swap_bytes", _swap_bytes)
