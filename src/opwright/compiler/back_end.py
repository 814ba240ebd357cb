"""What a launcher needs from a kind of device."""

import os
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

import torch

from opwright.compiler.script import Script
from opwright.ir.sizes import SizeValues
from opwright.runtime.cuda import Gpu, can_compile_for
from opwright.schedule.target import Target

if TYPE_CHECKING:
    from opwright.compiler.executable import Executable, Step

# From a shape, strides and a dtype to a function that gives an uninitialised tensor.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Callable[[], torch.Tensor]]

CUDA_NEEDS = "it needs opwright[cuda], a GPU that NVRTC supports, and OPWRIGHT_CUDA=1"


class BackEnd(Protocol):
    """It writes lines of a launcher, in which the floats are `floats` and the tensor in slot 3 is `t3`."""

    target: Target

    @property
    def allocator(self) -> Allocator: ...

    def begin(self, script: Script, executable: "Executable", launcher: Callable[[bool], Any]) -> None:
        """`launcher(is_aligned)` gives this launcher, or one for inputs that do not start at a multiple of 16 bytes."""

    def call(self, script: Script, kernel: "Step", values: SizeValues) -> None: ...


def has_back_end(device: torch.device) -> bool:
    if device.type == "cuda":
        return os.environ.get("OPWRIGHT_CUDA") == "1" and can_compile_for(device.index)
    return device.type in ("cpu", "ocl")


@cache
def back_end_for(device: torch.device) -> BackEnd:
    if device.type == "ocl":
        from opwright.compiler.opencl import OpenCL

        return OpenCL(device.index or 0)
    if device.type == "cuda":
        from opwright.compiler.cuda import Cuda

        return Cuda(Gpu(torch.cuda.current_device() if device.index is None else device.index))
    from opwright.compiler.cpu import Cpu

    return Cpu()
