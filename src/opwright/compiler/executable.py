"""Planning, scheduling and generating the kernels of a program, for a class of calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from opwright.codegen.c.kernel import emit_c
from opwright.codegen.llvm.module import emit_llvm
from opwright.codegen.loop_ir.nodes import Function
from opwright.codegen.lowering.loops import lower
from opwright.compiler.repeats import SharedLaunches
from opwright.compiler.tuning.policy import Decisions, Policy
from opwright.errors import OpwrightError
from opwright.ir.definitions import Program
from opwright.ir.index import Index, Size, product, total
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.kernel.steps import OpaqueStep, Strided
from opwright.ir.kernel.traits import work_of
from opwright.ir.node import rewrite
from opwright.ir.sizes import Sizes
from opwright.ir.verifier import verify
from opwright.plan.cost import peak
from opwright.plan.layout import CallLayout
from opwright.plan.library_calls import as_gemm
from opwright.plan.planner import plan
from opwright.plan.record import Plan
from opwright.runtime.launch_plan import BufferUse, KernelLaunch, LaunchPlan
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

    @property
    def slots(self) -> list[int]:
        return [buffer.slot for buffer in self.kernel.buffers]

    @cached_property
    def function(self) -> Function:
        return lower(self.kernel, self.schedule, self.target)

    @cached_property
    def launch(self) -> KernelLaunch:
        function, kernel = self.function, self.kernel
        layouts = {buffer.slot: buffer.layout for buffer in kernel.buffers}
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
    outputs: tuple[Strided, ...]
    temporaries: tuple[Strided, ...]
    steps: tuple[CompiledKernel | OpaqueStep, ...]
    plan: Plan  # the same steps, before they were scheduled

    @property
    def kernels(self) -> list[CompiledKernel]:
        return [step for step in self.steps if isinstance(step, CompiledKernel)]

    def peak_bytes(self, sizes: Sizes) -> Index:
        """Of the temporaries that are alive together, apart from those inside a loop's body."""
        own = {tensor.slot: product(tensor.shape) * tensor.dtype.size for tensor in self.temporaries}
        return peak([step.slots for step in self.steps], own, sizes)

    @property
    def launch_plan(self) -> LaunchPlan:
        inputs, allocations = len(self.program.inputs), (*self.outputs, *self.temporaries)
        launches = SharedLaunches()
        return LaunchPlan(
            inputs,
            {tensor.slot: tensor for tensor in allocations if tensor.slot >= inputs},
            tuple(launches.of(step) if isinstance(step, CompiledKernel) else step for step in self.steps),
            tuple(output.slot for output in self.outputs),
        )


def compile_program(program: Program, layout: CallLayout, sizes: Sizes, target: Target, policy: Policy) -> Executable:
    """The result holds for every call that gives the same answers to `sizes`."""
    verify(program)
    planned = plan(program, layout, sizes, target)
    splits: dict[Size, Index] = {}
    steps: list[CompiledKernel | OpaqueStep] = []
    for step in planned.steps:
        if isinstance(step, OpaqueStep):
            steps.append(step)
            continue
        kernel = normalise(step.rewritten(splits) if splits else step, sizes, target)
        if target.calls_blas and (gemm := as_gemm(kernel, sizes)):
            steps.append(gemm)
            continue
        decisions = policy.decisions(kernel, sizes, target)
        kernel, schedule = schedule_kernel(kernel, ScheduleContext(sizes, target, planned.scratch_elements, decisions))
        if kernel.summed and kernel.split_count:
            splits[kernel.split_count] = schedule.splits
        steps.append(CompiledKernel(kernel, schedule, decisions, target, layout.on_host, splits))
    shapes = rewrite([extent for temporary in planned.temporaries for extent in temporary.shape], given=splits)
    temporaries = tuple(replace(t, shape=tuple(shapes[extent] for extent in t.shape)) for t in planned.temporaries)
    executable = Executable(program, planned.outputs, temporaries, tuple(steps), planned)
    if (limit := program.memory.limit) is not None and not sizes.at_least(
        limit, needed := executable.peak_bytes(sizes)
    ):
        raise OpwrightError(
            f"an op's temporaries need {sizes.hint(needed):,} bytes for these sizes, and its memory_limit leaves "
            f"{limit:,} for them. Raise the limit, or give the op smaller tensors."
        )
    return executable
