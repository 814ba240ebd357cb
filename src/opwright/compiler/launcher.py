"""Running an executable on tensors of one exact shape.

A warm call is the whole cost of a small op, so the launcher is generated as straight-line Python: an allocation for
each buffer, and a packing and a foreign call for each kernel. Only numbers go into its text.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch

from opwright.compiler.back_end import Allocator, BackEnd, back_end_for
from opwright.compiler.executable import Executable, executable_for
from opwright.compiler.lock import COMPILING
from opwright.compiler.script import Script
from opwright.ir.definitions import Program
from opwright.ir.sizes import SizeValues
from opwright.runtime.counters import COUNTERS
from opwright.schedule.layout import stride_class, stride_symbol
from opwright.schedule.planner import Allocation, Call
from opwright.schedule.target import Target

# Takes the floats, then the input tensors.
Launcher = Callable[..., tuple[torch.Tensor, ...]]


def describe_call(
    values: SizeValues, tensors: Sequence[torch.Tensor], target: Target, into: tuple[int | None, ...] = ()
) -> tuple[Call, SizeValues]:
    """How these tensors lie in memory, and the sizes with their strides added."""
    values = dict(values)
    for slot, tensor in enumerate(tensors):
        values.update((stride_symbol(slot, dim), stride) for dim, stride in enumerate(tensor.stride()))
    classes = tuple(stride_class(tensor.shape, tensor.stride()) for tensor in tensors)
    on_host = [slot for slot, t in enumerate(tensors) if target.language != "llvm" and t.is_cpu and not t.ndim]
    return Call(classes, into, frozenset(on_host)), values


def launcher_for(
    program: Program,
    values: SizeValues,
    tensors: Sequence[torch.Tensor],
    device: torch.device,
    into: tuple[int | None, ...] = (),
    allocator: Allocator | None = None,
) -> Launcher:
    """It takes the layouts from `tensors`, and reads only the addresses of those that it is called with."""
    back_end = back_end_for(device)
    call, values = describe_call(values, tensors, back_end.target, into)

    @cache
    def build(is_aligned: bool) -> Launcher:
        with COMPILING:
            executable = executable_for(program, call, values, replace(back_end.target, is_aligned=is_aligned))
            script = Script("launch", "floats", *(f"t{slot}" for slot in range(len(program.inputs))))
            back_end.begin(script, executable, build)
            _write_steps(script, executable, values, back_end, allocator or back_end.allocator)
            return script.function()

    return build(True)


def _write_steps(
    script: Script, executable: Executable, values: SizeValues, back_end: BackEnd, allocator: Allocator
) -> None:
    allocations = (*executable.outputs, *executable.temporaries)
    pending = {a.buffer.slot: a for a in allocations if a.buffer.slot >= len(executable.program.inputs)}

    def allocate(allocation: Allocation) -> None:
        shape, strides = (tuple(n.evaluate(values) for n in part) for part in (allocation.shape, allocation.strides))
        empty = allocator(shape, strides, getattr(torch, allocation.buffer.dtype.name))
        script.add(f"t{allocation.buffer.slot} = {script.name(empty)}()")

    script.add(f"{script.name(COUNTERS)}.launches += {len(executable.kernels)}")
    last_use = {slot: kernel for kernel in executable.kernels for slot in kernel.slots}
    temporary = {allocation.buffer.slot for allocation in executable.temporaries}
    for kernel in executable.kernels:
        for slot in kernel.slots:
            if slot in pending:
                allocate(pending.pop(slot))
        back_end.call(script, kernel, values)
        script.add(*(f"del t{slot}" for slot in kernel.slots if slot in temporary and last_use[slot] is kernel))
    for slot in sorted(pending.keys() - temporary):
        allocate(pending[slot])
    script.add(f"return ({''.join(f't{allocation.buffer.slot}, ' for allocation in executable.outputs)})")
