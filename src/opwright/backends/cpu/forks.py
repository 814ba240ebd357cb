"""Letting a forked child use PyTorch's thread pool, on which kernels run."""

import atexit
import contextlib
import ctypes
from functools import cache, partial

import torch

from opwright import host
from opwright.torch_internals import c_function_address

_SOFT = 1


@cache
def release_threads_at_forks() -> None:
    """GNU OpenMP would otherwise wait for ever, in the child, for its parent's threads. Each side starts new ones."""
    with contextlib.suppress(AttributeError):  # a build without OpenMP
        pause = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(c_function_address("omp_pause_resource_all"))
        # A worker that is kept to one thread may hold a pool that it inherited, which nobody can stop.
        host.at_fork(before=lambda: torch.get_num_threads() > 1 and pause(_SOFT))
    # At a child's exit, a second pool of PyTorch's joins its parent's threads, and so waits for any new one that has
    # taken their place. Setting the count makes it drop them instead.
    host.at_fork(after_in_child=partial(atexit.register, torch.set_num_threads, 1))
