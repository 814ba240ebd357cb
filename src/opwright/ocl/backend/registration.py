"""Telling PyTorch that the device exists, and mending what it assumes of a device that is written in C++."""

import inspect
import sys
import threading
from typing import Any

import torch

from opwright.backends.opencl import devices, memory
from opwright.errors import OpwrightError
from opwright.ocl.backend import device_module
from opwright.ocl.torch_internals import entry_point, private, replace

_DEVICE_TYPE = private("device_types").PrivateUse1


class _Interrupted(threading.local):
    error: BaseException | None = None


_INTERRUPTED = _Interrupted()


class _Hooks(private("hooks_base")):  # type: ignore[misc]
    # Claiming to be built would make `init_process_group()` look for a collective library of the device's own.
    def is_built(self) -> bool:
        return False

    def is_available(self) -> bool:
        return False

    def has_primary_context(self, index: int) -> bool:
        return True


class _Guard(private("guard_base")):  # type: ignore[misc]
    def type_(self) -> Any:
        # When a hook raises in backward, the engine calls this from a destructor with that exception still pending.
        # Left there, it would make this call fail too and abort the process. Any call into C brings it out.
        try:
            sys.getrecursionlimit()
        except SystemError as error:
            _INTERRUPTED.error = error.__cause__
        return _DEVICE_TYPE


def _run_backward(*args: Any, **kwargs: Any) -> Any:
    # The engine sizes its pool of device threads once, and for one device at most, so the caller's thread does it all.
    _INTERRUPTED.error = None
    try:
        with torch.autograd.set_multithreading_enabled(False):
            return private("run_backward")(*args, **kwargs)
    except BaseException:
        if _INTERRUPTED.error is None:
            raise
    try:
        raise _INTERRUPTED.error
    finally:
        _INTERRUPTED.error = None


def _format_values(tensor: torch.Tensor, indent: int) -> str:
    """Printing would otherwise compile a dozen kernels."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.device.type == "ocl"
    return private("format_values")(tensor.cpu() if is_plain else tensor, indent)


def _wait_for_open_device(index: int) -> None:
    if (opened := devices.OPENED.get(max(index, 0))) is not None:
        opened.synchronize()


def register_backend() -> None:
    if (taken := private("backend_name")()) != "privateuseone":
        raise OpwrightError(f"PyTorch has room for one added device, and {taken!r} has it. Import only one of the two.")
    private("set_up_backend")("ocl", device_module, _Hooks(), _Guard())
    for name in device_module.__all__:
        entry_point(inspect.unwrap(getattr(device_module, name)))
    replace("run_backward", _run_backward)
    replace("run_backward_in_graph", _run_backward)
    replace("format_values", _format_values)
    replace("accelerator_synchronize", _wait_for_open_device)
    replace("accelerator_has_allocator", device_module.is_initialized)
    replace("accelerator_empty_cache", memory.empty_cache)
    if hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache = torch.accelerator.memory.empty_host_cache = lambda: None
    replace("accelerator_statistics", device_module.memory_stats)
    replace("accelerator_reset_peaks", device_module.reset_peak_memory_stats)
    replace("accelerator_reset_totals", lambda index: None)
    replace("accelerator_memory", device_module.mem_get_info)
