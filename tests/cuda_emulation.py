"""The CUDA back end on the host: its own source, packing and launcher, with g++ for NVRTC and the driver."""

import ctypes
import hashlib
import os
import re
import subprocess
from functools import cache
from pathlib import Path

import torch

from opwright.backends.cuda import nvrtc
from opwright.backends.cuda.launch import Cuda
from opwright.compiler import launcher
from opwright.ir.primitives import CHECKS
from opwright.runtime.counters import COUNTERS
from opwright.target import ANY_CUDA_GPU

HEADER = Path(__file__).with_suffix(".h")
# A misaligned vector or an overflowing index stops the process, as the first would on a GPU.
_FLAGS = "-std=c++17 -w -shared -fPIC -pipe -march=native -ffp-contract=off -fno-strict-aliasing".split()
_FLAGS += ["-fsanitize=alignment,signed-integer-overflow", "-fsanitize-undefined-trap-on-error"]


def _library(source, *flags):
    name = hashlib.sha256((HEADER.read_text() + source).encode()).hexdigest()
    path = Path(os.environ["OPWRIGHT_CACHE_DIR"], "emulated", f"{name}.so")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        command = ["g++", *_FLAGS, *flags, "-include", HEADER, "-x", "c++", "-", "-o", unfinished]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
        unfinished.rename(path)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL if flags else ctypes.RTLD_LOCAL)


@cache
def _scheduler():
    launch = _library("", "-DSCHEDULER", "-O2", "-U_FORTIFY_SOURCE").launch
    launch.argtypes = ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.c_bool
    return launch


class EmulatedGpu:
    index, target, blas_widens = 0, ANY_CUDA_GPU, frozenset()

    def __init__(self):
        self.launches = []

    def current_device(self):
        return 0

    def current_stream(self, index):
        return 0

    def allocator(self, shape, strides, dtype):
        """Poisoned, so that an element that no thread writes is seen."""
        poison = float("nan") if dtype.is_floating_point else 1
        return lambda: torch.empty_strided(shape, strides, dtype=dtype, device="cpu").fill_(poison)

    def function(self, source, name):
        """Whatever is run here must also be a cubin, for the oldest architecture and a recent one."""
        _scheduler()
        COUNTERS.compiles += 1
        for architecture in {75, 90}.intersection(nvrtc.architectures()):
            nvrtc.compile_with_log(source, f"sm_{architecture}")
        entry = _library(f'{source}\nextern "C" void entry(void **p) {{ call({name}, p); }}').entry
        errors = [error for error in CHECKS.values() if str(error) in source]
        return ctypes.cast(entry, ctypes.c_void_p), bool(re.search("__syncthreads|__shfl", source)), errors

    def launch(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        """With the limits that the driver API documents for every compute capability from 7.5."""
        assert 1 <= gx < 2**31 and (gy, gz, by, bz) == (1, 1, 1, 1) and 1 <= bx <= 1024 and not shared and not extra
        self.launches.append((gx, bx))
        entry, waits, errors = function
        status = _scheduler()(entry, gx, bx, parameters, waits)
        assert status != 2, "the threads of a block wait at different places"
        if status:
            raise type(errors[0])(*errors[0].args)
        return (0,)

    def launch_again(self, status, *arguments):
        raise AssertionError(status)


def emulate_on_the_host():
    back_end = Cuda(EmulatedGpu())
    launcher.back_end_for = lambda device: back_end
