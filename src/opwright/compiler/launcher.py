"""Running an executable on tensors of one exact shape.

A warm call is the whole cost of a small op, so the launcher is generated as straight-line Python: an allocation for
each buffer, and a packing and a foreign call for each kernel. Only numbers go into its text.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from opwright.compiler.back_end import Allocator, BackEnd, back_end_for
from opwright.compiler.executable import Executable, executable_for
from opwright.compiler.lock import COMPILING, rare_collections
from opwright.compiler.script import Script
from opwright.compiler.tuner import Run, Search, is_tuned, requested_search, searching, tune
from opwright.compiler.tuning import Policy, current_policy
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

    def compiled(policy: Policy) -> tuple[Executable, Launcher]:
        @cache
        def build(is_aligned: bool) -> tuple[Executable, Launcher]:
            with COMPILING, rare_collections():
                target = replace(back_end.target, is_aligned=is_aligned)
                executable = executable_for(program, call, values, target, policy)
                script = Script("launch", "floats", *(f"t{slot}" for slot in range(len(program.inputs))))
                back_end.begin(script, executable, lambda is_aligned: build(is_aligned)[1])
                _write_steps(script, executable, values, back_end, allocator or back_end.allocator)
                return executable, script.function()

        return build(True)

    executable, launch = compiled(current_policy())
    search = None if allocator else requested_search()
    if search is None or not executable.kernels or (is_tuned(executable) and not search.again):
        return launch
    layouts = {slot: (tensors[slot].shape, tensors[slot].stride()) for slot in into if slot is not None}
    return _tuned_at_first_call(compiled, layouts, device, search)


def _tuned_at_first_call(
    compiled: Callable[[Policy], tuple[Executable, Launcher]],
    overwritten: Mapping[int, tuple[Sequence[int], Sequence[int]]],
    device: torch.device,
    search: Search,
) -> Launcher:
    """Only then is there data, with indices that are in range. Candidates overwrite copies of it."""
    tuned: list[Launcher] = []

    def first(floats: Sequence[float], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        def candidate(policy: Policy) -> tuple[Executable, Run]:
            (executable, launch), given = compiled(policy), list(tensors)
            for slot, (shape, strides) in overwritten.items():
                copy = torch.empty_strided(shape, strides, dtype=given[slot].dtype, device=device)
                given[slot] = copy.copy_(given[slot].detach().as_strided(shape, strides))
            return executable, lambda: launch(floats, *given)

        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return compiled(current_policy())[1](floats, *tensors)
        with searching(None):  # the copies and comparisons may be kernels too
            tune(candidate, partial(torch.get_device_module(device).synchronize, device), search)
        tuned.append(compiled(current_policy())[1])
        return tuned[0](floats, *tensors)

    return lambda floats, *tensors: (tuned[0] if tuned else first)(floats, *tensors)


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
