"""Launching kernels on the CPU."""

import struct
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from opwright.codegen.llvm import NO_STORAGE, OUT_OF_MEMORY
from opwright.compiler.executable import CompiledKernel, Executable, Step
from opwright.compiler.script import Script
from opwright.errors import FREED_STORAGE
from opwright.ir.primitives import CHECKS
from opwright.ir.sizes import SizeValues
from opwright.runtime import cpu
from opwright.runtime.memory import allocator


class Cpu:
    allocator = staticmethod(allocator)

    def __init__(self) -> None:
        self.target = cpu.host_target()

    def begin(self, script: Script, executable: Executable, launcher: Callable[[bool], Any]) -> None:
        pass

    def call(self, script: Script, kernel: Step, values: SizeValues) -> None:
        assert isinstance(kernel, CompiledKernel)
        function = kernel.function
        if kernel.loaded is None:
            kernel.loaded = cpu.load_kernel(kernel.source, self.target)
        tasks = function.tasks.evaluate(values)
        integers = [*(integer.evaluate(values) for integer in function.integers), tasks, kernel.grain(values)]
        sizes = struct.pack(f"{len(integers)}q", *integers)
        pack = struct.Struct(f"{len(function.buffers)}P{len(function.scalars)}d{len(sizes)}s").pack
        arguments = [f"t{slot}.data_ptr()" for slot in function.buffers]
        arguments += [f"floats[{scalar.fields[0]}]" for scalar in function.scalars]
        packed = f"{script.name(pack)}({', '.join(arguments)}, {script.name(sizes)})"
        script.add(f"if status := {script.name(kernel.loaded)}({packed}): {script.name(_fail)}(status)")


def _fail(status: int) -> NoReturn:
    if status == OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(
            "an op could not allocate its scratch memory. Use smaller inputs or fewer threads."
        )
    if status == NO_STORAGE:
        raise RuntimeError(FREED_STORAGE)
    error = list(CHECKS.values())[status - 1]
    raise type(error)(*error.args)
