"""What the compiler has done in this process."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheInfo:
    """Counts of kernels since the process started."""

    compiles: int  # compiled from generated code
    disk_hits: int  # loaded from the disk cache instead
    launches: int  # run


@dataclass(slots=True)
class _Counters:
    compiles: int = 0
    disk_hits: int = 0
    launches: int = 0


COUNTERS = _Counters()


def cache_info() -> CacheInfo:
    """How many kernels this process has compiled, loaded from disk and launched."""
    return CacheInfo(COUNTERS.compiles, COUNTERS.disk_hits, COUNTERS.launches)
