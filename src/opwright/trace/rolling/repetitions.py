"""Proving that calls repeat: that each step is the one before it, with the next numbers and the next operands."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opwright.ir.dtypes import FLOAT32, FLOAT64
from opwright.trace.context import TraceContext
from opwright.trace.rolling.calls import FEWEST_STEPS, SEVERAL, Call, is_fresh
from opwright.trace.rolling.domains import domain_around
from opwright.trace.rolling.first_steps import FirstSteps, is_pointwise
from opwright.trace.rolling.periods import Stretch
from opwright.trace.rolling.progressions import Progression, affine, constant, fit, is_strided, longest_run
from opwright.trace.rolling.recorder import Likeness, Recorder
from opwright.trace.rolling.replay import Loop
from opwright.trace.rolling.staircases import Staircase, staircase
from opwright.trace.rolling.subscripts import from_the_start

MOST_CARRIES = 64
_FEWEST_CALLS = 128

Row = Sequence[Call]  # the calls of one step. A call's place in its row is its slot.


class Role(enum.Enum):
    RESULT = enum.auto()  # of a call in this step or an earlier one
    INVARIANT = enum.auto()
    SEQUENCE = enum.auto()  # another tensor from outside the loop at each step


class Wire(NamedTuple):
    """Where an operand comes from."""

    role: Role
    slot: int = 0
    lag: int = 0


Wiring = list[list[Wire]]
Initials = dict[tuple[int, int], Call]  # by slot and lag, what stands for the results of steps before the first


@dataclass(eq=False)
class Repetition:
    rows: list[Row]
    stand_ins: Mapping[Call, Call]  # for a call on the tape, another in a row that has its value
    wiring: Wiring
    initials: Initials
    numbers: list[list[Progression]]

    @property
    def start(self) -> int:
        return self.rows[0][0].position

    @property
    def stop(self) -> int:
        return self.rows[-1][-1].position + 1

    @property
    def is_small(self) -> bool:
        """Unrolled, it compiles as soon, and may run faster."""
        return len(self.rows) < 2 * FEWEST_STEPS and len(self.rows) * len(self.wiring) < _FEWEST_CALLS

    @property
    def staircases(self) -> list[Staircase]:
        return [Staircase(*each.parameters) for own in self.numbers for each in own if each.formula is staircase]

    @property
    def subscripts(self) -> list[tuple[Any, int]]:
        """The first value and the stride of each int that is affine."""
        return [each.parameters for own in self.numbers for each in own if is_strided(each)]

    def operands(self, slot: int, operand: int) -> tuple[Call, ...]:
        return tuple([row[slot].operands[operand] for row in self.rows])

    def wired(self, role: Role) -> list[tuple[int, int]]:
        """The slot and the position of each operand that has this role."""
        return [(slot, n) for slot, own in enumerate(self.wiring) for n, wire in enumerate(own) if wire.role is role]


def repetition_in(stretch: Stretch, tape: Sequence[Call], recorder: Recorder, likeness: Likeness) -> Repetition | None:
    """The calls on the tape know their positions."""
    period = stretch.period
    if (start := _first_cut(stretch, tape)) is None:
        return None
    rows: list[Row] = [tape[at : at + period] for at in range(start, stretch.stop - period + 1, period)]
    wiring = _wiring_of(rows)
    wires = [wire for wires in wiring for wire in wires if wire.role is Role.RESULT]
    lags = {wire.slot: wire.lag for wire in sorted(wires, key=lambda wire: wire.lag)}
    if sum(lags.values()) > MOST_CARRIES or any(is_fresh(c.form) and lags.get(n) != 0 for n, c in enumerate(rows[0])):
        return None

    earlier, reach = FirstSteps(tape, recorder, likeness), max(lags.values(), default=0) + 2
    for _ in range(reach):
        row = earlier.row_like(rows[-1], rows[0][0].position)
        if row is None or _initials([row, *rows[:reach]], wiring, earlier.stand_ins) is None:
            break
        rows.insert(0, row)

    while len(rows) >= FEWEST_STEPS:
        holds, numbers = np.ones(len(rows), bool), []
        for calls in zip(*rows, strict=True):
            column = from_the_start(recorder.context, calls) if stretch.may_wrap else calls
            numbers.append(progressions_of(recorder.context, column, stretch.may_wrap))
            holds &= _follows(column, numbers[-1], recorder, likeness)
        if holds.all():
            initials = _initials(rows, wiring, earlier.stand_ins)
            return None if initials is None else Repetition(rows, earlier.stand_ins, wiring, initials, numbers)
        rows = rows[slice(*longest_run(holds))]
    return None


def _first_cut(stretch: Stretch, tape: Sequence[Call]) -> int | None:
    """Where the first whole step of the stretch starts.

    If the forms repeat a whole number of times, those are the body's own steps. Otherwise the steps are cut where the
    fewest values cross.
    """
    period, stop = stretch.period, stretch.stop
    spans: dict[int, int] = {}
    for call in tape[stop - period : stop]:
        for operand, before in zip(call.operands, tape[call.position - period].operands, strict=True):
            if operand.position - before.position == period and operand.position >= stretch.start:
                slot = (operand.position - stop) % period
                spans[slot] = max(spans.get(slot, 0), call.position - operand.position)
    crossings = np.zeros(period)
    for slot, span in spans.items():
        source = tape[stop - period + slot]
        cost = np.inf if source.kind is SEVERAL or is_fresh(source.form) else 1  # neither can be carried
        crossings[(slot + 1 + np.arange(min(span, period))) % period] += cost
    natural, phase = (stretch.alike_from - stop) % period, 0
    if natural or crossings[0] == np.inf:
        phase = min(range(period), key=lambda cut: (crossings[cut], cut != 0, cut != natural))
    return None if crossings[phase] == np.inf else stretch.start + (stop + phase - stretch.start) % period


def _wiring_of(rows: Sequence[Row]) -> Wiring:
    """As the last two steps have it."""
    start, period = rows[0][0].position, len(rows[0])

    def wire(operand: Call, before: Call) -> Wire:
        if operand is before:
            return Wire(Role.INVARIANT)
        if operand.position - before.position != period or operand.position < start:
            return Wire(Role.SEQUENCE)
        step, slot = divmod(operand.position - start, period)
        return Wire(Role.RESULT, slot, len(rows) - 1 - step)

    return [list(map(wire, call.operands, before.operands)) for call, before in zip(rows[-1], rows[-2], strict=True)]


def _initials(rows: Sequence[Row], wiring: Wiring, stand_ins: Mapping[Call, Call]) -> Initials | None:
    """None unless every operand of every step is where the wiring says."""
    initials: Initials = {}
    columns = list(zip(*rows, strict=True))
    for column, wires in zip(columns, wiring, strict=True):
        for n, (role, slot, lag) in enumerate(wires):
            operands = [call.operands[n] for call in column]
            if role is Role.INVARIANT and operands.count(operands[0]) < len(operands):
                return None
            if role is not Role.RESULT:
                continue
            if any(initials.setdefault((slot, lag - t), call) is not call for t, call in enumerate(operands[:lag])):
                return None
            pairs = zip(operands[lag:], columns[slot], strict=False)
            if any(read is not made and stand_ins.get(read) is not made for read, made in pairs):
                return None
    return initials


def progressions_of(context: TraceContext, column: Sequence[Call], may_wrap: bool) -> list[Progression]:
    """One for each number of these calls, which have one form."""
    types = {call.kind.dtype.compute for call in (column[0], *column[0].operands * is_pointwise(column[0]))}
    is_rounded = FLOAT32 in types and FLOAT64 not in types
    numbers = zip(*(call.numbers for call in column), strict=True)
    return [fit(context, each, is_rounded, may_wrap) for each in numbers] if column[0].numbers else []


def _follows(
    column: Sequence[Call], progressions: Sequence[Progression], recorder: Recorder, likeness: Likeness
) -> np.ndarray:
    """Which of a slot's calls have the numbers that are predicted, and are lowered as the middle one is."""
    middle, holds = column[len(column) // 2], np.ones(len(column), bool)
    for progression in progressions:
        holds &= progression.holds
    if any(call.kind is not middle.kind for call in column):
        holds &= [likeness.of_kind(call.kind) == likeness.of_kind(middle.kind) for call in column]
    varying = [n for n, progression in enumerate(progressions) if progression.formula is not constant]
    if isinstance(middle.form.function, Loop):
        return holds & (0 not in varying)  # its length
    if not varying or holds.sum() < FEWEST_STEPS:
        return holds
    context, outcome = recorder.context, recorder.outcome(middle.form, middle.operands, middle.numbers)
    kinds = [operand.kind for operand in middle.operands]
    numbers = list(zip(*(call.numbers for call in column), strict=True))
    ints = [n for n in varying if progressions[n].formula in (affine, staircase)]
    least = dict.fromkeys(varying) | {n: min(map(context.hint, numbers[n])) for n in ints}
    if (domain := domain_around(context, middle.form, kinds, middle.numbers, least, outcome)) is None:
        return holds & False
    domain = replace(domain, constants=[])
    return holds & [domain.contains(call.numbers) for call in column]
