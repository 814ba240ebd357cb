"""`CLKernel`."""

import math
import operator
import shlex
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from opwright.errors import OpwrightError
from opwright.handwritten.buffers import Staged, device_for, own_buffer
from opwright.handwritten.building import Built, build
from opwright.ops.kernel_pair import memory_of
from opwright.runtime.counters import COUNTERS
from opwright.runtime.opencl import drivers
from opwright.runtime.opencl.devices import Device
from opwright.torch_internals import hide_from_dynamo

Shape = int | Sequence[int]
_MOST_GRIDS = 1024


class CLKernel:
    """A kernel in OpenCL C. It is built, with the compiler's `options`, for each device that it first runs on."""

    def __init__(self, source: str, name: str = "impl", options: str | Sequence[str] = ()) -> None:
        if not isinstance(source, str):
            raise TypeError(f"CLKernel takes OpenCL C as a str, but got {type(source).__name__}. Read the file first.")
        self.source = source
        self.name = name
        self._options = tuple(shlex.split(options) if isinstance(options, str) else options)
        self._built: dict[Device, Built] = {}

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
            return torch.compiler.disable(self._run)(args, global_shape, local_shape)
        return self._run(args, global_shape, local_shape)

    def _on(self, device: Device) -> Built:
        if device not in self._built:
            self._built[device] = build(device, self.source, self.name, self._options)
        return self._built[device]

    def _run(self, args: Sequence[Any], global_shape: Shape, local_shape: Shape | None) -> None:
        cl, device = drivers.bindings(), device_for([arg for arg in args if isinstance(arg, torch.Tensor)])
        built = self._on(device)
        if len(args) != len(built.parameters):
            declaration = f"{self.name}({', '.join(map(str, built.parameters))})"
            raise TypeError(f"{declaration} takes {len(built.parameters)} arguments, but got {len(args)}.")
        values, local_bytes = list(args), 0
        for n, parameter in enumerate(built.parameters):
            if parameter.takes_tensor:
                parameter.check_tensor(args[n])
            elif parameter.space == "local":
                values[n] = cl.LocalMemory(size := parameter.local_bytes(args[n]))
                local_bytes += size
            else:
                values[n] = parameter.packed(args[n])
        if local_bytes > built.free_local_bytes:
            raise ValueError(
                f"{self.name} needs {local_bytes - built.free_local_bytes} bytes of local memory too many."
            )
        items, group = _grid(built, global_shape, local_shape)
        if 0 in items:
            return
        staged = _with_buffers(device, built, values)
        try:
            with device.lock:
                for n, value in enumerate(values):
                    built.kernel.set_arg(n, value)
                cl.enqueue_nd_range_kernel(device.queue, built.kernel, items, group)
        except cl.Error as error:
            raise OpwrightError(f"the OpenCL driver refused to launch {self.name}: {error}") from None
        COUNTERS.launches += 1
        if built.is_on_cpu and (grid := (group, max(items).bit_length() if group else items)) not in built.launched:
            # PoCL now links it on a thread of its own, and aborts if Python changes the environment meanwhile.
            device.queue.finish()
            if len(built.launched) >= _MOST_GRIDS:
                built.launched.clear()
            built.launched.add(grid)
        for copy, is_writable in staged:
            if is_writable:
                copy.write_back()
        for parameter, tensor in zip(built.parameters, args, strict=True):
            if parameter.is_assigned and parameter.takes_tensor:
                torch.autograd.graph.increment_version(tensor)


hide_from_dynamo(CLKernel._run.__code__)


def _with_buffers(device: Device, built: Built, values: list[Any]) -> list[tuple[Staged, bool]]:
    """Put buffers in place of the tensors. Returns the copies that were made, and whether each may be written."""
    copies: dict[Any, Staged] = {}
    writable: dict[Any, torch.Tensor] = {}
    for n, parameter in enumerate(built.parameters):
        if parameter.takes_tensor:
            key = tensor = values[n]
            values[n] = own_buffer(tensor)
            if values[n] is None:  # a tensor that is given twice is still one buffer
                key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj()
                values[n] = (copies.get(key) or copies.setdefault(key, Staged(device, tensor))).buffer
            if not parameter.is_const:
                writable[n if key is tensor else key] = tensor
    for key, copy in copies.items():
        if key in writable and sum(memory_of(other) == memory_of(copy.tensor) for other in writable.values()) > 1:
            copy.watch()
    return [(copy, key in writable) for key, copy in copies.items()]


def _grid(built: Built, global_shape: Shape, local_shape: Shape | None) -> tuple[tuple[int, ...], Any]:
    items = _sizes("global_shape", global_shape, 0)
    if local_shape is None:
        if built.required_group is None:
            return items, None
        local_shape = built.required_group[: len(items)]
    group = _sizes("local_shape", local_shape, 1)
    if len(group) != len(items) or any(map(operator.mod, items, group)):
        raise ValueError(
            f"local_shape {group} does not divide global_shape {items}. Round that up, and test the index."
        )
    if math.prod(group) > built.largest_group or any(map(operator.gt, group, built.group_limits)):
        raise ValueError(
            f"local_shape {group} is too large: this kernel and device allow {built.largest_group} work-items in a "
            f"group, and at most {built.group_limits} along the axes."
        )
    return items, group


def _sizes(name: str, shape: Any, least: int) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    except TypeError:
        raise TypeError(f"{name} takes whole numbers, as in {name}=(n,), but got {shape!r}.") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < least or math.prod(sizes) >> 62:
        raise ValueError(f"{name} takes one to three sizes of at least {least}, but got {sizes}.")
    return sizes
