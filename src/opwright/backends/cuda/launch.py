"""Launching kernels on an NVIDIA GPU."""

import ctypes
import operator
import struct
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NoReturn

import torch

from opwright.backends.cuda.driver import MOST_GROUPS, MOST_PARAMETER_BYTES, Gpu
from opwright.backends.interface import AddressIn, BackEnd, Detour, Invoke, Launcher
from opwright.backends.numbers import c_kernel, number_fields
from opwright.codegen.c.abi import program_text
from opwright.errors import FREED_STORAGE, OpwrightError
from opwright.ir.sizes import SizeValues
from opwright.runtime.launch_plan import KernelLaunch, LaunchPlan
from opwright.target import Target


class Cuda(BackEnd):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.target = gpu.target
        self._functions: dict[str, Any] = {}

    @property
    def blas_widens(self) -> Collection[torch.dtype]:
        return self._gpu.blas_widens

    def allocator(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> Any:
        return self._gpu.allocator(shape, strides, dtype)

    def bind(self, kernels: Sequence[KernelLaunch], values: SizeValues) -> list[Invoke]:
        return [self._bound(kernel, values) for kernel in kernels]

    def detours(self, plan: LaunchPlan, target: Target, launcher: Callable[[Target], Launcher]) -> Sequence[Detour]:
        gpu = self._gpu

        def on_own_device(*given: Any) -> Any:
            with torch.cuda.device(gpu.index):
                return launcher(self.target)(*given)

        def unaligned(*given: Any) -> Any:
            return launcher(replace(target, is_aligned=False))(*given)

        def in_tf32(*given: Any) -> Any:
            return launcher(replace(target, allows_tf32=True))(*given)

        def addresses(kernels: Iterable[KernelLaunch]) -> list[AddressIn]:
            slots = {slot for kernel in kernels for slot in c_kernel(kernel).buffers}
            return [AddressIn(slot) for slot in sorted(slots) if slot < plan.inputs]

        detours = [Detour(Invoke(operator.ne, Invoke(gpu.current_device), gpu.index), on_own_device)]
        detours += [Detour(Invoke(operator.eq, address, 0), _refuse_freed) for address in addresses(plan.kernels)]
        if not target.allows_tf32 and any(kernel.may_use_tf32 for kernel in plan.kernels):
            detours.append(Detour(Invoke(_allows_tf32), in_tf32))
        if wide := addresses(kernel for kernel in plan.kernels if kernel.needs_alignment):
            bits = reduce(partial(Invoke, operator.or_), wide)  # type: ignore[arg-type]
            detours.append(Detour(Invoke(operator.and_, bits, 15), unaligned))
        return detours

    def _bound(self, kernel: KernelLaunch, values: SizeValues) -> Invoke:
        gpu, code = self._gpu, c_kernel(kernel)
        codes, numbers = number_fields(kernel, values)
        count = len(code.buffers) + (kernel.scratch_bytes is not None)
        layout, groups = struct.Struct(f"{count}P{codes}"), kernel.tasks.evaluate(values)
        if layout.size > MOST_PARAMETER_BYTES or groups > MOST_GROUPS:
            raise OpwrightError(
                f"a kernel needs {layout.size:,} bytes of arguments and {groups:,} blocks, and CUDA allows "
                f"{MOST_PARAMETER_BYTES:,} and {MOST_GROUPS:,}. Give the op fewer tensors, or smaller ones."
            )
        if code.name not in self._functions:
            self._functions[code.name] = gpu.function(program_text([code], self.target), code.name)
        # The driver takes a pointer to each parameter: the buffers, any scratch memory, and then the structure.
        packed = (ctypes.c_uint64 * (layout.size // 8))()
        places = [ctypes.addressof(packed) + 8 * n for n in range(count + 1)]
        pointers = (ctypes.c_void_p * len(places))(*places)
        configuration = self._functions[code.name], groups, 1, 1, kernel.items, 1, 1, 0
        lock, pack = threading.Lock(), partial(layout.pack_into, packed, 0)

        def launch(fields: tuple[Any, ...]) -> None:
            arguments = *configuration, gpu.current_stream(gpu.index), ctypes.addressof(pointers), 0
            with lock:
                pack(*fields)
                if status := gpu.launch(*arguments)[0]:
                    gpu.launch_again(status, *arguments)

        addresses = list(map(AddressIn, code.buffers))
        if kernel.scratch_bytes is None:
            return Invoke(launch, [*addresses, *numbers])
        allocate = gpu.allocator((kernel.scratch_bytes.evaluate(values) * groups,), (1,), torch.uint8)

        def launch_with_scratch(buffers: tuple[int, ...], numbers: tuple[Any, ...]) -> None:
            scratch = allocate()  # PyTorch reuses it only behind this kernel in the stream
            launch((*buffers, scratch.data_ptr(), *numbers))

        return Invoke(launch_with_scratch, addresses, numbers)


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _refuse_freed(*given: Any) -> NoReturn:
    raise RuntimeError(FREED_STORAGE)
