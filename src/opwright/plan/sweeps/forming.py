"""Turning each recurrence into a sweep, from the last to the first."""

from collections.abc import Sequence

from opwright.ir.definitions import Definition, Program, definitions_under
from opwright.ir.recurrences import Recurrence, RecurrenceResult, dependents, outermost, recurrences_in, resuming
from opwright.ir.sizes import Sizes
from opwright.plan.draft import Draft
from opwright.plan.layout import Orders, StrideClass
from opwright.plan.sweeps.footprint import Footprint
from opwright.plan.sweeps.nests import swept
from opwright.plan.sweeps.region import histories_in_reach, region_of
from opwright.target import Target


def form_sweeps(draft: Draft) -> None:
    draft.program = with_sweeps(draft.program, draft.sizes, draft.target, draft.layout.classes)


def with_sweeps(program: Program, sizes: Sizes, target: Target, classes: Sequence[StrideClass] = ()) -> Program:
    """`classes` are those of the inputs' strides, if they are known."""
    if recurrences_in(program.definitions):
        program = program.without_rules()
    while recurrences_in(program.definitions):
        footprint = Footprint(_with_checkpoints(Footprint(program, sizes, target)), sizes, target)
        region = region_of(_last(footprint.program), footprint)
        program = footprint.program.rewritten(given=swept(region, footprint, Orders(footprint.program, classes)))
    return program


def _last(program: Program) -> Recurrence:
    """One that no other waits for. One that is resumed goes last, since another's sweep may replay it."""
    candidates = outermost(recurrences_in(program.definitions))
    awaited = set(recurrences_in(definitions_under(tensor for own in candidates for tensor in own.operands)))
    return min((own for own in reversed(candidates) if own not in awaited), key=lambda own: own.is_resumed)


def _with_checkpoints(footprint: Footprint) -> Program:
    """The last recurrence, and what follows it, read large histories from recurrences that are resumed."""
    program = footprint.program
    last = _last(program)
    large = [found for found in histories_in_reach(last, footprint) if not found.is_resumed]
    later = dependents(program.outputs, lambda t: isinstance(t, RecurrenceResult) and t.recurrence is last)
    kept: set[Definition] = {t for t in footprint.stored if t not in later and footprint.fits(t, last.length)}
    kept.update(tensor for found in large for tensor in footprint.kept_inside(found))
    large = [found for found in large if footprint.can_resume(found, kept)]
    if not large:
        return program
    kept.update(output for output in program.outputs if output not in later)
    outputs = resuming(program.outputs, dict.fromkeys(large, footprint.interval(large[0])), kept)
    return Program(program.inputs, tuple(outputs), program.budget, program.layouts)
