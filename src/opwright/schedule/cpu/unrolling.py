"""Passes that adjust how far a schedule's loops are unrolled."""

from collections import Counter
from dataclasses import replace
from math import prod

from opwright.ir.definitions import Load
from opwright.ir.expressions import Apply
from opwright.ir.index import Axis
from opwright.ir.kernel.nodes import Kernel, is_nested
from opwright.ir.reductions import Reduce
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.cpu.tiles import nested_rows
from opwright.schedule.record import Schedule, Strategy

_MOST_COPIES = 6000  # of nodes in the generated code


def apply_choices(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """The lanes and the unrolling that a tuning file or a search asks for."""
    choose = context.choose
    lanes = choose("lanes", schedule.lanes, sorted({schedule.lanes, max(2, schedule.lanes // 2)}))
    unroll = {}
    for n, axis in enumerate(schedule.sorted(schedule.unroll)):
        options = (1, 2, 3, 4) if axis in schedule.vector else (1, 2, 3, 4, 6, 8, 12)
        unroll[axis] = choose(f"unroll{n}", schedule.unroll[axis], options)
    return kernel, replace(schedule, lanes=lanes, unroll=unroll)


def tile_nested_reductions(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Compute several nested reductions side by side, as a tile does its own."""
    if schedule.strategy is not Strategy.TILE:
        return kernel, schedule
    unroll = dict(schedule.unroll)
    for reduction in kernel.reductions:
        if is_nested(reduction) and reduction.axes:
            home = schedule.sorted(reduction.axes)[-1]
            if home not in schedule.grid and all(
                unroll.get(a, 1) == 1 for a in reduction.axes - schedule.vector - {home}
            ):
                siblings = sum(home in other.axes for other in kernel.reductions if other.over == reduction.over)
                unroll[home] = max(1, nested_rows(schedule, context.target) // siblings)
    return kernel, replace(schedule, unroll=unroll)


def limit_code_size(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Each unrolled loop around a node multiplies its copies, by its own count and one more for the remainder."""
    counts = Counter(node.axes for node in kernel.nodes if isinstance(node, Apply | Load | Reduce))
    unroll = dict(schedule.unroll)

    def copies(axis: Axis) -> int:
        return unroll.get(axis, 1) + (unroll.get(axis, 1) > 1 or axis in schedule.vector)

    while sum(count * prod(map(copies, axes)) for axes, count in counts.items()) > _MOST_COPIES:
        widest = max(schedule.sorted(unroll), key=unroll.__getitem__, default=None)
        if widest is None or unroll[widest] == 1:
            break
        unroll[widest] //= 2
    return kernel, replace(schedule, unroll=unroll)


def drop_idle_loops(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Where compiling is slow, a tile leaves out the loops that these sizes never enter.

    Not for its rows, which are what varies from call to call, as the tokens of a text do. Any other kernel leaves out
    only the unrolled loop of a narrow image.
    """
    if not context.target.compiles_slowly:
        return kernel, schedule
    sizes = context.sizes
    axes = [axis for axis in kernel.axes if schedule.step(axis) > 1 and not axis.extent.axes]
    even: frozenset[Axis] = frozenset()
    if schedule.strategy is Strategy.TILE:
        axes = [axis for axis in axes if axis in schedule.vector or schedule.step(axis) in (8, schedule.lanes)]
        even = frozenset(axis for axis in axes if sizes.equal(axis.extent % schedule.step(axis), 0))
    else:
        axes = [axis for axis in axes if axis in schedule.vector and len(kernel.axes) > 3]
    short = frozenset(axis for axis in axes if not sizes.at_least(axis.extent, schedule.step(axis)))
    return kernel, replace(schedule, even=even, short=short)
