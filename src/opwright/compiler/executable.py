"""Planning, scheduling and generating the kernels of a program, for a class of calls."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from opwright.codegen.c import CKernel, emit_c, program_text
from opwright.codegen.llvm import emit_llvm
from opwright.codegen.loop_ir import Function
from opwright.codegen.lowering import lower
from opwright.compiler.tuning import Decisions, Policy, current_policy
from opwright.ir.definitions import Program
from opwright.ir.index import Index, Size
from opwright.ir.node import rewrite
from opwright.ir.sizes import Decided, Sizes, SizeValues
from opwright.ir.verifier import verify
from opwright.schedule.kernel import Kernel
from opwright.schedule.normalise import normalise
from opwright.schedule.planner import Allocation, Call, plan
from opwright.schedule.products import Product, as_product
from opwright.schedule.record import Schedule
from opwright.schedule.strategies import schedule_kernel, work_of
from opwright.schedule.target import Target

_THREAD_WORK = 1 << 18  # operations on single elements that repay waking a thread


@dataclass(eq=False)
class CompiledKernel:
    kernel: Kernel
    schedule: Schedule
    function: Function
    target: Target
    work: Index  # roughly, in operations on one element
    on_host: frozenset[int]
    decisions: Decisions
    loaded: Any = None  # what the CPU's runtime made of the source

    @property
    def slots(self) -> list[int]:
        return list(self.function.buffers)

    @cached_property
    def source(self) -> str:
        return emit_llvm(self.function) if self.target.language == "llvm" else program_text([self.c], self.target)

    @cached_property
    def c(self) -> CKernel:
        return emit_c(self.function, self.target, self.on_host)

    def grain(self, values: SizeValues) -> int:
        """The fewest tasks that are worth a thread of a CPU."""
        tasks = self.function.tasks.evaluate(values)
        grain = min(tasks, -(-_THREAD_WORK * tasks // max(1, self.work.evaluate(values))))
        return tasks if tasks < 2 * grain else grain


Step = CompiledKernel | Product


@dataclass(frozen=True)
class Executable:
    program: Program
    call: Call
    outputs: tuple[Allocation, ...]
    temporaries: tuple[Allocation, ...]
    kernels: tuple[Step, ...]


def executable_for(
    program: Program, call: Call, values: SizeValues, target: Target, policy: Policy | None = None
) -> Executable:
    return _executables(program, call, target, policy or current_policy()).get(values)


@lru_cache(maxsize=2048)
def _executables(program: Program, call: Call, target: Target, policy: Policy) -> Decided[Executable]:
    return Decided(lambda sizes: _build(program, call, sizes, target, policy))


def _build(program: Program, call: Call, sizes: Sizes, target: Target, policy: Policy) -> Executable:
    verify(program)
    planned = plan(program, call, sizes, target)
    parts: dict[Size, Index] = {}
    kernels: list[Step] = []
    for kernel, count in planned.kernels:
        kernel = normalise(kernel.rewritten(parts) if parts else kernel, sizes, target)
        if target.has_blas and (product := as_product(kernel, sizes)):
            kernels.append(product)
            continue
        decisions = policy.decisions(kernel, sizes, target)
        kernel, schedule = schedule_kernel(kernel, program.budget, sizes, target, decisions)
        if kernel.summed:
            parts[count] = schedule.parts
        function = lower(kernel, schedule, target)
        kernels.append(CompiledKernel(kernel, schedule, function, target, work_of(kernel), call.on_host, decisions))
    shapes = rewrite([extent for temporary in planned.temporaries for extent in temporary.shape], given=parts)
    temporaries = tuple(replace(t, shape=tuple(shapes[extent] for extent in t.shape)) for t in planned.temporaries)
    return Executable(program, call, planned.outputs, temporaries, tuple(kernels))
