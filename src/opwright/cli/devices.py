"""`opwright devices`."""

import importlib
import re
from argparse import ArgumentTypeError, Namespace

import torch

from opwright import config
from opwright.backends.cpu.detection import host_target
from opwright.backends.opencl import devices, drivers
from opwright.backends.selection import CUDA_NEEDS, has_back_end
from opwright.errors import OpwrightError


def command(options: Namespace) -> str:
    """List the devices that ops are compiled for."""
    target, threads = host_target(), torch.get_num_threads()
    gpus = (f"{_describe_gpu(n)}\n" for n in range(torch.cuda.device_count()))
    return (
        f"cpu  {target.cpu} ({target.triple}), {target.registers} vector registers of {8 * target.vector_bytes} bits, "
        f"{threads} thread{'s' * (threads != 1)}\n{''.join(gpus)}\n{_opencl()}\n\n"
        f"Compiled kernels are kept in {config.cache_directory()}"
    )


def _describe_gpu(index: int) -> str:
    lack = "" if has_back_end(torch.device("cuda", index)) else f": not available ({CUDA_NEEDS})"
    return f"cuda:{index}  {torch.cuda.get_device_name(index)}{lack}"


def _opencl() -> str:
    try:
        visible = drivers.visible()
    except OpwrightError as error:
        return f"ocl  not available: {error}"
    lines = ["OpenCL devices, by the number that OPWRIGHT_DEVICE takes:"]
    for number, one in enumerate(drivers.found()):
        handle, name = one.handle, f"ocl:{visible.index(one)}" if one in visible else "unused"
        lines.append(
            f"{number}  {name:6}  {one}: {one.kind}, {handle.max_compute_units} compute units, "
            f"{handle.global_mem_size / 2**30:.1f} GiB, {'with' if drivers.has_float64(handle) else 'no'} float64"
        )
    return "\n".join(lines)


def parse_device(text: str) -> torch.device:
    if text.lower() in ("cpu", "cpu:0"):
        return torch.device("cpu")
    named = re.fullmatch(r"(ocl|cuda)(?::([0-9]{1,2}))?", text.lower())
    kind, index = (named[1], int(named[2] or 0)) if named else (None, 0)
    if kind == "ocl":
        try:
            devices.device(index)
            importlib.import_module("opwright.ocl")
        except (OpwrightError, RuntimeError) as error:
            raise ArgumentTypeError(" ".join(str(error).split()).rstrip(".")) from None
    elif kind is None or index >= torch.cuda.device_count() or not has_back_end(torch.device(kind, index)):
        raise ArgumentTypeError(f"there is no back end for the device {text!r} here. `opwright devices` lists them")
    return torch.device(str(kind), index)
