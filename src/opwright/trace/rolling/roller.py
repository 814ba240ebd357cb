"""Rolling up all the loops on a tape, from the innermost out, and lowering the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.trace.rolling.appends import with_one_join
from opwright.trace.rolling.calls import FEWEST_STEPS, Call
from opwright.trace.rolling.domains import REFUSALS
from opwright.trace.rolling.lengths import Lengths
from opwright.trace.rolling.periods import Stretch, stretches
from opwright.trace.rolling.recorder import Likeness, Recorder
from opwright.trace.rolling.repetitions import Repetition, repetition_in
from opwright.trace.rolling.replay import Irregular, Loop, lowered, unknown_under
from opwright.trace.rolling.rewriting import Rewriter, rollable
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
    context, renamings = recorder.context, list[Renaming]()
    lengths, forwarder = Lengths(context), Forwarder(recorder)

    def ends() -> list[Any]:
        return [_renamed(root, renamings) for root in roots]

    if (joined := with_one_join(recorder, tape, roots)) is not None:
        tape, renamings = joined[0], [joined[1]]
    if (forwarded := forwarder.rewritten(tape, ends())) is not None:
        tape, renamings = forwarded, [*renamings, forwarder.new]
    while loops := _loops_in(tape, recorder, likeness := Likeness(context)):
        rewriter = Rewriter(recorder, likeness, lengths)
        tape = rewriter.rewritten(tape, loops, ends())
        renamings.append(rewriter.new)

    while renamings and any(isinstance(call.form.function, Loop) for call in unknown_under(ends())):
        if len(unknown_under(ends())) > most_calls:
            break
        before = context.fork()
        try:
            symbolic = (lengths if is_symbolic else Lengths(context)).symbolic(ends())
            return Rolled([*renamings, symbolic], lowered(context, [symbolic[end] for end in ends()], {}))
        except (Irregular, *REFUSALS):  # an outer loop may fail where those inside it do not
            context.go_back_to(before)
            renamings.pop()
    return None


def _renamed(call: Call | None, renamings: Sequence[Renaming]) -> Call | None:
    for renaming in renamings:
        if (call := renaming.get(call)) is None:  # type: ignore[arg-type]
            break
    return call


def _loops_in(tape: Sequence[Call], recorder: Recorder, likeness: Likeness) -> list[Repetition]:
    """They do not overlap. Where they would, the one with the shortest period is taken."""
    for position, call in enumerate(tape):
        call.position = position
    forms = np.array([likeness.of_form(call.form) for call in tape], np.int64)
    if len(forms) < FEWEST_STEPS or np.bincount(forms).max() < FEWEST_STEPS - 2:
        return []
    found: dict[Stretch, Repetition | None] = dict.fromkeys(stretches(recorder.context, tape, forms))
    tried: set[Stretch] = set()
    while True:
        is_taken, chosen = np.zeros(len(tape), bool), {}
        for stretch in found:
            middle = slice(stretch.start + stretch.period, stretch.stop - stretch.period)
            if stretch not in tried and not is_taken[middle].any():
                tried.add(stretch)
                found[stretch] = repetition_in(stretch, tape, recorder, likeness)
            if (loop := found[stretch]) is not None and not is_taken[loop.start : loop.stop].any():
                is_taken[loop.start : loop.stop], chosen[loop] = True, stretch
        if loops := rollable(list(chosen)):
            return loops
        if not chosen:
            return []
        found |= dict.fromkeys(chosen.values())
