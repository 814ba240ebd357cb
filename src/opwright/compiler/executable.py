"""Planning, scheduling and generating the kernels of a program, for a class of calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from opwright.compiler.kernels import CompiledKernel, CompiledNest, CompiledStep, counted_by_launcher
from opwright.compiler.repeats import SharedLaunches
from opwright.compiler.tuning.policy import Policy
from opwright.errors import OpwrightError
from opwright.ir.definitions import Program, local_nodes
from opwright.ir.index import Index, Size, product
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.kernel.steps import KernelNest, OpaqueStep, Strided
from opwright.ir.loops import Counter, Trips, leaves
from opwright.ir.node import replaced
from opwright.ir.sizes import Sizes
from opwright.ir.verifier import verify
from opwright.plan.cost import peak
from opwright.plan.layout import CallLayout
from opwright.plan.library_calls import as_gemm
from opwright.plan.planner import plan
from opwright.plan.record import Plan, Step
from opwright.runtime.launch_plan import LaunchPlan
from opwright.runtime.launch_plan import Step as LaunchStep
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.cpu.prefetching import lines_ahead
from opwright.schedule.gpu.warp_rows import schedule_in_registers
from opwright.schedule.passes.normalise import normalise
from opwright.schedule.pipeline import schedule_kernel
from opwright.target import Target


@dataclass(frozen=True)
class Executable:
    """Every stage of a compiled program, for `explain` and the tuner. A call needs only its launch plan."""

    program: Program
    outputs: tuple[Strided, ...]
    temporaries: tuple[Strided, ...]
    steps: tuple[CompiledStep, ...]
    plan: Plan  # the same steps, before they were scheduled

    @property
    def kernels(self) -> list[CompiledKernel]:
        """Those inside a nest too."""
        return [kernel for step in self.launches for kernel in step.parts]

    @property
    def launches(self) -> list[CompiledKernel | CompiledNest]:
        return [step for step in leaves(self.steps) if not isinstance(step, OpaqueStep)]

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
            tuple(_launch_of(step, launches) for step in self.steps),
            tuple(output.slot for output in self.outputs),
        )


def _launch_of(step: CompiledStep, launches: SharedLaunches) -> LaunchStep:
    if isinstance(step, Trips):
        return replace(step, body=tuple(_launch_of(part, launches) for part in step.body))
    if isinstance(step, CompiledKernel):
        return launches.of(step)
    return step if isinstance(step, OpaqueStep) else step.launch


def compile_program(program: Program, layout: CallLayout, sizes: Sizes, target: Target, policy: Policy) -> Executable:
    """The result holds for every call that gives the same answers to `sizes`."""
    verify(program)
    planned = plan(program, layout, sizes, target)
    splits: dict[Size, Index] = {}

    def compiled(
        step: Step, context: ScheduleContext, counters: tuple[Counter, ...], ready: Mapping[Kernel, Scheduled]
    ) -> CompiledStep:
        """`counters` are those of the launcher's loops around the step. The `ready` kernels are scheduled already."""
        target = context.target
        if isinstance(step, OpaqueStep):
            return step
        if isinstance(step, Trips):
            inner = counters if target.is_inside_kernel else (*counters, step.counter)
            each = context if target.is_inside_kernel else replace(context, target=target.without_libraries)
            parts = tuple(compiled(part, each, inner, ready) for part in step.body)
            prefetches = target.is_inside_kernel and target.has_simd_registers
            own = [part for part in step.body if isinstance(part, Kernel) and prefetches]
            ahead = lines_ahead((kernel.rewritten(splits) for kernel in own), step.counter, sizes)
            known = [lines for lines in ahead if set(counters).isdisjoint(local_nodes([lines.offset]))]
            return replace(step, body=(*known, *parts))
        if isinstance(step, KernelNest):
            instructions = frozenset() if step.needs_same_bits else target.matrix_instructions
            inside = replace(target.inside_kernel, matrix_instructions=instructions)
            nest, each, ready = schedule_in_registers(step, replace(context, target=inside, trips=step.trips))
            body = tuple(compiled(part, each, counters, ready) for part in nest.body)
            return CompiledNest(replace(nest, body=body, own=tuple(map(with_splits, nest.own))), step.slots, target)
        kernel = step if step in ready else normalise(step.rewritten(splits) if splits else step, sizes, target)
        if target.calls_blas and (gemm := as_gemm(kernel, sizes)):
            return gemm
        decisions = policy.decisions(kernel, sizes, target)
        kernel, schedule = ready.get(step) or schedule_kernel(kernel, replace(context, choose=decisions))
        if kernel.summed and kernel.split_count:
            splits[kernel.split_count] = schedule.splits
        return CompiledKernel(
            *counted_by_launcher(kernel, schedule, counters), decisions, target, layout.on_host, splits
        )

    def with_splits(tensor: Strided) -> Strided:
        return replace(tensor, shape=replaced(tensor.shape, splits))

    outside = replace(target, matrix_instructions=frozenset()) if planned.needs_same_bits else target
    for_nests, for_others = (ScheduleContext(sizes, own, planned.scratch_elements) for own in (target, outside))
    steps = [
        compiled(step, for_nests if isinstance(step, KernelNest) else for_others, (), {}) for step in planned.steps
    ]
    temporaries = tuple(map(with_splits, planned.temporaries))
    executable = Executable(program, planned.outputs, temporaries, tuple(steps), planned)
    if (limit := program.memory.limit) is not None and not sizes.at_least(
        limit, needed := executable.peak_bytes(sizes)
    ):
        raise OpwrightError(
            f"an op's temporaries need {sizes.hint(needed):,} bytes for these sizes, and its memory_limit leaves "
            f"{limit:,} for them. Raise the limit, or give the op smaller tensors."
        )
    return executable
