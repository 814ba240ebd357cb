"""A scatter of long rows gives each thread a wide strip of the columns, so that a row's memory is reached only once."""

from dataclasses import replace

from opwright.ir.definitions import reads_data
from opwright.ir.index import Axis, Least, ceil_div, index, volume
from opwright.ir.kernel.nodes import Kernel
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.record import Schedule, Strategy


def widen_strips(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Each place still gets its updates in the same order."""
    if schedule.strategy is not Strategy.SCATTER or not schedule.vector or kernel.reductions:
        return kernel, schedule
    (column,), sizes, cores = schedule.vector, context.sizes, context.target.cores
    others = [axis for axis in schedule.grid if axis is not column]
    count, step = 1 if sizes.at_least(volume(others), cores) else cores, schedule.step(column)
    if not all(reads_data(write.offset) for write in kernel.writes) or sizes.at_least(step * count, column.extent):
        return kernel, schedule
    width, inner = ceil_div(column.extent, count * step) * step, column
    if count > 1:
        strip = Axis("strip", ceil_div(column.extent, width))
        inner = Axis(f"{column.name}s", Least.build(width, column.extent - index(strip) * width))
        kernel, others = kernel.rewritten({column: index(strip) * width + inner}), [*others, strip]
    updates = [axis for axis in schedule.order if axis not in schedule.grid]
    renamed = schedule.renamed(column, inner)
    return kernel, replace(renamed, order=(*others, *updates, inner), grid=tuple(others), prefetch={})
