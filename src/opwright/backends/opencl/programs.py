"""Building OpenCL C, with the drivers' binaries kept in the disk cache."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright.backends.opencl import drivers
from opwright.backends.opencl.devices import Device, refuse_after_fork
from opwright.backends.opencl.wheel import name_the_cpu
from opwright.errors import OpwrightError
from opwright.runtime import disk_cache
from opwright.runtime.counters import COUNTERS


class BuildError(OpwrightError):
    """The driver refused a program."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(f"{message}\n{log}".strip())
        self.log = log


def build(device: Device, source: str, options: Sequence[str] = ()) -> Any:
    """A `pyopencl.Program`."""
    key = _key(device, source, options)
    program = _from_disk(device, key, options)
    if program is None:
        program = _compile(device, source, options)
        COUNTERS.compiles += 1
        disk_cache.save(key, program.binaries[0])
    return program


def kernels(device: Device, sources: Mapping[str, str], together: Callable[[list[str]], str]) -> dict[str, Any]:
    """Generated kernels by name. Those that are not on disk are built as the one program that `together` gives."""
    cl = drivers.bindings()
    options = ["-w", "-cl-std=CL1.2"]
    if drivers.has_ieee_division(device.handle):
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    keys = {name: _key(device, source, options) for name, source in sources.items()}
    found = {name: _from_disk(device, key, options) for name, key in keys.items()}
    if missing := [name for name, program in found.items() if program is None]:
        program = _compile(device, together(missing), options)
        COUNTERS.compiles += len(missing)
        (binary,) = program.binaries
        for name in missing:
            found[name] = program
            disk_cache.save(keys[name], binary)
    return {name: cl.Kernel(program, name) for name, program in found.items()}


def most_items(device: Device, kernel: Any) -> int:
    """The largest work-group that this kernel can be launched in."""
    return kernel.get_work_group_info(drivers.bindings().kernel_work_group_info.WORK_GROUP_SIZE, device.handle)


def argument_setters(kernel: Any) -> tuple[Callable[..., None], Callable[..., None]]:
    """For a flat tuple of positions and buffers, and for one position and its bytes.

    pyopencl's public `set_arg` tries each kind of argument in turn, which takes longer than the launch.
    """

    def one_by_one(flat: tuple[Any, ...]) -> None:
        for position, buffer in zip(flat[::2], flat[1::2], strict=True):
            kernel.set_arg(position, buffer)

    return getattr(kernel, "_set_arg_multi", one_by_one), getattr(kernel, "_set_arg_buf", kernel.set_arg)


def _key(device: Device, source: str, options: Sequence[str]) -> str:
    handle = device.handle
    driver = handle.platform.version, handle.name, handle.version, handle.driver_version, name_the_cpu(handle)
    return disk_cache.key_of(source, *options, *driver, str(handle.native_vector_width_float))


def _from_disk(device: Device, key: str, options: Sequence[str]) -> Any:
    refuse_after_fork()
    cl, binary = drivers.bindings(), disk_cache.load(key)
    if not binary:
        return None
    try:
        program = _built(cl.Program(device.context, [device.handle], [binary]), options)
    except cl.Error:  # the driver has changed without saying so
        return None
    COUNTERS.disk_hits += 1
    return program


def _compile(device: Device, source: str, options: Sequence[str]) -> Any:
    cl = drivers.bindings()
    program = cl.Program(device.context, source)
    try:
        return _built(program, options)
    except cl.Error as error:
        log = program.get_build_info(device.handle, cl.program_build_info.LOG).strip() or str(error)
        raise BuildError(f"{device.handle.name} could not build a kernel.", log) from None


def _built(program: Any, options: Sequence[str]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pyopencl warns of any text in the log, and of its own cache being passed over
        program.get_info(drivers.bindings().program_info.NUM_DEVICES)  # makes the program, which turns that cache off
        return program.build(list(options))
