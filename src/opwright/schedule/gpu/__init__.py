"""Schedules for GPUs.

A kernel's axes are rewritten in terms of digits: the number of the work-group, those of the work-item, and the
positions among the values that one work-item holds in registers. Whatever is left is a serial loop.
"""

from dataclasses import replace

from opwright.ir.sizes import Sizes
from opwright.schedule.choices import Choose
from opwright.schedule.gpu.addressing import aligned_offsets, index_type
from opwright.schedule.gpu.owners import with_more_owners
from opwright.schedule.gpu.panels import panel_schedule
from opwright.schedule.gpu.teams import team_schedule
from opwright.schedule.gpu.transposes import transposing_schedule
from opwright.schedule.kernel import Kernel
from opwright.schedule.record import Schedule
from opwright.schedule.segments import end_loops_at_counts
from opwright.schedule.target import Target


def gpu_schedule(kernel: Kernel, sizes: Sizes, target: Target, choose: Choose) -> tuple[Kernel, Schedule]:
    if kernel.scatters:
        kernel = with_more_owners(kernel, sizes, target)
    elif kernel.reductions:
        kernel, _ = end_loops_at_counts(kernel, Schedule("Row", tuple(kernel.axes), (), frozenset(), 1))
    tiled = panel_schedule(kernel, sizes, target, choose) if kernel.pairwise else None
    tiled = tiled or transposing_schedule(kernel, sizes, target)
    kernel, schedule = tiled or team_schedule(kernel, sizes, target, choose)
    aligned = aligned_offsets(kernel, schedule, sizes) if target.is_aligned else frozenset()
    return kernel, replace(schedule, aligned=aligned, index_type=index_type(kernel, schedule, sizes))
