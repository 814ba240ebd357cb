"""`opwright devices`."""

import importlib
import re
from argparse import ArgumentTypeError, Namespace

import torch

from opwright import config
from opwright.backends.cpu.detection import host_target, launching_target
from opwright.backends.opencl import devices, drivers
from opwright.backends.selection import has_back_end, why_not
from opwright.errors import OpwrightError


def command(options: Namespace) -> str:
    """List the devices that ops are compiled for."""
    target, threads = host_target(), torch.get_num_threads()
    gpus = (f"{_describe_gpu(n)}\n" for n in range(torch.cuda.device_count()))
    return (
        f"cpu  {target.cpu} ({target.triple}), {target.registers} vector registers of {8 * target.vector_bytes} bits, "
        f"{threads} thread{'s' * (threads != 1)}\n{_instructions()}{''.join(gpus)}\n{_opencl()}\n\n"
        f"Compiled kernels are kept in {config.cache_directory()}"
    )


def _instructions() -> str:
    has, may_launch = host_target().matrix_instructions, launching_target().matrix_instructions
    kinds = {"matrix instructions": may_launch, "off until `opwright selftest` has passed them": has - may_launch}
    return "".join(f"     {title}: {', '.join(sorted(map(str, own)))}\n" for title, own in kinds.items() if own)


def _describe_gpu(index: int) -> str:
    device = torch.device("cuda", index)
    lack = "" if has_back_end(device) else f": not available{why_not(device)}"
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


def device_name(text: str) -> str:
    """Such as `cuda:0`. No driver is asked whether it is there."""
    named = re.fullmatch(r"cpu(?::0)?|(ocl|cuda)(?::([0-9]{1,2}))?", text.lower())
    if named is None:
        raise _no_back_end(text)
    return f"{named[1]}:{int(named[2] or 0)}" if named[1] else "cpu"


def parse_device(text: str) -> torch.device:
    name = device_name(text)
    if name.startswith("ocl:"):
        try:
            devices.device(int(name.removeprefix("ocl:")))
            importlib.import_module("opwright.ocl")
        except (OpwrightError, RuntimeError) as error:
            raise ArgumentTypeError(" ".join(str(error).split()).rstrip(".")) from None
    if not has_back_end(device := torch.device(name)):
        raise _no_back_end(text, why_not(device))
    return device


def _no_back_end(text: str, why: str = "") -> ArgumentTypeError:
    return ArgumentTypeError(f"there is no back end for the device {text!r} here{why}. `opwright devices` lists them")
