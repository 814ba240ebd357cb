"""Measuring the memory that a call takes, from the allocator's own record."""

import os
from collections.abc import Callable
from itertools import accumulate

import torch

from opwright.backends.cpu.memory import forget_kept
from opwright.cli.torch_internals import allocations


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that it holds at once in tensors, with its results."""
    if device.type == "cpu":
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
        forget_kept()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        return max(accumulate(allocations(profile), initial=0))
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats(device)
    before = module.memory_allocated(device)
    call()
    return module.max_memory_allocated(device) - before
