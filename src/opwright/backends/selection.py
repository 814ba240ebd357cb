"""The back end for each device."""

from functools import cache

import torch

from opwright.backends.cuda import readiness
from opwright.backends.cuda.driver import Gpu
from opwright.backends.interface import BackEnd
from opwright.backends.verdicts import Subject


def has_back_end(device: torch.device) -> bool:
    if device.type == "cuda":
        return readiness.obstacle(device.index) is None
    return device.type in ("cpu", "ocl")


def why_not(device: torch.device) -> str:
    """For a device without a back end: what to do about it, in brackets after a space, or else nothing."""
    return f" ({readiness.obstacle(device.index)})" if device.type == "cuda" else ""


def subject_of(device: torch.device) -> Subject:
    """What the self-test's verdict on a device with a back end is kept under."""
    if device.type == "ocl":
        from opwright.backends.opencl import devices, targets

        return targets.subject(devices.device(device.index or 0).handle)
    if device.type == "cuda":
        return readiness.subject(torch.cuda.current_device() if device.index is None else device.index)
    from opwright.backends.cpu import detection

    return detection.subject()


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
