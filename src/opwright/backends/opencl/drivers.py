"""Finding the OpenCL devices of this machine, and choosing among them."""

import re
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from opwright import config, host
from opwright.errors import OpwrightError

NO_BINDINGS = 'OpenCL needs pyopencl. Run `pip install "opwright[opencl]"`.'


@dataclass(frozen=True)
class Found:
    """A device as its driver describes it. Listing one opens no context."""

    handle: Any  # a cl.Device
    name: str
    platform: str
    version: str
    kind: str  # GPU, accelerator or CPU

    def __str__(self) -> str:
        return f"{self.name} ({self.platform} {self.version})"


def bindings() -> ModuleType:
    """pyopencl, which is optional and slow to import."""
    try:
        import pyopencl
    except ImportError as error:
        raise OpwrightError(f"{NO_BINDINGS} It needs a driver too. {host.opencl_driver_advice()}") from error
    return pyopencl


@cache
def found() -> tuple[Found, ...]:
    """Every device that can compile OpenCL C, the most promising first."""
    cl = bindings()
    devices = [
        Found(handle, handle.name.strip(), platform.name.strip(), handle.driver_version.strip(), _kind(handle))
        for platform in _or_none(cl.get_platforms)
        for handle in _or_none(platform.get_devices)
        if handle.available and handle.compiler_available
    ]
    return tuple(sorted(dict.fromkeys(devices), key=_rank))  # a driver that is registered twice lists each twice


@cache
def visible() -> tuple[Found, ...]:
    """The devices that are `ocl:0`, `ocl:1` and so on: those in OPWRIGHT_DEVICE, or the best one and its siblings."""
    if not (devices := found()):
        raise OpwrightError(f"no OpenCL device was found. {host.opencl_driver_advice()}")
    if wanted := config.opencl_devices():
        return tuple(dict.fromkeys(_matching(part, devices) for part in wanted))
    best = devices[0]
    return tuple(one for one in devices if one.handle.platform == best.handle.platform and one.kind == best.kind)


def has_ieee_division(device: Any) -> bool:
    return bool(device.single_fp_config & bindings().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


def has_float64(handle: Any) -> bool:
    """Kernels enable doubles by this extension's name."""
    return "cl_khr_fp64" in handle.extensions


def is_loaded() -> bool:
    """Whether the drivers have been started in this process, or in the one that it was forked from."""
    return found.cache_info().currsize > 0


def _or_none(query: Any) -> list[Any]:
    # Loaders and drivers report "none" as an error.
    try:
        return query()
    except bindings().Error:
        return []


def _kind(handle: Any) -> str:
    types = bindings().device_type
    return "CPU" if handle.type & types.CPU else "GPU" if handle.type & types.GPU else "accelerator"


def _rank(one: Found) -> tuple[Any, ...]:
    newest_first = [-int(number) for number in re.findall(r"\d+", one.version)[:2]]
    integrated = one.kind == "GPU" and bool(one.handle.host_unified_memory)
    # Mesa's CPU device and the Oclgrind simulator are far slower than a driver that was written for CPUs.
    emulated = one.kind == "CPU" and one.platform in ("rusticl", "Oclgrind")
    return ("GPU", "accelerator", "CPU").index(one.kind), emulated, integrated, one.platform, newest_first


def _matching(wanted: str, devices: tuple[Found, ...]) -> Found:
    for number, one in enumerate(devices):
        if wanted == str(number) if wanted.isdecimal() else wanted.lower() in f"{one} {one.kind}".lower():
            return one
    listed = "".join(f"\n  {number}: {one}" for number, one in enumerate(devices))
    raise OpwrightError(f"OPWRIGHT_DEVICE={wanted} matches no device. Give a number or part of a name:{listed}")
