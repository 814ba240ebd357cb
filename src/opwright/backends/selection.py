"""The back end for each device."""

from functools import cache

import torch

from opwright import config
from opwright.backends.cuda.driver import Gpu, can_compile_for
from opwright.backends.interface import BackEnd

CUDA_NEEDS = "it needs opwright[cuda], a GPU that NVRTC supports, and OPWRIGHT_CUDA=1"


def has_back_end(device: torch.device) -> bool:
    if device.type == "cuda":
        return config.uses_cuda() and can_compile_for(device.index)
    return device.type in ("cpu", "ocl")


@cache
def back_end_for(device: torch.device) -> BackEnd:
    if device.type == "ocl":
        from opwright.backends.opencl.launch import OpenCL

        return OpenCL(device.index or 0)
    if device.type == "cuda":
        from opwright.backends.cuda.launch import Cuda

        return Cuda(Gpu(torch.cuda.current_device() if device.index is None else device.index))
    from opwright.backends.cpu.launch import Cpu

    return Cpu()
