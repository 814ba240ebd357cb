"""Planning, scheduling and generating the kernels of a program, for a class of calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from opwright.codegen.llvm import emit_llvm
from opwright.codegen.loop_ir import Function
from opwright.codegen.lowering import lower
from opwright.ir.definitions import Program
from opwright.ir.index import Index, Size
from opwright.ir.node import rewrite
from opwright.ir.sizes import Decided, Sizes, SizeValues
from opwright.ir.verifier import verify
from opwright.runtime import cpu
from opwright.schedule.kernel import Kernel
from opwright.schedule.layout import StrideClass
from opwright.schedule.planner import Allocation, plan
from opwright.schedule.record import Schedule
from opwright.schedule.strategies import schedule_kernel, work_of
from opwright.schedule.target import Target


@dataclass(frozen=True)
class CompiledKernel:
    kernel: Kernel
    schedule: Schedule
    function: Function
    target: Target
    work: Index  # roughly, in operations on one element

    @cached_property
    def source(self) -> str:
        return emit_llvm(self.function)

    @cached_property
    def entry(self) -> cpu.Entry:
        return cpu.load_kernel(self.source, self.target)


@dataclass(frozen=True)
class Executable:
    program: Program
    outputs: tuple[Allocation, ...]
    temporaries: tuple[Allocation, ...]
    kernels: tuple[CompiledKernel, ...]


def executable_for(program: Program, classes: Sequence[StrideClass], values: SizeValues, target: Target) -> Executable:
    return _executables(program, tuple(classes), target).get(values)


@lru_cache(maxsize=2048)
def _executables(program: Program, classes: tuple[StrideClass, ...], target: Target) -> Decided[Executable]:
    return Decided(lambda sizes: _build(program, classes, sizes, target))


def _build(program: Program, classes: Sequence[StrideClass], sizes: Sizes, target: Target) -> Executable:
    verify(program)
    planned = plan(program, classes, sizes, target)
    parts: dict[Size, Index] = {}
    kernels = []
    for kernel, count in planned.kernels:
        kernel, schedule = schedule_kernel(kernel.rewritten(parts) if parts else kernel, program.budget, sizes, target)
        if kernel.summed:
            parts[count] = schedule.parts
        kernels.append(CompiledKernel(kernel, schedule, lower(kernel, schedule, target), target, work_of(kernel)))
    shapes = rewrite([extent for temporary in planned.temporaries for extent in temporary.shape], given=parts)
    temporaries = tuple(replace(t, shape=tuple(shapes[extent] for extent in t.shape)) for t in planned.temporaries)
    return Executable(program, planned.outputs, temporaries, tuple(kernels))
