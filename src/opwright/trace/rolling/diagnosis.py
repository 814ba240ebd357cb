"""Saying why a long loop has stayed unrolled."""

from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from opwright.ir.definitions import Input
from opwright.trace.context import TraceContext
from opwright.trace.names import Origin, Stack, place_of
from opwright.trace.rolling.calls import LEAF, Call, Recorded
from opwright.trace.rolling.progressions import longest_run
from opwright.trace.rolling.repetitions import MOST_CARRIES, progressions_of
from opwright.trace.rolling.replay import unknown_under
from opwright.trace.updates import MOST_PATCHES
from opwright.trace.value import Value

LONG = 64  # steps

PATCHED = f"each step updates a small part of an argument, and up to {MOST_PATCHES} such updates are made one by one"
PINNED = (
    "a backward that is not linear in its gradient comes before a scan, a recurrent layer or an update of a part. "
    "Write the loop with ow.scan"
)
_IRREGULAR = (
    "a Python number changes irregularly from step to step. Put those numbers in a tensor, and index it. "
    "Write `t * dt` for a running sum, and `r ** t` for a running product"
)


def why_unrolled(
    context: TraceContext, made: Iterable[tuple[Value, Origin]], unrolled: Collection[Call], obstacle: str | None
) -> str | None:
    """None unless one place in the body has made many of the `unrolled` calls. An `obstacle` stops every loop."""
    if len(unrolled) < LONG:
        return None
    sites: dict[Stack, dict[Call, None]] = {}
    for value, origin in made:
        if isinstance(value, Recorded) and not origin.position and value.call in unrolled:
            sites.setdefault(origin.stack, {})[value.call] = None
    columns = {stack: list(calls) for stack, calls in sites.items() if len(calls) >= LONG}
    if not columns or (any(map(_reads_many_inputs, columns.values())) and not any(map(_recurs, columns.values()))):
        return None  # it goes through a list of tensors, as an optimizer does
    reasons = ((stack, reason) for stack, column in columns.items() if (reason := _reason(context, column)))
    otherwise = (
        "the steps do not repeat the same operations, with the same settings, on the results of the steps just before "
        f"them (up to {MOST_CARRIES} tensors are carried)"
    )
    first = next(iter(columns))
    stack, reason = (first, obstacle) if obstacle else next(reasons, (first, otherwise))
    times = len(columns[stack])
    return f"{place_of(stack)}this runs {times:,} times in a loop that cannot be rolled up, because {reason}"


def _reason(context: TraceContext, column: Sequence[Call]) -> str | None:
    half = len(column) // 2
    shapes = [[tensor.kind.hints for tensor in (call, *call.operands)] for call in column]
    if sum(a != b for a, b in pairwise(shapes)) > half:
        return "a shape changes from step to step"
    if _reads_many_inputs(column):
        return "each step reads another tensor. Stack those, and index the stack"
    if _reads_many_leaves(column):
        return "each step has a scan or a recurrent layer of its own"
    alike = [call for call in column if call.form is column[half].form]
    for progression in progressions_of(context, alike, may_wrap=True) if len(alike) > half else ():
        start, stop = longest_run(progression.holds)
        if stop - start < len(alike) // 4:
            return _IRREGULAR
    return None


def _leaves(column: Sequence[Call]) -> set[Call]:
    return {operand for call in column for operand in call.operands if operand.form is LEAF}


def _reads_many_leaves(column: Sequence[Call]) -> bool:
    return len(_leaves(column)) > len(column) // 2


def _reads_many_inputs(column: Sequence[Call]) -> bool:
    return sum(isinstance(leaf.value.definition, Input) for leaf in _leaves(column)) > len(column) // 2


def _recurs(column: Sequence[Call]) -> bool:
    return column[len(column) // 2] in unknown_under(column[-1:])
