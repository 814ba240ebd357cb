"""From a program and the strides of its inputs to kernels and the buffers between them."""

from collections.abc import Callable

from opwright.ir.definitions import Program
from opwright.ir.sizes import Sizes
from opwright.plan.bufferisation import bufferise
from opwright.plan.buffers import Buffers
from opwright.plan.draft import Draft
from opwright.plan.grouping import group_statements
from opwright.plan.layout import CallLayout
from opwright.plan.outputs import build_statements, remove_dead_statements
from opwright.plan.overwrites import can_overwrite, with_slots
from opwright.plan.record import Plan
from opwright.plan.storage import choose_storage
from opwright.target import Target

PASSES: tuple[Callable[[Draft], None], ...] = (
    choose_storage,
    build_statements,
    remove_dead_statements,
    group_statements,
    bufferise,
)


def plan(program: Program, layout: CallLayout, sizes: Sizes, target: Target) -> Plan:
    """An output that cannot be written over its input in step is made elsewhere, and copied there last."""
    postponed: frozenset[int] = frozenset()
    while True:
        draft = Draft(program, layout, sizes, target, Buffers(program, layout), postponed)
        for run_pass in PASSES:
            run_pass(draft)
        allocations, count = tuple(draft.buffers.allocations.values())[len(program.inputs) :], len(program.outputs)
        planned = Plan(allocations[:count], allocations[count:], tuple(draft.kernels))
        kernels = [kernel for kernel, _ in planned.kernels]
        slots = {k: (j, planned.outputs[k].buffer.slot) for k, j in enumerate(layout.into) if j is not None}
        unsafe = {position for position, pair in slots.items() if not can_overwrite(kernels, *pair)}
        if not unsafe:
            return with_slots(planned, {new: old for old, new in slots.values()}) if slots else planned
        postponed |= unsafe
