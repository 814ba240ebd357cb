"""Choosing how a kernel's points are spread over work-groups."""

from dataclasses import replace

from opwright.ir.kernel.nodes import Kernel
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.gpu.teams import team_schedule
from opwright.schedule.gpu.tiles import shared_tile_schedule
from opwright.schedule.gpu.transposes import transposing_schedule
from opwright.schedule.passes.segments import end_loops_at_counts
from opwright.schedule.record import Schedule, Strategy

_SERIAL_UNROLL = 4


def end_segments(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """A scatter's owners all read every update, so its loops stay whole."""
    return (kernel, schedule) if kernel.scatters else end_loops_at_counts(kernel, schedule, context)


def choose_strategy(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    sizes, target, choose = context.sizes, context.target, context.choose
    tiled = shared_tile_schedule(kernel, sizes, target, choose) if kernel.pairwise else None
    tiled = tiled or transposing_schedule(kernel, sizes, target)
    kernel, chosen = tiled or team_schedule(kernel, sizes, target, choose)
    return kernel, replace(
        chosen,
        wide_positions=schedule.wide_positions,
        loads_early=chosen.strategy in (Strategy.MAP, Strategy.ROW),
        serial_unroll=_SERIAL_UNROLL,
    )
