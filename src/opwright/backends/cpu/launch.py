"""Launching kernels on the CPU."""

import struct
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from opwright.backends.cpu import detection, jit, memory
from opwright.backends.interface import AddressIn, BackEnd, FloatIn, Invoke
from opwright.codegen.llvm.abi import NO_STORAGE, OUT_OF_MEMORY
from opwright.errors import FREED_STORAGE
from opwright.ir.primitives import CHECKS
from opwright.ir.sizes import SizeValues
from opwright.runtime.launch_plan import KernelLaunch


class Cpu(BackEnd):
    def __init__(self) -> None:
        self.target = detection.launching_target()

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> Any:
        return memory.allocator(shape, strides, dtype)

    def bind(self, kernels: Sequence[KernelLaunch], values: SizeValues) -> list[Invoke]:
        return [self._bound(kernel, values) for kernel in kernels]

    def fail(self, status: int) -> NoReturn:
        if status == OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(
                "an op could not allocate its scratch memory. Use smaller inputs or fewer threads."
            )
        if status == NO_STORAGE:
            raise RuntimeError(FREED_STORAGE)
        error = list(CHECKS.values())[status - 1]
        raise type(error)(*error.args)

    def _bound(self, kernel: KernelLaunch, values: SizeValues) -> Invoke:
        assert isinstance(kernel.code, str)
        integers = [*(integer.evaluate(values) for integer in (*kernel.integers, kernel.tasks)), kernel.grain(values)]
        sizes = struct.pack(f"{len(integers)}q", *integers)
        pack = struct.Struct(f"{len(kernel.buffers)}P{len(kernel.scalars)}d{len(sizes)}s").pack
        floats = [FloatIn(scalar.fields[0]) for scalar in kernel.scalars]
        arguments = Invoke(pack, *map(AddressIn, kernel.buffers), *floats, sizes)
        return Invoke(jit.load_kernel(kernel.code, self.target), arguments)
