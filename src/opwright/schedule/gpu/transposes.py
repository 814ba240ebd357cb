"""A Map on a GPU whose tensors are contiguous along two different axes.

A work-group takes a square of elements, which its work-items can cover in either direction. What lies across the main
direction is read or written in its own, and transposed in shared memory.
"""

from dataclasses import replace

from opwright.ir.definitions import Load, is_local, reads_data
from opwright.ir.expressions import TRUE, Expr
from opwright.ir.index import ONE, Axis, Index, ceil_div, index, substitute
from opwright.ir.kernel.nodes import Kernel, SharedTile, StageLoad
from opwright.ir.kernel.traits import best_vector_axis, cost, crossed_axis
from opwright.ir.node import rewrite
from opwright.ir.reductions import bound_axes
from opwright.ir.sizes import Sizes
from opwright.schedule.context import Scheduled
from opwright.schedule.gpu.digits import Spread, spread_at
from opwright.schedule.record import Schedule, Strategy
from opwright.target import Target

_ITEMS = 256
_LEAST_SIDE = 16


def transposing_schedule(kernel: Kernel, sizes: Sizes, target: Target) -> Scheduled | None:
    assert target.work_groups is not None
    is_map = not (kernel.reductions or kernel.summed or kernel.scatters) and set(kernel.outer) == set(kernel.axes)
    main = best_vector_axis(kernel, kernel.axes, sizes) if is_map and target.work_groups.items >= _ITEMS else None
    other = crossed_axis(kernel, main, kernel.axes) if main else None
    if not main or not other or not all(sizes.at_least(axis.extent, _LEAST_SIDE) for axis in (main, other)):
        return None

    def is_crossed(offset: Index) -> bool:
        return offset.stride(other) is ONE and main in offset.axes and not reads_data(offset)

    loads = [node for node in kernel.nodes if isinstance(node, Load) and is_crossed(node.indices[0])]
    turned: list[Expr] = [*loads, *(write.value for write in kernel.writes if is_crossed(write.offset))]
    if not turned or any(write.buffer in kernel.sources or write.mask is not TRUE for write in kernel.writes):
        return None
    widest = 16 // max(2, min(expr.dtype.size for expr in turned))
    is_even = cost(kernel.nodes) <= 100 and all(sizes.equal(axis.extent % widest, 0) for axis in (main, other))
    lane, room = Axis("lane", index(widest if is_even else 1)), target.work_groups.shared_bytes
    sides = [n for n in (64, 32) if n * (n + 1) * sum(expr.dtype.size for expr in turned) <= room]
    lanes = lane.extent.constant or 1
    side = next((n for n in sides if _ITEMS <= n * n // lanes <= 4 * _ITEMS), None)
    if side is None:
        return None

    x, y = Axis("x", index(side // lanes)), Axis("y", index(_ITEMS * lanes // side))
    fill = Axis("fill", index(side * side // lanes // _ITEMS))
    groups = {axis: Axis(f"{axis.name}_group", ceil_div(axis.extent, side)) for axis in (other, main)}
    digits = (*groups.values(), y, x, fill, lane)
    fast, slow = index(x) * lanes + lane, index(fill) * y.extent + y

    def facing(along: Axis, across: Axis) -> Spread:
        first = spread_at([along], index(groups[along]) * x.extent + x, (), lane)
        second = spread_at([across], index(groups[across]) * side + slow, ())
        return Spread(bound_axes(digits), first.point | second.point, first.inside & second.inside)

    def through_tile(expr: Expr, filled: Spread) -> StageLoad:
        tile = SharedTile(
            bound_axes(digits[2:]), substitute(expr, filled.point), slow * (side + 1) + fast, side * (side + 1)
        )
        return StageLoad(tile, (fast * (side + 1) + slow,))

    usual, crossed = facing(main, other), facing(other, main)
    staged = {load: through_tile(load, crossed) for load in loads}
    writes = []
    for write in kernel.writes:
        value = rewrite([write.value], given=staged, enter=is_local)[write.value]
        if is_crossed(write.offset):
            writes.append(crossed.written(write.changed(value=through_tile(value, usual))))
        else:
            writes.append(usual.written(write.changed(value=value)))
    grid = bound_axes((*(axis for axis in kernel.axes if axis not in groups), *groups.values()))
    held = bound_axes((fill, lane))
    schedule = Schedule(Strategy.MAP, (*grid, y, x, *held), grid, frozenset(bound_axes([lane])), lanes)
    schedule = replace(
        schedule, items=(y, x), held=held, unroll={fill: fill.extent.constant or 1}, grid_is_launched=True
    )
    return replace(kernel, writes=tuple(writes)), schedule
