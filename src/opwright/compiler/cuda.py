"""Launching kernels on an NVIDIA GPU."""

import ctypes
import struct
import threading
from collections.abc import Callable, Set
from typing import Any, NoReturn

import torch

from opwright.compiler.executable import CompiledKernel, Executable
from opwright.compiler.numbers import number_fields
from opwright.compiler.script import Script
from opwright.errors import FREED_STORAGE, OpwrightError
from opwright.ir.sizes import SizeValues
from opwright.runtime.cuda import MOST_GROUPS, MOST_PARAMETER_BYTES, Gpu
from opwright.schedule.products import Matrices, Product


class Cuda:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.target = gpu.target
        self.allocator = gpu.allocator
        self._functions: dict[str, Any] = {}

    def begin(self, script: Script, executable: Executable, launcher: Callable[[bool], Any]) -> None:
        gpu, name, count = self._gpu, script.name, len(executable.program.inputs)
        arguments = ", ".join(script.parameters)

        def on_own_device(*given: Any) -> Any:
            with torch.cuda.device(gpu.index):
                return launcher(True)(*given)

        script.add(f"if {name(gpu.current_device)}() != {gpu.index}: return {name(on_own_device)}({arguments})")
        kernels = [kernel for kernel in executable.kernels if isinstance(kernel, CompiledKernel)]
        inputs = sorted({slot for kernel in kernels for slot in kernel.c.buffers if slot < count})
        script.add(*(f"p{slot} = t{slot}.data_ptr() or {name(_refuse_freed)}()" for slot in inputs))
        if wide := [slot for slot in inputs if any(k.schedule.aligned and slot in k.c.buffers for k in kernels)]:
            low_bits = f"({' | '.join(f'p{slot}' for slot in wide)}) & 15"
            script.add(f"if {low_bits}: return {name(launcher)}(False)({arguments})")
        script.add(f"stream = {name(gpu.current_stream)}({gpu.index})")

    def call(self, script: Script, kernel: CompiledKernel | Product, values: SizeValues) -> None:
        if isinstance(kernel, Product):
            multiply = _multiplier(kernel, values, self._gpu.blas_widens)
            script.add(f"{script.name(multiply)}({', '.join(f't{m.buffer.slot}' for m in kernel)})")
            return
        gpu, name, c = self._gpu, script.name, kernel.c
        codes, numbers = number_fields(script, kernel, values)
        layout, groups = struct.Struct(f"{len(c.buffers)}P{codes}"), kernel.function.tasks.evaluate(values)
        if layout.size > MOST_PARAMETER_BYTES or groups > MOST_GROUPS:
            raise OpwrightError(
                f"a kernel needs {layout.size:,} bytes of arguments and {groups:,} blocks, and CUDA allows "
                f"{MOST_PARAMETER_BYTES:,} and {MOST_GROUPS:,}. Give the op fewer tensors, or smaller ones."
            )
        if c.name not in self._functions:
            self._functions[c.name] = gpu.function(kernel.source, c.name)
        # The driver takes a pointer to each parameter: the buffers, and then the structure.
        packed = (ctypes.c_uint64 * (layout.size // 8))()
        places = [ctypes.addressof(packed) + 8 * n for n in range(len(c.buffers) + 1)]
        pointers = (ctypes.c_void_p * len(places))(*places)
        name(pointers)  # to keep it alive
        addresses = [f"p{slot}" if f"t{slot}" in script.parameters else f"t{slot}.data_ptr()" for slot in c.buffers]
        shape = f"{groups}, 1, 1, {kernel.function.items}, 1, 1"
        launch = f"{name(self._functions[c.name])}, {shape}, 0, stream, {name(ctypes.addressof(pointers))}, 0"
        script.add(
            f"with {name(threading.Lock())}:",
            f"    {name(layout.pack_into)}({name(packed)}, 0, {', '.join([*addresses, *numbers])})",
            f"    if status := {name(gpu.launch)}({launch})[0]: {name(gpu.launch_again)}(status, {launch})",
        )


def _multiplier(product: Product, values: SizeValues, widens: Set[torch.dtype]) -> Callable[..., None]:
    def geometry(matrices: Matrices) -> tuple[list[int], list[int], int]:
        shape, strides = ([n.evaluate(values) for n in part] for part in (matrices.shape, matrices.strides))
        return shape, strides, matrices.start.evaluate(values)

    geometries = list(map(geometry, product))

    def multiply(*tensors: torch.Tensor) -> None:
        left, right, result = (
            tensor.detach().as_strided(shape, strides, tensor.storage_offset() + start)
            for tensor, (shape, strides, start) in zip(tensors, geometries, strict=True)
        )
        _multiply(left, right, result, widens)

    return multiply


def _multiply(left: torch.Tensor, right: torch.Tensor, result: torch.Tensor, widens: Set[torch.dtype]) -> None:
    """16-bit operands are summed in float32."""
    kinds = {left.dtype, right.dtype}
    if len(kinds) == 1 and left.dtype in widens:
        torch.bmm(left, right, result.dtype, out=result)
    elif kinds == {torch.bfloat16, torch.float32} and torch.bfloat16 in widens:
        # A float32 is very nearly the sum of two bfloat16s, and two products of those are several times faster.
        wide = left if left.dtype is torch.float32 else right
        high = wide.bfloat16()
        low = (wide - high).nan_to_num_(0, 0, 0).bfloat16()
        first, second = ((part, right) if wide is left else (left, part) for part in (high, low))
        torch.bmm(*first, result.dtype, out=result)
        result += torch.bmm(*second, result.dtype, out=torch.empty_like(result)).nan_to_num_(0, 0, 0)
    else:
        torch.bmm(left.to(result.dtype), right.to(result.dtype), out=result)


def _refuse_freed() -> NoReturn:
    raise RuntimeError(FREED_STORAGE)
