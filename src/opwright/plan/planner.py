"""From a program and the strides of its inputs to kernels and the buffers between them."""

from collections.abc import Callable

from opwright.ir.definitions import Program
from opwright.ir.sizes import Sizes
from opwright.plan.bufferisation import bufferise
from opwright.plan.draft import Draft
from opwright.plan.grouped_products import group_products
from opwright.plan.grouping import group_statements
from opwright.plan.layout import CallLayout
from opwright.plan.library_calls import expand_convolutions
from opwright.plan.masked_products import unmask_products
from opwright.plan.memory import settle_memory
from opwright.plan.outputs import build_statements, remove_dead_statements
from opwright.plan.overwrites import can_overwrite, with_slots
from opwright.plan.pairs.forming import block_pairs, stores_tied_products
from opwright.plan.record import Plan
from opwright.plan.sorted_scatters import sort_scatters
from opwright.plan.storage import choose_storage
from opwright.plan.sweeps.expansion import expand_sweeps
from opwright.plan.sweeps.forming import form_sweeps
from opwright.target import Target

PASSES: tuple[Callable[[Draft], None], ...] = (
    form_sweeps,
    block_pairs,
    unmask_products,
    settle_memory,
    expand_convolutions,
    group_products,
    sort_scatters,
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
        draft = Draft(program, layout, sizes, target, postponed)
        for run_pass in PASSES:
            run_pass(draft)
        tensors, count = tuple(draft.buffers.slots[len(program.inputs) :]), len(program.outputs)
        homes = {tensor: place.slot for tensor, place in draft.buffers.places.items()}
        is_tied = bool(target.matrix_instructions) and stores_tied_products(draft)
        allowance = draft.program.memory.allowance
        planned = Plan(tensors[:count], tensors[count:], tuple(draft.steps), allowance, homes, is_tied)
        slots = {k: (j, planned.outputs[k].slot) for k, j in enumerate(layout.into) if j is not None}
        unsafe = {position for position, pair in slots.items() if not can_overwrite(planned.steps, *pair)}
        if not unsafe:
            planned = with_slots(planned, {new: old for old, new in slots.values()}) if slots else planned
            return expand_sweeps(planned, draft.buffers.slots, plan, sizes, target)
        postponed |= unsafe
