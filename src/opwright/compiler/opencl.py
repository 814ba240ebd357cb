"""Launching kernels on an OpenCL device."""

import struct
from collections.abc import Callable
from typing import Any

import torch

from opwright.codegen.c import program_text
from opwright.compiler.executable import CompiledKernel, Executable, Step
from opwright.compiler.numbers import number_fields
from opwright.compiler.script import Script
from opwright.ir.sizes import SizeValues
from opwright.runtime.opencl import devices, drivers, memory, programs, tensors
from opwright.runtime.opencl.targets import target_of


class OpenCL:
    def __init__(self, index: int) -> None:
        self._device = devices.device(index)
        self.target = target_of(self._device.handle)
        self._kernels: dict[str, Any] = {}
        self._unlaunched: set[str] = set()

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> Any:
        return tensors.allocator(shape, strides, dtype, self._device.index)

    def begin(self, script: Script, executable: Executable, launcher: Callable[[bool], Any]) -> None:
        """Most of the time to build a small program goes on the driver's headers, so new kernels share one."""
        new = {k.c.name: k.c for k in executable.kernels if isinstance(k, CompiledKernel)}
        new = {name: kernel for name, kernel in new.items() if name not in self._kernels}
        sources = {name: program_text([kernel], self.target) for name, kernel in new.items()}
        self._kernels |= programs.kernels(
            self._device, sources, lambda names: program_text([new[name] for name in names], self.target)
        )
        self._unlaunched |= new.keys()

    def call(self, script: Script, kernel: Step, values: SizeValues) -> None:
        assert isinstance(kernel, CompiledKernel)
        device, function, c = self._device, kernel.function, kernel.c
        groups = tasks = function.tasks.evaluate(values)
        if not self.target.groups:
            groups = min(self.target.cores, tasks // kernel.grain(values))
        buffers = script.name(memory.BUFFERS)
        script.add(*(f"p{slot} = t{slot}.data_ptr()" for slot in c.buffers))
        arguments = [f"{buffers}[p{slot} >> {memory.HANDLE_SHIFT}]" for slot in c.buffers]
        arguments += [script.name(device.status)] * c.has_status
        if function.scratch_bytes is not None:
            size = next(size for size, value in function.integers.items() if value is function.scratch_bytes)
            pool = memory.arena_of(device).pool(size.evaluate(values) * groups)
            script.add(f"scratch = {script.name(memory.Block)}({script.name(pool)})")
            arguments.append("scratch.buffer")
        codes, numbers = number_fields(script, kernel, values)
        numbers = [*(f"p{slot} & {memory.OFFSET_MASK}" for slot in c.buffers), *numbers]
        script.add(f"numbers = {script.name(struct.Struct(f'{len(c.buffers)}q{codes}').pack)}({', '.join(numbers)})")

        handle, enqueue = self._kernels[c.name], script.name(drivers.bindings().enqueue_nd_range_kernel)
        set_buffers, set_bytes = map(script.name, programs.argument_setters(handle))
        numbered = "".join(f"{position}, {argument}, " for position, argument in enumerate(arguments))
        shape = f"({groups * function.items},), ({function.items},)"
        script.add(
            f"with {script.name(device.lock)}:",
            f"    {set_buffers}(({numbered}))",
            f"    {set_bytes}({len(arguments)}, numbers)",
            f"    {enqueue}({script.name(device.queue)}, {script.name(handle)}, {shape})",
            *[f"    {script.name(device)}.unchecked = True"] * c.has_status,
        )
        if c.name in self._unlaunched:
            # PoCL links a kernel at its first launch, on another thread, and aborts if os.environ changes meanwhile.
            unlaunched = script.name(self._unlaunched)
            script.add(
                f"if {script.name(c.name)} in {unlaunched}: {script.name(self._wait_for)}({script.name(c.name)})"
            )

    def _wait_for(self, name: str) -> None:
        self._unlaunched.discard(name)
        self._device.queue.finish()
