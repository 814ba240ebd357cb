"""A caching allocator for device memory.

OpenCL 1.2 has no pointers, so a tensor's `data_ptr()` is a buffer's handle in its high bits and a byte offset in its
low bits. Handles lie above every host address, so that neither is mistaken for the other.
"""

import gc
import itertools
import threading
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from opwright import host
from opwright.backends.opencl import drivers
from opwright.backends.opencl.devices import Device, abandon, refuse_after_fork

HANDLE_SHIFT = 38
OFFSET_MASK = (1 << HANDLE_SHIFT) - 1

_SMALLEST = 512
_ALWAYS_CACHED = 256 << 20  # bytes; beyond it, no more is reserved than three times the most that was ever in use


class _Buffers(dict[int, Any]):
    def __missing__(self, handle: int) -> NoReturn:
        refuse_after_fork()
        raise RuntimeError("a tensor has no memory on the OpenCL device: its storage was freed, or it is on the CPU.")


BUFFERS: dict[int, Any] = _Buffers()  # cl.Buffers by handle
_HANDLES = itertools.count(1 << (48 - HANDLE_SHIFT))
_GROWING = threading.RLock()


@dataclass(slots=True, eq=False)
class Arena:
    """One device's memory, in bytes."""

    device: Device
    limit: int
    allocated: int = 0
    peak_allocated: int = 0
    reserved: int = 0
    peak_reserved: int = 0
    buffers_created: int = 0
    pools: dict[int, "Pool"] = field(default_factory=dict)

    def pool(self, nbytes: int) -> "Pool":
        """Sizes are rounded up by at most an eighth, so that tensors of nearly the same size share buffers."""
        step = max(_SMALLEST, 1 << max(0, nbytes.bit_length() - 4))
        size = max(_SMALLEST, -(-nbytes // step) * step)
        if nbytes <= self.device.handle.max_mem_alloc_size < size:
            size = self.device.handle.max_mem_alloc_size
        return self.pools.get(size) or self.pools.setdefault(size, Pool(self, size))

    def empty_cache(self) -> None:
        with _GROWING:
            for pool in list(self.pools.values()):
                pool.release_idle()


@dataclass(slots=True, eq=False)
class Pool:
    """The idle buffers of one size. The last to be returned is the first to be used: it may still be in cache."""

    arena: Arena
    size: int
    idle: list[int] = field(default_factory=list)

    def release_idle(self) -> None:
        while True:
            try:
                address = self.idle.pop()
            except IndexError:
                return
            del BUFFERS[address >> HANDLE_SHIFT]  # the driver keeps it until queued kernels are done
            self.arena.reserved -= self.size

    def grow(self) -> int:
        refuse_after_fork()
        arena = self.arena
        with _GROWING:
            if arena.reserved + self.size > max(_ALWAYS_CACHED, 3 * arena.peak_allocated, 3 * self.size):
                arena.empty_cache()
            if (buffer := self._new_buffer()) is None:
                gc.collect()
                arena.device.queue.finish()
                arena.empty_cache()
                if (buffer := self._new_buffer()) is None:
                    raise torch.OutOfMemoryError(self._shortage())
            BUFFERS[handle := next(_HANDLES)] = buffer
            arena.buffers_created += 1
            arena.reserved += self.size
            arena.peak_reserved = max(arena.peak_reserved, arena.reserved)
        return handle << HANDLE_SHIFT

    def _new_buffer(self) -> Any:
        cl, device = drivers.bindings(), self.arena.device
        largest = min(device.handle.max_mem_alloc_size, OFFSET_MASK)
        if self.size > largest or self.arena.reserved + self.size > self.arena.limit:
            return None
        try:
            buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, self.size)
            if not device.handle.type & cl.device_type.CPU:
                # Drivers allocate at first use. Make that now, while a failure can still be handled.
                cl.enqueue_migrate_mem_objects(device.queue, [buffer], cl.mem_migration_flags.CONTENT_UNDEFINED)
        except cl.Error:
            return None
        return buffer

    def _shortage(self) -> str:
        arena, mib = self.arena, 1 << 20
        return (
            f"ocl:{arena.device.index} is out of memory: {self.size / mib:,.1f} MiB were asked for, with "
            f"{arena.allocated / mib:,.1f} of {arena.limit / mib:,.1f} MiB in use, and one tensor can have at most "
            f"{arena.device.handle.max_mem_alloc_size / mib:,.1f} MiB. Use a smaller batch, or free other tensors."
        )


class Block:
    """The use of one buffer, which goes back to its pool when this is dropped."""

    __slots__ = ("address", "pool")

    def __init__(self, pool: Pool) -> None:
        try:
            self.address = pool.idle.pop()
        except IndexError:
            self.address = pool.grow()
        self.pool = pool
        arena = pool.arena
        arena.allocated += pool.size
        if arena.allocated > arena.peak_allocated:
            arena.peak_allocated = arena.allocated

    def __del__(self) -> None:
        try:
            pool = self.pool
        except AttributeError:  # the allocation failed
            return
        pool.arena.allocated -= pool.size
        pool.idle.append(self.address)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy would give the buffer back a second time.
        return type(None), ()

    @property
    def buffer(self) -> Any:
        return BUFFERS[self.address >> HANDLE_SHIFT]


_ARENAS: dict[Device, Arena] = {}


def arena_of(device: Device) -> Arena:
    return _ARENAS.get(device) or _ARENAS.setdefault(device, Arena(device, device.handle.global_mem_size))


def allocate(device: Device, nbytes: int) -> Block:
    return Block(arena_of(device).pool(nbytes))


def empty_cache() -> None:
    """Give every idle buffer back to its driver."""
    refuse_after_fork()
    for arena in list(_ARENAS.values()):
        arena.empty_cache()


def _forget_in_child() -> None:
    # Every launch and every copy looks its buffers up first, so each now raises instead of hanging in the driver.
    abandon(dict(BUFFERS))
    BUFFERS.clear()


host.at_fork(after_in_child=_forget_in_child)
