"""Keeping the accumulators of long reductions accurate."""

from dataclasses import replace

from opwright.ir.index import capacity, ceil_div, product
from opwright.ir.kernel.buckets import SHARED_TILE_SUM_BLOCK, SUM_BLOCK
from opwright.ir.kernel.nodes import Kernel, NestedAxis
from opwright.ir.reductions import SUM
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.record import Schedule, Strategy, SumBlock

_SHORT_BLOCK = 16


def widen_positions(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    searched = [reduction.over[0] for reduction in kernel.reductions if reduction.reducer.finds_position]
    is_wide = any(context.sizes.at_least(axis.extent, 2**30) for axis in searched)
    return kernel, replace(schedule, wide_positions=is_wide)


def block_sums(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """The error of a running sum grows with its length, so a long one is taken in two levels."""
    sizes, target, blocks = context.sizes, context.target, {}
    for reduction in kernel.reductions:
        if reduction.reducer is not SUM or not reduction.dtype.is_float:
            continue
        if not (over := schedule.loops(reduction.over)):
            continue
        vectorised = schedule.vector.isdisjoint(reduction.axes)
        steps = {axis: schedule.step(axis) if vectorised and axis in schedule.vector else 1 for axis in over}
        trips = [ceil_div(capacity(axis), steps[axis]) for axis in over]
        # A tile has too many accumulators to empty them often. A nested sum is blocked alike under every strategy.
        is_tiled = schedule.strategy is Strategy.TILE or isinstance(over[0], NestedAxis) or target.reduces_cooperatively
        longest, block = (2 * SUM_BLOCK,) * 2 if is_tiled else (SUM_BLOCK, _SHORT_BLOCK)
        if target.reduces_cooperatively and not isinstance(over[0], NestedAxis):
            is_shared = schedule.strategy is Strategy.TILE
            longest, block = (SHARED_TILE_SUM_BLOCK,) * 2 if is_shared else (SUM_BLOCK // 2, _SHORT_BLOCK)
        for place in reversed(range(len(over))):
            if not sizes.at_least(longest, product(trips[place:])):
                wide = not is_tiled or not sizes.at_least(longest * SUM_BLOCK, product(trips))
                unrolled = schedule.unroll.get(over[place], 1) if steps[over[place]] == 1 else 1
                blocks[over[place]] = SumBlock(
                    ceil_div(ceil_div(block, unrolled), product(trips[place + 1 :])), wide and target.has_float64
                )
                break
    return kernel, replace(schedule, blocks=blocks)
