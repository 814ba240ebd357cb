"""Memory for large results. Touching fresh pages costs several times what a fused kernel does."""

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

import torch

from opwright import config, host
from opwright.torch_internals import private, storage_users

_RECYCLED_BYTES = range(1 << 20, (32 << 20) + 1)
_MOST_KEPT_BYTES = 64 << 20
_MOST_KEPT = 16
_HUGE_PAGE_BYTES = 8 << 20  # and more


@dataclass(frozen=True, eq=False)
class _Block:
    storage: torch.UntypedStorage
    address: int
    size: int

    def is_idle(self) -> bool:
        # The two Python references are this block's and the call's.
        if storage_users(self.storage) > 1 or sys.getrefcount(self.storage) > 2:
            return False
        # Its last user may have moved it to shared memory, resized it, or fixed it for NumPy.
        storage = self.storage
        return (storage.data_ptr(), storage.nbytes()) == (self.address, self.size) and storage.resizable()


_kept: list[_Block] = []  # under recent results, oldest first; most are still in use
_LOCK = threading.Lock()  # never waited for, so a fork while it is held only turns recycling off in the child


def allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """A function that gives an uninitialised dense tensor."""
    size, empty = prod(shape) * dtype.itemsize, private("empty_strided")
    fresh: Callable[[], torch.Tensor] = partial(empty, shape, strides, dtype)
    if size >= _HUGE_PAGE_BYTES and host.HAS_HUGE_PAGES and config.uses_huge_pages():
        fresh = partial(_on_huge_pages, fresh, size)
    if size not in _RECYCLED_BYTES or not config.recycles_memory():
        return fresh

    def recycled() -> torch.Tensor:
        # The C library gives freed blocks of this size back to the system, and the next step faults them in again.
        if not _LOCK.acquire(blocking=False):
            return fresh()
        try:
            block = next((block for block in reversed(_kept) if block.size == size and block.is_idle()), None)
            if block is not None:
                _kept.remove(block)
                _kept.append(block)
                return empty((0,), (1,), dtype).set_(block.storage, 0, shape, strides)
            tensor = fresh()
            _kept.append(_Block(tensor.untyped_storage(), tensor.data_ptr(), size))
            while len(_kept) > _MOST_KEPT or sum(block.size for block in _kept) > _MOST_KEPT_BYTES:
                del _kept[0]
            return tensor
        finally:
            _LOCK.release()

    return recycled


def forget_kept() -> None:
    """The memory of dead results goes back to the system, and the next results get their own."""
    with _LOCK:
        _kept.clear()


def _on_huge_pages(fresh: Callable[[], torch.Tensor], size: int) -> torch.Tensor:
    tensor = fresh()
    host.ask_for_huge_pages(tensor.data_ptr(), size)
    return tensor
