"""Segmented sums: `sum(where(s < count[row], term, 0) for s)` needs only `count[row]` iterations."""

from opwright.ir.expressions import TRUE, Lookup
from opwright.ir.index import Least, index
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.kernel.segments import segments_in
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.record import Schedule


def end_loops_at_counts(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    for segment in segments_in(kernel):
        axis = segment.axis
        if any(schedule.step(outer) > 1 for outer in segment.count.axes) or segment not in segments_in(kernel):
            continue
        short = axis.with_extent(Least.build(axis.extent, Lookup.build(segment.count)))
        kernel = kernel.rewritten({segment.test: TRUE}).rewritten({axis: index(short)})
        schedule = schedule.renamed(axis, short)
    return kernel, schedule
