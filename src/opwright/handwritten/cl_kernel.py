"""`CLKernel`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from opwright import host
from opwright.backends.opencl import drivers
from opwright.backends.opencl.devices import Device
from opwright.handwritten.buffers import device_for, with_buffers
from opwright.handwritten.building import DEFAULT_NAME, Built, build
from opwright.handwritten.launches import Launch, Shape, grid_of
from opwright.runtime.bounded_cache import BoundedCache
from opwright.torch_internals import hide_from_dynamo

_MOST_GRIDS = 1024


class CLKernel:
    """A kernel in OpenCL C. It is built, with the compiler's `options`, for each device that it first runs on.

    `name` chooses among the kernels of `source`, and is not needed if there is only one.
    """

    def __init__(self, source: str, name: str = DEFAULT_NAME, options: str | Sequence[str] = ()) -> None:
        if not isinstance(source, str):
            raise TypeError(f"CLKernel takes OpenCL C as a str, but got {type(source).__name__}. Read the file first.")
        if not isinstance(name, str):
            raise TypeError(f"name is that of a kernel in the source, but got {name!r}. Give the shapes to run().")
        self.source = source
        self.name = name
        self._options = tuple(host.split_arguments(options) if isinstance(options, str) else options)
        self._built: dict[Device, Built] = {}
        self._launches: BoundedCache[Any, Launch] = BoundedCache(_MOST_GRIDS)

    def __repr__(self) -> str:
        return f"<CLKernel {self.name}>"

    def __reduce__(self) -> Any:
        return CLKernel, (self.source, self.name, self._options)

    def run(self, *args: Any, global_shape: Shape, local_shape: Shape | None = None) -> None:
        """Launch one work-item for each point of `global_shape`.

        A pointer takes a tensor, on `ocl` or the CPU, and sees its elements in row-major order whatever its strides.
        A `__local` pointer takes a number of elements, and any other parameter a number.
        """
        if is_dynamo_compiling():
            return torch.compiler.disable(_run)(self, args, global_shape, local_shape)
        return _run(self, args, global_shape, local_shape)

    def _on(self, device: Device) -> Built:
        if device not in self._built:
            self._built[device] = build(device, self.source, self.name, self._options)
        return self._built[device]


def _run(kernel: CLKernel, args: Sequence[Any], global_shape: Shape, local_shape: Shape | None) -> None:
    """Not a method, so that the scan of an op's body does not follow it into the driver's objects."""
    grid: Any = global_shape, local_shape
    try:
        known = kernel._launches.get(grid)
    except TypeError:  # a list is no key
        known = kernel._launches.get(grid := repr(grid))
    if known is not None and known.repeat(args):
        return
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    built = kernel._on(device := device_for(tensors))
    values = _values(built.name, built, args)
    launch = Launch(built.name, device, built, *grid_of(built, global_shape, local_shape))
    if 0 in launch.items:
        return
    staged = with_buffers(device, built.parameters, values)
    launch.enqueue(args, values)
    if known is None and built.is_on_cpu:
        # PoCL links the kernel now, on a thread of its own, and aborts if Python changes the environment meanwhile.
        device.queue.finish()
    for copy, is_writable in staged:
        if is_writable:
            copy.write_back()
    kernel._launches.remember(grid, (known or launch) if staged else launch.repeatable_for(tensors))


hide_from_dynamo(_run.__code__)


def _values(name: str, built: Built, args: Sequence[Any]) -> list[Any]:
    """The arguments as the driver takes them, but for the tensors."""
    if len(args) != len(built.parameters):
        declaration = f"{name}({', '.join(map(str, built.parameters))})"
        raise TypeError(f"{declaration} takes {len(built.parameters)} arguments, but got {len(args)}.")
    values, local_bytes = list(args), 0
    for n, parameter in enumerate(built.parameters):
        if parameter.takes_tensor:
            parameter.check_tensor(args[n])
        elif parameter.space == "local":
            values[n] = drivers.bindings().LocalMemory(size := parameter.local_bytes(args[n]))
            local_bytes += size
        else:
            values[n] = parameter.packed(args[n])
    if local_bytes > built.free_local_bytes:
        raise ValueError(f"{name} asks for {local_bytes} bytes of local memory, and has {built.free_local_bytes}.")
    return values
