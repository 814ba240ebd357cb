"""Lists of tensors that loops have made step by step, as parts of what those loops stack."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opwright.ir.index import ONE, IndexLike, index
from opwright.ir.primitives import row_major
from opwright.trace.lowerings.shapes import joins, views
from opwright.trace.rolling.calls import FEWEST_STEPS, Call
from opwright.trace.rolling.repetitions import Repetition
from opwright.trace.value import Value, replaced

_SHORTEST = 4  # tensors in a run


class Place(NamedTuple):
    loop: Repetition
    step: int  # -1 for the initial value of a carry
    slot: int


class Run(NamedTuple):
    """The results of `slots`, at each of `steps`. If it has step -1, they are read as the carries that they become."""

    loop: Repetition
    steps: range
    slots: tuple[int, ...]


def places_in(loop: Repetition) -> dict[Call, Place]:
    places = {call: Place(loop, step, slot) for step, row in enumerate(loop.rows) for slot, call in enumerate(row)}
    return places | {call: places[other] for call, other in loop.stand_ins.items() if other in places}


def pieces_of(items: Sequence[Call], places: Mapping[Call, Place]) -> list[Run | Call]:
    pieces: list[Run | Call] = []
    at = 0
    while at < len(items):
        run = _run_from(items, at, places)
        if run is None:
            pieces.append(items[at])
        else:
            pieces.append(_with_initial(run, pieces))
        at += 1 if run is None else len(run.steps) * len(run.slots)
    return pieces


def _run_from(items: Sequence[Call], at: int, places: Mapping[Call, Place]) -> Run | None:
    if (first := places.get(items[at])) is None:
        return None
    slots = []
    for item in items[at : at + FEWEST_STEPS]:
        if (place := places.get(item)) is None or place.loop is not first.loop:
            return None
        if place.step != first.step:
            break
        slots.append(place.slot)
    else:
        return None
    stride, count = place.step - first.step, 0
    for n in range(at, len(items)):
        steps, slot = divmod(n - at, len(slots))
        if places.get(items[n]) != (first.loop, first.step + steps * stride, slots[slot]):
            break
        count = steps + (slot == len(slots) - 1)
    kinds = {items[at + n].kind.hints for n in range(len(slots))}
    if count < _SHORTEST or len(kinds) > 1:
        return None
    return Run(first.loop, range(first.step, first.step + count * stride, stride), tuple(slots))


def _with_initial(run: Run, before: list[Run | Call]) -> Run:
    """States that are listed before each step start with the initial one, which is taken from `before`."""
    loop, steps, slots = run
    is_before_last = steps.start == 0 and steps.step == 1 and steps.stop < len(loop.rows)
    if is_before_last and len(slots) == 1 and before and before[-1] is loop.initials.get((slots[0], 1)):
        before.pop()
        return Run(loop, range(-1, steps.stop), slots)
    return run


def rows_of(stacked: Sequence[Value], first: IndexLike, stride: int, count: IndexLike) -> Value:
    """Some steps of some stacked results, which take turns."""
    shape = (stacked[0].context.extent(count), *stacked[0].shape[1:])
    parts = [x.view(shape, lambda i: (i[0] * stride + index(first), *i[1:])) for x in stacked]
    return parts[0] if len(parts) == 1 else views.flatten(joins.stack(parts, 1), 0, 1)


def laid_along(rows: Value, dim: int, is_stack: bool, is_result: bool) -> Value:
    """What `stack` or `cat` makes of the rows. A result is contiguous, as theirs are."""
    moved = views.movedim(rows, 0, dim)
    if not is_stack and moved.shape[dim + 1] is ONE:
        moved = views.squeeze(moved, dim + 1)
    elif not is_stack:
        moved = views.reshape(moved, replaced(replaced(moved.shape, dim), dim, moved.shape[dim] * moved.shape[dim + 1]))
    return moved.new(moved.shape, lambda i: row_major(moved.at(i))) if is_result else moved
