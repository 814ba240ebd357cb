"""Replacing each repetition on a tape by one call of a `Loop`, and each use of its steps by one of its outputs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opwright.ir.index import index
from opwright.ir.node import postorder
from opwright.trace.lowerings.shapes.slices import select
from opwright.trace.recording import OnValues
from opwright.trace.rolling.calls import FEWEST_STEPS, LEAF, SEVERAL, Call, Kind, Length, is_fresh
from opwright.trace.rolling.joins import CAT, STACK, as_join
from opwright.trace.rolling.lengths import Lengths
from opwright.trace.rolling.progressions import Progression, is_strided
from opwright.trace.rolling.recorder import Likeness, Recorder
from opwright.trace.rolling.repetitions import Repetition, Role, Wire
from opwright.trace.rolling.replay import Instruction, Loop, Origin, Output, Source, Step, Term
from opwright.trace.rolling.runs import Place, Run, laid_along, pieces_of, places_in, rows_of
from opwright.trace.rolling.staircases import Staircase, staircase

_MOST_PIECES = 8  # that a sequence is put together from

_ROWS, _LAID, _SELECT = OnValues(rows_of), OnValues(laid_along), OnValues(select)


@dataclass(eq=False)
class _Rolled:
    """A loop on the new tape. Its outputs are known only when the whole tape has been rewritten."""

    step: Step
    key: Hashable  # the same for loops that an outer one may repeat
    tensors: list[Call]
    numbers: list[Any]
    carries: dict[tuple[int, int], int]  # by slot and lag
    from_carries: set[int]  # the slots that can be computed again from the carries that leave their step
    call: Call
    outputs: dict[Output, Call] = field(default_factory=dict)


def rollable(loops: Sequence[Repetition]) -> list[Repetition]:
    """Those whose sequences come from the loops before them. Layers that have their own weights are left out."""
    places: dict[Call, Place] = {}
    kept = []
    for loop in sorted(loops, key=lambda loop: loop.start):
        if loop.is_small and loop.initials:  # one without carries may hold the sequence of another
            continue
        if all(len(pieces_of(items, places)) <= _MOST_PIECES for items in _sequences(loop)):
            kept.append(loop)
            places |= places_in(loop)
    return kept


def _sequences(loop: Repetition) -> list[tuple[Call, ...]]:
    return list(dict.fromkeys(loop.operands(slot, n) for slot, n in loop.wired(Role.SEQUENCE)))


class Rewriter:
    def __init__(self, recorder: Recorder, likeness: Likeness, lengths: Lengths) -> None:
        self.new: dict[Call, Call] = {}
        self._recorder, self._likeness, self._lengths = recorder, likeness, lengths
        self._tape: list[Call] = []
        self._places: dict[Call, Place] = {}  # of the loops that are on the new tape
        self._rolled: dict[Repetition, _Rolled] = {}

    def rewritten(self, tape: Sequence[Call], loops: Sequence[Repetition], roots: Sequence[Call]) -> list[Call]:
        done = 0
        for loop in loops:
            own = places_in(loop)
            for call in tape[done : loop.stop]:
                if call not in own:
                    self._copied(call)
            self._add(loop)
            self._places |= own
            done = loop.stop
        for call in (*tape[done:], *roots):
            self._copied(call)
        return self._with_outputs()

    def _copied(self, root: Call) -> Call:
        """The call on the new tape that has this one's value. A loop's calls are copied only if they are used alone."""
        new = self.new

        def needs(call: Call) -> list[Call]:
            if call in new or self._is_output(call):
                return []
            return [piece for piece in self._pieces(call) or call.operands if isinstance(piece, Call)]

        for call in postorder([root], needs):
            if call in new:
                continue
            if call.form is LEAF:
                new[call] = call
            elif self._is_output(call):
                new[call] = self._of_step(self._places[call])
            elif (pieces := self._pieces(call)) and (join := as_join(call.form.function, *call.arguments())):
                new[call] = self._joined(pieces, join.dim, join.is_stack, is_result=True)
            else:
                new[call] = call.with_operands([new[operand] for operand in call.operands])
                self._tape.append(new[call])
        return new[root]

    def _is_output(self, call: Call) -> bool:
        place = self._places.get(call)
        return place is not None and place.slot not in self._rolled[place.loop].from_carries

    def _pieces(self, call: Call) -> list[Run | Call] | None:
        """If it joins the steps of a loop."""
        if len(call.operands) < FEWEST_STEPS // 2 or as_join(call.form.function, *call.arguments()) is None:
            return None
        pieces = pieces_of(call.operands, self._places)
        return pieces if len(pieces) < len(call.operands) else None

    def _of_step(self, place: Place) -> Call:
        rolled, count = self._rolled[place.loop], len(place.loop.rows)
        source, kind = Source(Origin.INSTRUCTION, place.slot), place.loop.rows[-1][place.slot].kind
        if (carry := rolled.carries.get((place.slot, count - place.step))) is not None:
            return self._output(rolled, Output(Source(Origin.CARRY, carry), False), kind)
        if place.step == count - 1:
            return self._output(rolled, Output(source, False), kind)
        stacked = self._stacked(place.loop, source, kind)
        return self._recorder.call(self._tape, _SELECT, stacked, 0, Length(self._time(place.loop, place.step)))

    def _time(self, loop: Repetition, step: int) -> int:
        return len(loop.rows) - 1 - step if self._rolled[loop].step.is_reversed else step

    def _stacked(self, loop: Repetition, source: Source, row: Kind) -> Call:
        kind = self._recorder.kind((index(len(loop.rows)), *row.shape), row.dtype)
        return self._output(self._rolled[loop], Output(source, True), kind)

    def _output(self, rolled: _Rolled, output: Output, kind: Kind) -> Call:
        return rolled.outputs.setdefault(output, Call(LEAF, (rolled.call,), (), kind))

    def _joined(self, pieces: Sequence[Run | Call], dim: int, is_stack: bool, is_result: bool) -> Call:
        parts = []
        for piece in pieces:
            if isinstance(piece, Call):
                own = self._copied(piece)
                parts.append(self._recorder.call(self._tape, STACK, [own], dim) if is_stack else own)
            elif is_stack and not dim and not is_result:
                parts.append(self._rows(piece))
            else:
                is_whole = is_result and len(pieces) == 1
                parts.append(self._recorder.call(self._tape, _LAID, self._rows(piece), dim, is_stack, is_whole))
        return parts[0] if len(parts) == 1 else self._recorder.call(self._tape, CAT, parts, dim)

    def _rows(self, run: Run) -> Call:
        loop, steps, rolled = run.loop, run.steps, self._rolled[run.loop]
        sources = [Source(Origin.INSTRUCTION, slot) for slot in run.slots]
        if steps.start < 0:
            sources, steps = [Source(Origin.CARRY, rolled.carries[run.slots[0], 1])], range(steps.stop + 1)
        kinds = [loop.rows[-1][slot].kind for slot in run.slots]
        stacked = [self._stacked(loop, source, kind) for source, kind in zip(sources, kinds, strict=True)]
        first, stride = self._time(loop, steps.start), self._stride(run)
        if (first, stride, len(steps), len(stacked)) == (0, 1, len(loop.rows), 1):
            return stacked[0]
        self._lengths.note(len(steps), [stride])
        return self._recorder.call(self._tape, _ROWS, stacked, Length(first), stride, Length(len(steps)))

    def _stride(self, run: Run) -> int:
        """In time."""
        return -run.steps.step if self._rolled[run.loop].step.is_reversed else run.steps.step

    def _add(self, loop: Repetition) -> None:
        count, sequences = len(loop.rows), _sequences(loop)
        runs = [piece for items in sequences for piece in pieces_of(items, self._places) if isinstance(piece, Run)]
        numbers = [each for progressions in loop.numbers for each in progressions]
        strides = [*map(self._stride, runs), *(stride for _, stride in loop.subscripts)]
        is_reversed = sum(1 if stride > 0 else -1 for stride in strides) < 0
        self._lengths.note(count, strides, [first for first, stride in loop.subscripts if stride == 1])

        carries = {key: n for n, key in enumerate(sorted(loop.initials))}
        invariants = list(dict.fromkeys(loop.rows[-1][slot].operands[n] for slot, n in loop.wired(Role.INVARIANT)))

        def source(slot: int, n: int, wire: Wire) -> Source:
            if wire.role is Role.INVARIANT:
                return Source(Origin.INVARIANT, invariants.index(loop.rows[-1][slot].operands[n]))
            if wire.role is Role.SEQUENCE:
                return Source(Origin.SEQUENCE, sequences.index(loop.operands(slot, n)))
            return earlier(wire.slot, wire.lag)

        def earlier(slot: int, lag: int) -> Source:
            return Source(Origin.CARRY, carries[slot, lag]) if lag else Source(Origin.INSTRUCTION, slot)

        instructions = tuple(
            Instruction(
                call.form,
                tuple(source(slot, n, wire) for n, wire in enumerate(loop.wiring[slot])),
                tuple(Term(each.formula, len(each.parameters), _follows_time(each)) for each in loop.numbers[slot]),
                call.kind,
            )
            for slot, call in enumerate(loop.rows[-1])
        )
        step = Step(instructions, tuple(earlier(slot, lag - 1) for slot, lag in carries), len(invariants), is_reversed)
        tensors = [self._copied(call) for call in (*map(loop.initials.__getitem__, carries), *invariants)]
        for items in sequences:
            tensors.append(self._joined(pieces_of(items[:: -1 if is_reversed else 1], self._places), 0, True, False))
        parameters = [number for each in numbers for number in _parameters(each, count, is_reversed)]
        alike = [(self._likeness.of_form(each.form), each.sources, each.terms) for each in instructions]
        key, call, own = (*alike, *step[1:]), Call(LEAF, (), (), SEVERAL), [Length(count), *parameters]
        self._tape.append(call)
        self._rolled[loop] = _Rolled(step, key, tensors, own, carries, _from_carries(loop), call)

    def _with_outputs(self) -> list[Call]:
        """Loops with the same step get the same outputs, so that they have one form."""
        shared: dict[Hashable, tuple[Step, dict[Output, Kind]]] = {}
        for rolled in self._rolled.values():
            shared.setdefault(rolled.key, (rolled.step, {}))[1].update((o, c.kind) for o, c in rolled.outputs.items())
        items: dict[Call, list[Call]] = {}
        for rolled in self._rolled.values():
            (step, kinds), call = shared[rolled.key], rolled.call
            arguments = [rolled.tensors, rolled.numbers]
            call.form, call.operands, call.numbers = self._recorder.taken_apart(Loop(step, tuple(kinds)), arguments, {})
            items[call] = [self._output(rolled, output, kind) for output, kind in kinds.items()]
            for n, item in enumerate(items[call]):
                item.form = self._recorder.item(n)
        return [each for call in self._tape for each in (call, *items.get(call, ()))]


def _follows_time(number: Progression) -> bool:
    return is_strided(number) or number.formula is staircase


def _parameters(number: Progression, count: int, is_reversed: bool) -> Sequence[Any]:
    if not (is_reversed and _follows_time(number)):
        return number.parameters
    if number.formula is staircase:
        return Staircase(*number.parameters).from_step(count - 1).backwards().marked()
    first: Any
    first, slope = number.parameters
    last = first + slope * (count - 1)
    return Length(last) if isinstance(last, int) else last, -slope


def _from_carries(loop: Repetition) -> set[int]:
    """None has a backward that the user wrote, whose copy would get only a part of the cotangent."""
    carried, found = {slot for slot, _ in loop.initials}, set[int]()
    for slot, wires in enumerate(loop.wiring):
        results = [wire for wire in wires if wire.role is Role.RESULT]
        is_known = all(not wire.lag and (wire.slot in carried or wire.slot in found) for wire in results)
        if is_known and slot not in carried and not is_fresh(loop.rows[-1][slot].form):
            found.add(slot)
    return found
