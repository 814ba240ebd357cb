"""`torch.ocl`, which mirrors `torch.cuda`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from opwright.backends.opencl import devices, drivers, memory
from opwright.backends.opencl.memory import empty_cache
from opwright.errors import OpwrightError
from opwright.ocl.dispatch.fallback import fallbacks, reset_fallbacks

__all__ = [
    "current_device",
    "device",
    "device_count",
    "empty_cache",
    "fallbacks",
    "get_device_name",
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_fallbacks",
    "reset_peak_memory_stats",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "synchronize",
]

DeviceLike = torch.device | str | int | None


class _Current(threading.local):
    index = 0


_CURRENT = _Current()


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return bool(devices.OPENED)


def device_count() -> int:
    """Zero without pyopencl or a driver. A wrong OPWRIGHT_DEVICE raises."""
    try:
        if not drivers.found():
            return 0
    except OpwrightError:
        return 0
    return len(drivers.visible())


def current_device() -> int:
    return _CURRENT.index


@contextmanager
def device(device: DeviceLike) -> Iterator[None]:
    """Make a device the default of this module's functions. For tensors, a bare "ocl" always means "ocl:0"."""
    outer, _CURRENT.index = _CURRENT.index, _index(device)
    try:
        yield
    finally:
        _CURRENT.index = outer


def set_device(device: DeviceLike) -> None:
    if _index(device) != 0:
        raise NotImplementedError(
            f'a bare "ocl" always means "ocl:0". Write "ocl:{_index(device)}", or choose with OPWRIGHT_DEVICE.'
        )


def get_device_name(device: DeviceLike = None) -> str:
    return _opened(device).handle.name.strip()


def synchronize(device: DeviceLike = None) -> None:
    """Wait for the device's queue. An index that was out of range in a kernel raises here at the latest."""
    _opened(device).synchronize()


def manual_seed(seed: int) -> None:
    _opened(None).generator.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed the random numbers of every `ocl` device."""
    devices.seed_all(int(seed))


def initial_seed() -> int:
    return _opened(None).generator.initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _opened(device).generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _opened(device).generator.set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Sequence[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def memory_allocated(device: DeviceLike = None) -> int:
    """Bytes under live tensors."""
    return _arena(device).allocated


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _arena(device).peak_allocated


def memory_reserved(device: DeviceLike = None) -> int:
    """Bytes under live tensors, and those kept for new ones."""
    return _arena(device).reserved


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _arena(device).peak_reserved


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    arena = _arena(device)
    arena.peak_allocated, arena.peak_reserved = arena.allocated, arena.reserved


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    arena = _arena(device)
    return {
        "allocated_bytes.all.current": arena.allocated,
        "allocated_bytes.all.peak": arena.peak_allocated,
        "reserved_bytes.all.current": arena.reserved,
        "reserved_bytes.all.peak": arena.peak_reserved,
        "num_device_alloc": arena.buffers_created,
    }


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """Free and total bytes. OpenCL cannot see what other processes use."""
    total = _opened(device).handle.global_mem_size
    return total - memory_reserved(device), total


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    if not 0 <= fraction <= 1:
        raise ValueError(f"the fraction of the device's memory must be between 0 and 1, not {fraction}")
    _arena(device).limit = int(fraction * _opened(device).handle.global_mem_size)


def _index(device: DeviceLike) -> int:
    if device is None or isinstance(device, int):
        return _CURRENT.index if device is None or device < 0 else device
    named = torch.device(device)
    if named.type != "ocl":
        raise ValueError(f"expected an ocl device, but got {named}")
    return _CURRENT.index if named.index is None else named.index


def _opened(device: DeviceLike) -> devices.Device:
    return devices.device(_index(device))


def _arena(device: DeviceLike) -> memory.Arena:
    return memory.arena_of(_opened(device))


# PyTorch itself looks for the names below.

_is_in_bad_fork = devices.is_forked


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def __getattr__(name: str) -> bool:
    if name == "_initialized":
        return is_initialized()
    raise AttributeError(f"module 'torch.ocl' has no attribute {name!r}")
