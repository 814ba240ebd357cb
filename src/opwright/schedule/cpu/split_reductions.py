"""Cutting the range of a split reduction. The splits depend on sizes alone, so the thread count changes no bit."""

from dataclasses import replace

from opwright.ir.expressions import TRUE, Expr, NotNegative
from opwright.ir.index import ONE, Axis, Index, Least, ceil_div, flatten, index, volume
from opwright.ir.kernel.buckets import PARALLEL_WORK, SPLIT_ROWS
from opwright.ir.kernel.nodes import SPLIT, Kernel, Write
from opwright.ir.reductions import Reduce
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.record import Schedule, Strategy

_SPLIT_WORK = PARALLEL_WORK // 2
_SPLIT_PANEL = 1024


def split_range(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    if not kernel.summed:
        return kernel, schedule
    sizes, order = context.sizes, list(schedule.order)
    loops = schedule.sorted(next(write for write in kernel.writes if write.reducer).loops)
    candidates = [axis for axis in loops if axis in kernel.summed and axis in kernel.outer]

    def length_of(axis: Axis) -> Index:
        inside = loops[loops.index(axis) + 1 :]
        if schedule.strategy is Strategy.TILE:
            return ceil_div(_SPLIT_PANEL, volume(inside))
        if not kernel.summed.issuperset(inside):
            return ceil_div(SPLIT_ROWS, volume(kernel.summed.intersection(inside)))
        return ceil_div(_SPLIT_WORK, volume(inside) * schedule.step(axis)) * schedule.step(axis)

    axis = next((a for a in reversed(candidates) if sizes.at_least(a.extent, length_of(a))), candidates[0])
    length = length_of(axis)
    split = Axis("p", ceil_div(axis.extent, length))
    offset = Axis(f"{axis.name}r", Least.build(length, axis.extent - index(split) * length))
    place = order.index(axis)
    counted = [other for other in order[:place] if other in kernel.summed] + [split]
    if schedule.strategy is Strategy.TILE:  # outermost, since each split packs its own panels
        order = counted + [offset if other is axis else other for other in order if other not in counted]
        grid = (*counted, *schedule.grid)
    else:
        order[place : place + 1] = [split, offset]
        grid = tuple(order[: place + 1])

    number = flatten(map(index, counted), (other.extent for other in counted))
    kernel = kernel.rewritten({axis: index(split) * length + offset}).rewritten({SPLIT: number})
    within = kernel.summed - set(counted)
    grid = tuple(other for other in grid if other.extent is not ONE)
    schedule = replace(schedule.renamed(axis, offset), order=tuple(order), grid=grid, splits=volume(counted))
    writes = tuple(_accumulated(write, within, schedule) if write.reducer else write for write in kernel.writes)
    return replace(kernel, writes=writes), schedule


def _accumulated(write: Write, summed: frozenset[Axis], schedule: Schedule) -> Write:
    """The innermost summed loops accumulate in registers, and any outside a kept loop in memory."""
    loops = list(schedule.sorted(write.loops))
    over: list[Axis] = []
    while loops and loops[-1] in summed:
        over.insert(0, loops.pop())
    fresh: Expr = TRUE
    for axis in loops:
        if axis in summed:
            fresh = fresh & NotNegative(-index(axis))
    value = Reduce.build(write.reducer, tuple(over), write.value)
    reducer = write.reducer if summed.intersection(loops) else None
    return write.changed(loops=tuple(loops), value=value, reducer=reducer, fresh=fresh)
