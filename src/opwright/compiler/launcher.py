"""Running an executable on tensors of one exact shape.

A warm call is the whole cost of a small op, so the launcher is generated as straight-line Python: an allocation for
each buffer, and a packing and a foreign call for each kernel. Only numbers go into its text.
"""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import torch

from opwright.codegen.llvm import NO_STORAGE, OUT_OF_MEMORY
from opwright.compiler.executable import CompiledKernel, Executable, executable_for
from opwright.ir.definitions import Program
from opwright.ir.primitives import CHECKS
from opwright.ir.sizes import SizeValues
from opwright.runtime import cpu
from opwright.runtime.counters import COUNTERS
from opwright.runtime.memory import allocator
from opwright.schedule.layout import stride_class, stride_symbol

# Takes the floats, then the input tensors.
Launcher = Callable[..., tuple[torch.Tensor, ...]]

FREED_STORAGE = "an op was given a tensor whose storage has been freed or shrunk. Restore it first."
_THREAD_WORK = 1 << 18  # operations on single elements that repay waking a thread


def prepare(
    program: Program, values: SizeValues, shapes: Sequence[Sequence[int]], strides: Sequence[Sequence[int]]
) -> tuple[Executable, SizeValues]:
    """The executable for inputs laid out like this, and the sizes with their strides added."""
    values = dict(values)
    for slot, steps in enumerate(strides):
        values.update((stride_symbol(slot, dim), stride) for dim, stride in enumerate(steps))
    classes = [stride_class(shape, steps) for shape, steps in zip(shapes, strides, strict=True)]
    return executable_for(program, classes, values, cpu.host_target()), values


def launcher_for(program: Program, values: SizeValues, tensors: Sequence[torch.Tensor]) -> Launcher:
    executable, values = prepare(program, values, [t.shape for t in tensors], [t.stride() for t in tensors])
    names: dict[str, Any] = {"counters": COUNTERS, "fail": _fail}
    inputs = [f"t{slot}" for slot in range(len(tensors))]
    lines = [f"def launch(floats, {', '.join(inputs)}):", f"counters.launches += {len(executable.kernels)}"]

    pending = {allocation.buffer.slot: allocation for allocation in (*executable.outputs, *executable.temporaries)}

    def allocate(slot: int) -> None:
        allocation = pending.pop(slot)
        shape, strides = (tuple(n.evaluate(values) for n in part) for part in (allocation.shape, allocation.strides))
        names[f"empty{slot}"] = allocator(shape, strides, getattr(torch, allocation.buffer.dtype.name))
        lines.append(f"t{slot} = empty{slot}()")

    last_use = {slot: kernel for kernel in executable.kernels for slot in kernel.function.buffers}
    temporary = {allocation.buffer.slot for allocation in executable.temporaries}
    for number, kernel in enumerate(executable.kernels):
        buffers, scalars = kernel.function.buffers, kernel.function.scalars
        for slot in buffers:
            if slot in pending:
                allocate(slot)
        names[f"kernel{number}"], names[f"sizes{number}"] = kernel.entry, _packed_sizes(kernel, values)
        names[f"pack{number}"] = struct.Struct(f"{len(buffers)}P{len(scalars)}d{len(names[f'sizes{number}'])}s").pack
        arguments = [*(f"t{slot}.data_ptr()" for slot in buffers), *(f"floats[{slot}]" for slot in scalars)]
        lines.append(f"if status := kernel{number}(pack{number}({', '.join(arguments)}, sizes{number})): fail(status)")
        lines += [f"del t{slot}" for slot in buffers if slot in temporary and last_use[slot] is kernel]
    for slot in sorted(pending.keys() - temporary):
        allocate(slot)
    lines.append(f"return ({''.join(f't{allocation.buffer.slot}, ' for allocation in executable.outputs)})")
    exec(_code("\n    ".join(lines)), names)
    return names.pop("launch")


@lru_cache(maxsize=1024)
def _code(source: str) -> Any:
    return compile(source, "<opwright launcher>", "exec")


def _packed_sizes(kernel: CompiledKernel, values: SizeValues) -> bytes:
    tasks = kernel.function.tasks.evaluate(values)
    grain = min(tasks, -(-_THREAD_WORK * tasks // max(1, kernel.work.evaluate(values))))
    if tasks < 2 * grain:
        grain = tasks
    integers = [*(integer.evaluate(values) for integer in kernel.function.integers), tasks, grain]
    return struct.pack(f"{len(integers)}q", *integers)


def _fail(status: int) -> NoReturn:
    if status == OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(
            "an op could not allocate its scratch memory. Use smaller inputs or fewer threads."
        )
    if status == NO_STORAGE:
        raise RuntimeError(FREED_STORAGE)
    error = list(CHECKS.values())[status - 1]
    raise type(error)(*error.args)
