"""Launching kernels on an OpenCL device."""

import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from opwright.backends.interface import AddressIn, BackEnd, Invoke
from opwright.backends.numbers import c_kernel, number_fields
from opwright.backends.opencl import devices, drivers, memory, programs, tensors
from opwright.backends.opencl.packing import Enqueue, with_packed_arguments
from opwright.backends.opencl.targets import target_of
from opwright.codegen.c.abi import program_text
from opwright.errors import OpwrightError
from opwright.ir.sizes import SizeValues
from opwright.runtime.launch_plan import KernelLaunch
from opwright.target import Target


class OpenCL(BackEnd):
    def __init__(self, index: int) -> None:
        self._device = devices.device(index)
        self.target = target_of(self._device.handle)
        self._kernels: dict[str, Any] = {}
        self._unlaunched: set[str] = set()

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> Any:
        return tensors.allocator(shape, strides, dtype, self._device.index)

    def fitted(self, target: Target, kernels_for: Callable[[Target], Sequence[KernelLaunch]]) -> Target:
        """A kernel's own limit on work-items follows from the registers that it needs, so it is known once built."""
        while groups := target.work_groups:
            self._load(kernels := kernels_for(target))
            limits = [programs.most_items(self._device, self._kernels[c_kernel(kernel).name]) for kernel in kernels]
            exceeded = [limit for kernel, limit in zip(kernels, limits, strict=True) if limit < kernel.items]
            if not exceeded:
                break
            if not 0 < (most := min(exceeded)) < groups.items:
                raise OpwrightError(
                    f"{target.cpu} allows {most} work-items in a kernel's group, and no schedule has so few. "
                    "Split the op into smaller ones."
                )
            target = replace(target, work_groups=replace(groups, items=1 << (most.bit_length() - 1)))
        return target

    def bind(self, kernels: Sequence[KernelLaunch], values: SizeValues) -> list[Invoke]:
        self._load(kernels)
        return [self._bound(kernel, values) for kernel in kernels]

    def _load(self, kernels: Sequence[KernelLaunch]) -> None:
        """Most of the time to build a small program goes on the driver's headers, so new kernels share one."""
        new = {code.name: code for code in map(c_kernel, kernels) if code.name not in self._kernels}
        sources = {name: program_text([code], self.target) for name, code in new.items()}
        self._kernels |= programs.kernels(
            self._device, sources, lambda names: program_text([new[name] for name in names], self.target)
        )
        self._unlaunched |= new.keys()

    def _bound(self, kernel: KernelLaunch, values: SizeValues) -> Invoke:
        device, code = self._device, c_kernel(kernel)
        groups = tasks = kernel.tasks.evaluate(values)
        if not self.target.work_groups:
            groups = min(self.target.cores, tasks // kernel.grain(values))
        handles = [Invoke(operator.rshift, AddressIn(slot), memory.HANDLE_SHIFT) for slot in code.buffers]
        buffers = [Invoke(operator.getitem, memory.BUFFERS, handle) for handle in handles]
        buffers += [device.status] * code.has_status
        numbered = [item for pair in enumerate(buffers) for item in pair]
        offsets = [Invoke(operator.and_, AddressIn(slot), memory.OFFSET_MASK) for slot in code.buffers]
        codes, numbers = number_fields(kernel, values)
        pack = struct.Struct(f"{len(code.buffers) + len(code.packed)}q{codes}").pack
        enqueue = self._enqueuer(kernel, groups)
        if kernel.scratch_bytes is not None:
            enqueue = _with_scratch(
                enqueue, memory.arena_of(device).pool(kernel.scratch_bytes.evaluate(values) * groups), len(buffers)
            )
        if not code.has_numbers_in_buffer:
            return Invoke(enqueue, numbered, Invoke(pack, *offsets, *numbers))
        position = len(buffers) + (kernel.scratch_bytes is not None)
        launch, places = with_packed_arguments(enqueue, device, kernel, values, position)
        return Invoke(launch, numbered, Invoke(pack, *offsets, *places, *numbers), list(map(AddressIn, code.packed)))

    def _enqueuer(self, kernel: KernelLaunch, groups: int) -> Enqueue:
        device, code, unlaunched = self._device, c_kernel(kernel), self._unlaunched
        name, has_status, handle, lock = code.name, code.has_status, self._kernels[code.name], device.lock
        set_buffers, set_bytes = programs.argument_setters(handle)
        shape = (groups * kernel.items,), (kernel.items,)
        submit = partial(drivers.bindings().enqueue_nd_range_kernel, device.queue, handle, *shape)

        def enqueue(numbered: tuple[Any, ...], numbers: bytes | None) -> None:
            with lock:
                set_buffers(numbered)
                if numbers:
                    set_bytes(len(numbered) >> 1, numbers)
                submit()
                if has_status:
                    device.unchecked = True
            if name in unlaunched:
                # PoCL links a kernel at its first launch, on another thread, and aborts if os.environ then changes.
                unlaunched.discard(name)
                device.queue.finish()

        return enqueue


def _with_scratch(enqueue: Enqueue, pool: memory.Pool, position: int) -> Enqueue:
    def launch(numbered: tuple[Any, ...], numbers: bytes | None) -> None:
        scratch = memory.Block(pool)
        enqueue((*numbered, position, scratch.buffer), numbers)

    return launch
