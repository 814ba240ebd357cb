"""Rolling up all the loops on a tape, from the innermost out, and lowering the result."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opwright.trace.rolling.appends import with_one_join
from opwright.trace.rolling.calls import FEWEST_STEPS, LEAF, PEELED, Call
from opwright.trace.rolling.domains import REFUSALS
from opwright.trace.rolling.lengths import Lengths
from opwright.trace.rolling.periods import Stretch, stretches
from opwright.trace.rolling.recorder import Likeness, Recorder
from opwright.trace.rolling.repetitions import Repetition, repetition_in
from opwright.trace.rolling.replay import Irregular, Loop, lowered, unknown_under
from opwright.trace.rolling.rewriting import Rewriter, rollable
from opwright.trace.rolling.staircases import staircase
from opwright.trace.rolling.subscripts import is_subscript, is_write
from opwright.trace.rolling.writes import Forwarder

Renaming = Mapping[Call, Call]


@dataclass(frozen=True)
class Rolled:
    renamings: Sequence[Renaming]  # from each tape to the next
    values: Mapping[Call, Any]  # of the calls on the last

    def value(self, call: Call) -> Any:
        """None if nothing needs it, or it is inside a loop."""
        return self.values.get(_renamed(call, self.renamings))  # type: ignore[arg-type]


def rolled(
    recorder: Recorder, tape: Sequence[Call], roots: Sequence[Call], most_calls: int, is_symbolic: bool
) -> Rolled | None:
    """None unless the roots come from a loop that can be rolled up, and from no more than `most_calls` after that.

    With `is_symbolic`, lengths are written as sizes, which changes the sizes that the context takes to be equal.
    """
    if len(tape) < FEWEST_STEPS:
        return None
    tape, joins = with_one_join(recorder, tape, roots) or (tape, None)
    start = _Tape(tape, roots, () if joins is None else (joins,))
    for may_wrap in (True, False):
        has_wrapped = False
        for search in _searches(recorder, start, may_wrap):
            if (found := search.lowered(most_calls, is_symbolic)) is not None:
                return found
            has_wrapped |= bool(search.wrapping)
        if not has_wrapped:
            break
    return None


class _Tape(NamedTuple):
    calls: Sequence[Call]
    roots: Sequence[Call]  # on the first tape
    renamings: tuple[Renaming, ...]  # from that to this one

    def forwarded_by(self, forwarder: Forwarder) -> "_Tape":
        calls = forwarder.rewritten(self.calls, _ends(self.roots, self.renamings))
        return self if calls is None else _Tape(calls, self.roots, (*self.renamings, forwarder.new))


class _Search:
    """The loops on one tape, rolled up from the innermost out."""

    def __init__(self, recorder: Recorder, start: _Tape, may_wrap: bool) -> None:
        self.loops = 0
        self.wrapping: set[int] = set()  # the renamings that roll up a loop with a staircase
        self._context, self._lengths = recorder.context, Lengths(recorder.context)
        tape, self._roots, self._renamings = start.calls, start.roots, list(start.renamings)
        while loops := _loops_in(tape, recorder, likeness := Likeness(self._context), may_wrap):
            self.loops += len(loops)
            if any(loop.staircases for loop in loops):
                self.wrapping.add(len(self._renamings))
            rewriter = Rewriter(recorder, likeness, self._lengths)
            tape = rewriter.rewritten(tape, loops, _ends(self._roots, self._renamings))
            self._renamings.append(rewriter.new)

    @cached_property
    def steps_left(self) -> int:
        """About how many are still unrolled. Subscripts do not count, since each carry may start from one."""
        calls = unknown_under(_ends(self._roots, self._renamings))
        forms = Counter(call.form for call in calls if call.form is not LEAF and not is_subscript(call))
        return max(forms.values(), default=0)

    def rolls_more_than(self, other: "_Search") -> bool:
        return self.steps_left + FEWEST_STEPS <= other.steps_left

    def lowered(self, most_calls: int, is_symbolic: bool) -> Rolled | None:
        context, renamings = self._context, self._renamings
        while renamings:
            calls = unknown_under(ends := _ends(self._roots, renamings))
            if len(calls) > most_calls or not any(isinstance(call.form.function, Loop) for call in calls):
                break
            before = context.fork()
            try:
                symbolic = (self._lengths if is_symbolic else Lengths(context)).symbolic(ends)
                return Rolled([*renamings, symbolic], lowered(context, [symbolic[end] for end in ends], {}))
            except (Irregular, *REFUSALS):  # an outer loop may fail where those inside it do not
                context.go_back_to(before)
                renamings.pop()
                if len(renamings) in self.wrapping:  # its parts may roll up without the staircase
                    break
        return None


def _searches(recorder: Recorder, start: _Tape, may_wrap: bool) -> Iterator[_Search]:
    """The best first. Writes are forwarded, unless carrying their tensor rolls up more steps, or takes fewer loops."""

    def carrying(writes: Collection[Call]) -> _Search:
        return _Search(recorder, start.forwarded_by(Forwarder(recorder, writes)), may_wrap)

    tape = start.forwarded_by(forwarder := Forwarder(recorder))
    delayed, read_back = forwarder.delayed(), forwarder.read_back()
    carried = carrying(delayed) if delayed else None
    if carried and carried.loops == 1 and carried.steps_left < FEWEST_STEPS:  # none can be better
        yield carried
        carried = None
    best = forwarded = _Search(recorder, tape, may_wrap)
    if carried:
        is_simpler = 0 < carried.loops < forwarded.loops and not forwarded.rolls_more_than(carried)
        best = carried if is_simpler or carried.rolls_more_than(forwarded) else forwarded
    if best.steps_left >= 2 * FEWEST_STEPS and read_back != delayed:
        carried = carrying(read_back)
        best = carried if carried.rolls_more_than(best) else best
    yield from dict.fromkeys([best, forwarded])


def _ends(roots: Sequence[Call], renamings: Sequence[Renaming]) -> list[Any]:
    return [_renamed(root, renamings) for root in roots]


def _renamed(call: Call | None, renamings: Sequence[Renaming]) -> Call | None:
    for renaming in renamings:
        if (call := renaming.get(call)) is None:  # type: ignore[arg-type]
            break
    return call


def _loops_in(tape: Sequence[Call], recorder: Recorder, likeness: Likeness, may_wrap: bool) -> list[Repetition]:
    """They do not overlap. Where they would, the one with the shortest period is taken."""
    for position, call in enumerate(tape):
        call.position = position
    forms = np.array([likeness.of_form(call.form) for call in tape], np.int64)
    if len(forms) < FEWEST_STEPS or np.bincount(forms).max() < FEWEST_STEPS - 2:
        return []
    found: dict[Stretch, Repetition | None] = {
        stretch: None for stretch in stretches(recorder.context, tape, forms) if may_wrap or not stretch.may_wrap
    }
    tried: set[Stretch] = set()
    while True:
        is_taken, chosen = np.zeros(len(tape), bool), {}
        for is_last_resort, stretch in product((False, True), found):
            middle = slice(stretch.start + stretch.period, stretch.stop - stretch.period)
            if stretch not in tried and not is_taken[middle].any():
                tried.add(stretch)
                found[stretch] = repetition_in(stretch, tape, recorder, likeness)
            if (loop := found[stretch]) is None or is_taken[loop.start : loop.stop].any():
                continue
            if not stretch.may_wrap or (loop.staircases and (is_last_resort or _is_one_loop(loop, recorder))):
                is_taken[loop.start : loop.stop], chosen[loop] = True, stretch
        if loops := rollable(list(chosen)):
            return loops
        if not chosen:
            return []
        found |= dict.fromkeys(chosen.values())


def _is_one_loop(loop: Repetition, recorder: Recorder) -> bool:
    """Nested loops make staircases too, as do loops that follow each other. Each of those has a length of its own."""
    count, strides = len(loop.rows), {1, *(abs(stride) for _, stride in loop.subscripts)}
    sizes = recorder.context.fixed_sizes().values()
    if any(abs(size / stride - count) <= PEELED for size in sizes for stride in strides):
        return True
    slots = zip(loop.rows[-1], loop.numbers, strict=True)
    if any(is_write(call.form.function) and each.formula is staircase for call, own in slots for each in own):
        return True
    periods = [each.period for each in loop.staircases]
    return all(count > 2 * period and PEELED < count % period < period - PEELED for period in periods)
