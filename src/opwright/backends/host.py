"""What the operating systems differ in."""

import contextlib
import os
from functools import cache

import torch

from opwright.target import Caches

_GLIBC_LEVEL3_CACHE_SIZE = 194


@cache
def caches() -> Caches:
    """Of this machine's CPU. A size that is not reported keeps its default."""
    known, least, last = torch.cpu.get_capabilities(), Caches(), 0
    with contextlib.suppress(AttributeError, OSError, ValueError):  # another C library
        last = os.sysconf(_GLIBC_LEVEL3_CACHE_SIZE)
    second = known.get("l2_cache_size") or least.second
    return Caches(known.get("l1d_cache_size") or least.first, second, max(last, second, least.last))
