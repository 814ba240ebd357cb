"""Scheduled kernels, and their way to code."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from opwright.codegen.c.kernel import emit_c
from opwright.codegen.llvm.module import emit_llvm
from opwright.codegen.loop_ir.nodes import Function
from opwright.codegen.lowering.loops import lower
from opwright.codegen.lowering.nests import lower_nest
from opwright.compiler.tuning.policy import Decisions
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import Lookup, Scalar
from opwright.ir.index import Index, Size, product, total
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.kernel.steps import KernelNest, OpaqueStep
from opwright.ir.kernel.traits import work_of
from opwright.ir.loops import Counter, Trips, leaves, repeated_leaves, tests_in
from opwright.ir.node import rewrite
from opwright.ir.primitives import cast
from opwright.matrix_instructions import MMA_TF32
from opwright.runtime.launch_plan import BufferUse, KernelLaunch
from opwright.schedule.context import Scheduled
from opwright.schedule.cpu.prefetching import Lines
from opwright.schedule.record import Schedule, Strategy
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
        return self.kernel.slots

    @property
    def parts(self) -> "list[CompiledKernel]":
        return [self]

    @cached_property
    def function(self) -> Function:
        return lower(self.kernel, self.schedule, self.target)

    @cached_property
    def launch(self) -> KernelLaunch:
        return _launch(self.function, self.parts, work_of(self.kernel))


@dataclass(eq=False)
class CompiledNest:
    nest: KernelNest[Any]
    slots: list[int]
    target: Target

    @property
    def parts(self) -> list[CompiledKernel]:
        return [part for part in leaves(self.nest.body) if isinstance(part, CompiledKernel)]

    @cached_property
    def function(self) -> Function:
        def scheduled(step: CompiledKernel | Lines | Trips[Any]) -> Scheduled | Lines | Trips[Any]:
            if isinstance(step, Trips):
                return replace(step, body=tuple(map(scheduled, step.body)))
            return step if isinstance(step, Lines) else (step.kernel, step.schedule)

        function = lower_nest(self.nest.grid, list(map(scheduled, self.nest.body)), self.nest.own, self.target)
        function.flushes_subnormals = self.nest.flushes_subnormals
        return function

    @cached_property
    def launch(self) -> KernelLaunch:
        parts = repeated_leaves(self.nest.body)
        work = total(work_of(part.kernel) * times for part, times in parts if isinstance(part, CompiledKernel))
        return _launch(
            self.function,
            self.parts,
            work * product(count for _, count in self.nest.grid),
            [test.table for test in tests_in(self.nest.body)],
        )


CompiledStep = CompiledKernel | CompiledNest | OpaqueStep | Trips[Any]


def counted_by_launcher(kernel: Kernel, schedule: Schedule, counters: Sequence[Counter]) -> Scheduled:
    """The launcher's loops pass their counters after the call's floats, so one binding serves every trip."""
    given = {c: Lookup.build(cast(Scalar(n - len(counters)), INT64)) for n, c in enumerate(counters)}
    if not given:
        return kernel, schedule
    return kernel.rewritten(given), schedule.with_sizes(given)


def _launch(
    function: Function, parts: Sequence[CompiledKernel], work: Index, tables: Iterable[Buffer] = ()
) -> KernelLaunch:
    first, target = parts[0], parts[0].target
    layouts = {buffer.slot: buffer.layout for buffer in (*tables, *(b for part in parts for b in part.kernel.buffers))}
    spans = {slot: total((extent - 1) * stride for extent, stride in layouts[slot]) + 1 for slot in layouts}
    known = rewrite(spans.values(), given=first.split_counts)
    scratch = (size for size, register in function.integers.items() if register is function.scratch_bytes)
    return KernelLaunch(
        emit_llvm(function, target) if target.language is Language.LLVM else emit_c(function, target, first.on_host),
        {slot: BufferUse(use.dtype, known[spans[slot]], use.is_written) for slot, use in function.buffers.items()},
        tuple(function.scalars),
        tuple(function.integers),
        function.tasks,
        work,
        function.items,
        next(scratch, None),
        any(part.schedule.aligned or part.schedule.wide for part in parts),
        any(p.schedule.strategy is Strategy.TILE and MMA_TF32 in p.target.matrix_instructions for p in parts),
    )
