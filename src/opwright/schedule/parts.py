"""Cutting the range of a reduction into parts. They depend on sizes alone, so the thread count changes no bit."""

from dataclasses import replace

from opwright.ir.expressions import TRUE, Expr, NotNegative
from opwright.ir.index import ONE, Axis, Index, Least, ceil_div, flatten, index, volume
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes
from opwright.schedule.kernel import PART, Kernel, Write
from opwright.schedule.limits import PARALLEL_WORK
from opwright.schedule.record import Schedule

_PART_WORK = PARALLEL_WORK // 2
_PART_ROWS = 64  # added one after another in memory
_PART_PANEL = 1024


def cut_into_parts(kernel: Kernel, schedule: Schedule, sizes: Sizes) -> tuple[Kernel, Schedule]:
    order = list(schedule.order)
    loops = schedule.sorted(next(write for write in kernel.writes if write.reducer).loops)
    candidates = [axis for axis in loops if axis in kernel.summed and axis in kernel.outer]

    def length_of(axis: Axis) -> Index:
        inside = loops[loops.index(axis) + 1 :]
        if schedule.strategy == "Tile":
            return ceil_div(_PART_PANEL, volume(inside))
        if not kernel.summed.issuperset(inside):
            return ceil_div(_PART_ROWS, volume(kernel.summed.intersection(inside)))
        return ceil_div(_PART_WORK, volume(inside) * schedule.step(axis)) * schedule.step(axis)

    axis = next((a for a in reversed(candidates) if sizes.at_least(a.extent, length_of(a))), candidates[0])
    length = length_of(axis)
    part = Axis("p", ceil_div(axis.extent, length))
    offset = Axis(f"{axis.name}r", Least.build(length, axis.extent - index(part) * length))
    place = order.index(axis)
    counted = [other for other in order[:place] if other in kernel.summed] + [part]
    if schedule.strategy == "Tile":  # outermost, since each part packs its own panels
        order = counted + [offset if other is axis else other for other in order if other not in counted]
        grid = (*counted, *schedule.grid)
    else:
        order[place : place + 1] = [part, offset]
        grid = tuple(order[: place + 1])

    number = flatten(map(index, counted), (other.extent for other in counted))
    kernel = kernel.rewritten({axis: index(part) * length + offset}).rewritten({PART: number})
    within = kernel.summed - set(counted)
    grid = tuple(other for other in grid if other.extent is not ONE)
    schedule = replace(schedule.renamed(axis, offset), order=tuple(order), grid=grid, parts=volume(counted))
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
