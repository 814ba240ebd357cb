"""Planning, scheduling and generating the kernels of a program, for a class of calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from opwright.codegen.c.kernel import emit_c
from opwright.codegen.llvm.module import emit_llvm
from opwright.codegen.loop_ir.nodes import Function
from opwright.codegen.lowering.loops import lower
from opwright.compiler.tuning.policy import Decisions, Policy
from opwright.ir.definitions import Program
from opwright.ir.index import Index, Size, total
from opwright.ir.kernel.library_calls import Gemm
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.kernel.traits import work_of
from opwright.ir.node import rewrite
from opwright.ir.sizes import Sizes
from opwright.ir.verifier import verify
from opwright.plan.buffers import Allocation
from opwright.plan.layout import CallLayout
from opwright.plan.library_calls import as_gemm
from opwright.plan.planner import plan
from opwright.runtime.launch_plan import BufferUse, KernelLaunch, LaunchPlan, TensorLayout
from opwright.schedule.context import ScheduleContext
from opwright.schedule.passes.normalise import normalise
from opwright.schedule.pipeline import schedule_kernel
from opwright.schedule.record import Schedule
from opwright.target import Language, Target


@dataclass(eq=False)
class CompiledKernel:
    kernel: Kernel
    schedule: Schedule
    decisions: Decisions
    target: Target
    on_host: frozenset[int]
    split_counts: Mapping[Size, Index]

    @cached_property
    def function(self) -> Function:
        return lower(self.kernel, self.schedule, self.target)

    @cached_property
    def launch(self) -> KernelLaunch:
        function, kernel = self.function, self.kernel
        layouts = {buffer.slot: buffer.layout for buffer in (*kernel.sources, *(w.buffer for w in kernel.writes))}
        spans = {slot: total((extent - 1) * stride for extent, stride in layouts[slot]) + 1 for slot in layouts}
        known = rewrite(spans.values(), given=self.split_counts)
        scratch = (size for size, register in function.integers.items() if register is function.scratch_bytes)
        return KernelLaunch(
            emit_llvm(function, self.target)
            if self.target.language is Language.LLVM
            else emit_c(function, self.target, self.on_host),
            {slot: BufferUse(use.dtype, known[spans[slot]], use.is_written) for slot, use in function.buffers.items()},
            tuple(function.scalars),
            tuple(function.integers),
            function.tasks,
            work_of(kernel),
            function.items,
            next(scratch, None),
            bool(self.schedule.aligned),
        )


@dataclass(frozen=True)
class Executable:
    """Every stage of a compiled program, for `explain` and the tuner. A call needs only its launch plan."""

    program: Program
    outputs: tuple[Allocation, ...]
    temporaries: tuple[Allocation, ...]
    steps: tuple[CompiledKernel | Gemm, ...]

    @property
    def kernels(self) -> list[CompiledKernel]:
        return [step for step in self.steps if isinstance(step, CompiledKernel)]

    @property
    def launch_plan(self) -> LaunchPlan:
        inputs, allocations = len(self.program.inputs), (*self.outputs, *self.temporaries)
        return LaunchPlan(
            inputs,
            {
                a.buffer.slot: TensorLayout(a.buffer.dtype, a.shape, a.strides)
                for a in allocations
                if a.buffer.slot >= inputs
            },
            tuple(step.launch if isinstance(step, CompiledKernel) else step for step in self.steps),
            tuple(output.buffer.slot for output in self.outputs),
        )


def compile_program(program: Program, layout: CallLayout, sizes: Sizes, target: Target, policy: Policy) -> Executable:
    """The result holds for every call that gives the same answers to `sizes`."""
    verify(program)
    planned = plan(program, layout, sizes, target)
    splits: dict[Size, Index] = {}
    steps: list[CompiledKernel | Gemm] = []
    for kernel, count in planned.kernels:
        kernel = normalise(kernel.rewritten(splits) if splits else kernel, sizes, target)
        if target.calls_blas and (gemm := as_gemm(kernel, sizes)):
            steps.append(gemm)
            continue
        decisions = policy.decisions(kernel, sizes, target)
        kernel, schedule = schedule_kernel(kernel, ScheduleContext(sizes, target, program.budget, decisions))
        if kernel.summed:
            splits[count] = schedule.splits
        steps.append(CompiledKernel(kernel, schedule, decisions, target, layout.on_host, splits))
    shapes = rewrite([extent for temporary in planned.temporaries for extent in temporary.shape], given=splits)
    temporaries = tuple(replace(t, shape=tuple(shapes[extent] for extent in t.shape)) for t in planned.temporaries)
    return Executable(program, planned.outputs, temporaries, tuple(steps))
