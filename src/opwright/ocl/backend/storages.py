"""Making and resizing storages. PyTorch would use the device's C++ allocator, and crash on finding none."""

import operator
from typing import Any

import torch

from opwright.backends.opencl import torch_internals, transfers
from opwright.backends.opencl.devices import device
from opwright.backends.opencl.tensors import new_storage
from opwright.ocl.torch_internals import entry_point, private, replace
from opwright.torch_internals import storage_users

_CONSTRUCT: Any = torch.UntypedStorage.__new__
_NEW, _RESIZE = torch.UntypedStorage.new, torch.UntypedStorage.resize_


def grown(storage: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
    """The same storage, unless PyTorch cannot resize one and no view of its tensor could tell the difference."""
    if not torch_internals.CAN_SWAP_MEMORY and (storage_users(storage) <= 2 or not storage.nbytes()):
        return _copied(storage, nbytes, nbytes)
    return _resize(storage, nbytes)


def _copied(storage: torch.UntypedStorage, nbytes: int, capacity: int) -> Any:
    new = new_storage(nbytes, storage.device.index, capacity)
    if kept := min(nbytes, storage.nbytes()):
        transfers.copy(device(storage.device.index), new.data_ptr(), storage.data_ptr(), kept)
    return new


def _replace_memory(storage: Any, nbytes: int) -> None:
    # Tensors that were made for its largest size may still be about, and a kernel must not run past the buffer.
    capacity = max(nbytes, storage.nbytes(), getattr(storage, "capacity", 0))
    swap, new = torch_internals.private("swap_memory"), _copied(storage, nbytes, capacity)
    swap(storage, new_storage(0, storage.device.index))  # the sizes must be equal, unless one is zero
    swap(storage, new)
    storage.block, storage.capacity = getattr(new, "block", None), capacity


@entry_point
def _construct(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
    named = kwargs.get("device")
    where = None if named is None else torch.device(named)
    if where is None or where.type != "ocl":
        return _CONSTRUCT(cls, *args, **kwargs)
    given = args[0] if args else kwargs.get("size", kwargs.get("sequence", 0))
    if hasattr(given, "__len__"):
        return new_storage(len(given), where.index or 0).copy_(_CONSTRUCT(cls, given))
    return new_storage(_byte_count(given), where.index or 0)


@entry_point
def _new(storage: torch.UntypedStorage) -> Any:
    return new_storage(0, storage.device.index) if storage.device.type == "ocl" else _NEW(storage)


@entry_point
def _resize(storage: torch.UntypedStorage, size: int) -> Any:
    if storage.device.type != "ocl":
        return _RESIZE(storage, size)
    if size != storage.nbytes():
        _replace_memory(storage, _byte_count(size))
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
    if not hasattr(torch.UntypedStorage, "ocl"):  # which a `map_location` function may call
        torch.utils.generate_methods_for_privateuse1_backend(
            for_tensor=False, for_module=False, for_packed_sequence=False, for_storage=True
        )
