"""Choosing a kernel's strategy from its strides and its reuse."""

from dataclasses import replace

from opwright.ir.kernel.nodes import Kernel
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.cpu.streaming import scatter_schedule, streaming_schedule
from opwright.schedule.cpu.tiles import tile_schedule
from opwright.schedule.record import Schedule, Strategy


def choose_strategy(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    sizes, target = context.sizes, context.target
    if kernel.scatters:
        chosen = scatter_schedule(kernel, sizes, target)
    else:
        is_reusing = kernel.pairwise and schedule.strategy is Strategy.ROW
        chosen = (is_reusing and tile_schedule(kernel, sizes, target)) or streaming_schedule(kernel, sizes, target)
    return kernel, replace(chosen, wide_positions=schedule.wide_positions)
