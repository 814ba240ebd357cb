"""An open OpenCL device: its queue, its random state, and the errors that its kernels report."""

import atexit
import ctypes
import os
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from opwright import config, host
from opwright.backends.opencl import drivers
from opwright.ir.primitives import CHECKS

FORKED = (
    "OpenCL cannot be used in a process that was forked after its parent used it. "
    "Start workers with multiprocessing's 'spawn' method, or keep their tensors on the CPU."
)


@dataclass(eq=False)
class Device:
    index: int
    handle: Any  # a cl.Device
    context: Any
    queue: Any  # in order, so a buffer may be handed out again while kernels that use it are still queued
    status: Any  # one int32: zero, or the position in CHECKS, from one, of a check that failed
    generator: torch.Generator  # kernels' seeds are drawn from it
    lock: threading.Lock = field(default_factory=threading.Lock)  # held from setting arguments until the enqueue
    unchecked: bool = False  # a kernel that may set the status has been queued since it was last read

    @property
    def has_float64(self) -> bool:
        return drivers.has_float64(self.handle)

    def synchronize(self) -> None:
        """Wait for all queued work, and raise the error of any check that failed in it."""
        refuse_after_fork()
        self.queue.finish()
        self.raise_failed_check()

    def raise_failed_check(self) -> None:
        if not self.unchecked:
            return
        cl, status = drivers.bindings(), np.zeros(1, np.int32)
        with self.lock:
            self.unchecked = False
            cl.enqueue_copy(self.queue, status, self.status)
            if status[0]:
                cl.enqueue_copy(self.queue, self.status, np.zeros(1, np.int32))
        if status[0]:
            error = list(CHECKS.values())[status[0] - 1]
            raise type(error)(*error.args)


@dataclass
class _Process:
    forked: bool = False
    seed: int = torch.default_generator.initial_seed()  # for devices that are opened later


OPENED: dict[int, Device] = {}
_PROCESS = _Process()
_OPENING = threading.Lock()


def device(index: int = 0) -> Device:
    """The device that PyTorch calls `ocl:index`."""
    if index not in OPENED:
        refuse_after_fork()
        with _OPENING:
            if index not in OPENED:
                OPENED[index] = _open(index)
    return OPENED[index]


def seed_all(seed: int) -> None:
    """Seed every device without opening any."""
    _PROCESS.seed = seed
    for opened in OPENED.values():
        opened.generator.manual_seed(seed)


def is_forked() -> bool:
    return _PROCESS.forked


def refuse_after_fork() -> None:
    if _PROCESS.forked:
        raise RuntimeError(FORKED)


def abandon(value: object) -> None:
    """Never destroy `value`. In a forked child, releasing a driver's object may wait for a thread that is gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _open(index: int) -> Device:
    cl, visible = drivers.bindings(), drivers.visible()
    if not 0 <= index < len(visible):
        raise RuntimeError(
            f"there is no device ocl:{index}; the last is ocl:{len(visible) - 1}. "
            "`opwright devices` lists them, and OPWRIGHT_DEVICE chooses."
        )
    handle = visible[index].handle
    _configure_pocl()
    context = cl.Context([handle])
    status = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=np.zeros(1, np.int32))
    generator = torch.Generator().manual_seed(_PROCESS.seed)
    return Device(index, handle, context, cl.CommandQueue(context), status, generator)


def _configure_pocl() -> None:
    # It compiles a kernel once for its binary, and unless told otherwise once more for the shape of its first launch.
    settings = {"POCL_WORK_GROUP_SPECIALIZATION": "0"}
    if config.opencl_schedules() is config.Schedules.GPU:
        # With its vectoriser, PoCL 3.1 mixes up conditions that are kept across a barrier. CPU schedules have none.
        settings["POCL_WORK_GROUP_METHOD"] = "loops"
    for name, value in settings.items():
        if name not in os.environ:
            os.putenv(name, value)


def _drain() -> None:
    # A driver's threads must not still be compiling or running while its library is unloaded.
    for opened in OPENED.values():
        opened.queue.finish()


def _forget_in_child() -> None:
    _PROCESS.forked = drivers.is_loaded() or _OPENING.locked()
    for opened in OPENED.values():
        abandon(opened)
        if opened.lock.locked():
            opened.lock.release()
    OPENED.clear()


atexit.register(_drain)
host.at_fork(after_in_child=_forget_in_child)
