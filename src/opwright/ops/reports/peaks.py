"""The machine's peak arithmetic and bandwidth, measured once with PyTorch's own operators on the device."""

import time
from collections.abc import Callable
from functools import cache

import torch

from opwright.compiler.profiling import waiter

_SECONDS = 0.05  # for the repeats of one measurement
_FEWEST_REPEATS = 3
_SIDES = (512, 1024, 2048, 4096, 8192)  # of the products, which stop growing once one takes a measurement's time
_WORKING_SETS = (1 << 20, 1 << 22, 1 << 24, 1 << 26, 1 << 28)  # bytes: from within a cache to far beyond any


def operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Of matrix products. Narrow types are computed in float32, except where CUDA has instructions for them."""
    is_native = dtype is torch.float64 or (device.type == "cuda" and dtype.is_floating_point and dtype.itemsize == 2)
    return _product_rate(device, dtype if is_native else torch.float32, torch.get_num_threads())


def bytes_per_second(device: torch.device, moved: int) -> float:
    """For a working set of about `moved` bytes or less, since one that fits in a cache streams faster."""
    size = max((size for size in _WORKING_SETS if size <= moved), default=_WORKING_SETS[0])
    return _stream_rate(device, size, torch.get_num_threads())


@cache
def _product_rate(device: torch.device, dtype: torch.dtype, threads: int) -> float:
    best = 0.0
    for side in _SIDES:
        a, product = (torch.ones(side, side, dtype=dtype, device=device) for _ in range(2))
        seconds = _fastest(lambda: torch.mm(a, a, out=product), device)  # noqa: B023
        best = max(best, 2 * side**3 / seconds)
        if 8 * seconds > _SECONDS:
            break
    return best


@cache
def _stream_rate(device: torch.device, size: int, threads: int) -> float:
    source, target = (torch.ones(size // 8, dtype=torch.float32, device=device) for _ in range(2))
    return size / _fastest(lambda: torch.neg(source, out=target), device)


def _fastest(work: Callable[[], object], device: torch.device) -> float:
    wait, times = waiter(device), list[float]()
    work()
    wait()
    while len(times) < _FEWEST_REPEATS or sum(times) < _SECONDS:
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return min(times)
