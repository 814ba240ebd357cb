"""Launching a user's kernel on one grid, and doing so again with few checks."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.backends.opencl import drivers
from opwright.backends.opencl.devices import Device
from opwright.backends.opencl.memory import BUFFERS, HANDLE_SHIFT, OFFSET_MASK
from opwright.backends.opencl.programs import argument_setters
from opwright.errors import OpwrightError
from opwright.handwritten.building import Built
from opwright.runtime.counters import COUNTERS
from opwright.torch_internals import exact_check

Shape = int | Sequence[int]


class Launch:
    def __init__(self, name: str, device: Device, built: Built, items: tuple[int, ...], group: Any) -> None:
        self.items = items
        self._name = name
        self._device = device
        self._kernel = built.kernel
        self._group = group
        self._cl = drivers.bindings()
        self._set_buffers, self._set_bytes = argument_setters(built.kernel)
        parameters = list(enumerate(built.parameters))
        self._count = len(parameters)
        self._pointers = [n for n, parameter in parameters if parameter.takes_tensor]
        self._assigned = [n for n, parameter in parameters if parameter.takes_tensor and parameter.is_assigned]
        self._numbers = [(n, parameter.packed) for n, parameter in parameters if parameter.space == "private"]
        self._locals = [n for n, parameter in parameters if parameter.space == "local"]
        self._is_like: Callable[..., bool] | None = None
        self._local_memory: list[tuple[int, Any, Any]] = []

    def repeatable_for(self, tensors: Sequence[torch.Tensor]) -> "Launch":
        """These tensors needed no copies, and so will others like them that begin where their buffers do."""
        self._is_like = exact_check(tensors) if tensors else None
        return self

    def repeat(self, args: Sequence[Any]) -> bool:
        """False, with nothing done, unless the arguments are like those of the first launch."""
        if self._is_like is None or len(args) != self._count or not self._is_like(*[args[n] for n in self._pointers]):
            return False
        values = list(args)
        for n in self._pointers:
            address = args[n].data_ptr()
            if not address or address & OFFSET_MASK:
                return False
            values[n] = BUFFERS[address >> HANDLE_SHIFT]
        for n, count, memory in self._local_memory:
            if type(args[n]) is not type(count) or args[n] != count:
                return False
            values[n] = memory
        for n, packed in self._numbers:
            values[n] = packed(args[n])
        self.enqueue(args, values)
        return True

    def enqueue(self, args: Sequence[Any], values: Sequence[Any]) -> None:
        """`values` are the arguments as the driver takes them."""
        try:
            with self._device.lock:
                self._set_buffers(tuple([item for n in self._pointers for item in (n, values[n])]))
                for n, _ in self._numbers:
                    self._set_bytes(n, values[n])
                for n in self._locals:
                    self._kernel.set_arg(n, values[n])
                self._cl.enqueue_nd_range_kernel(self._device.queue, self._kernel, self.items, self._group)
        except self._cl.Error as error:
            raise OpwrightError(f"the OpenCL driver refused to launch {self._name}: {error}") from None
        COUNTERS.launches += 1
        if self._locals:
            self._local_memory = [(n, args[n], values[n]) for n in self._locals]
        torch.autograd.graph.increment_version([args[n] for n in self._assigned])


def grid_of(built: Built, global_shape: Shape, local_shape: Shape | None) -> tuple[tuple[int, ...], Any]:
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
