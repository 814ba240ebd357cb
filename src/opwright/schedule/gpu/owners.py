"""More work-items for a scatter, still with no atomics."""

from dataclasses import replace

from opwright.ir.dtypes import UINT32
from opwright.ir.expressions import IndexValue
from opwright.ir.index import Axis, Index, index, volume
from opwright.ir.kernel.buckets import RESIDENT_ITEMS
from opwright.ir.kernel.nodes import Kernel, Write
from opwright.ir.primitives import cast, eq, remainder
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.record import Schedule

_PRIMES = (4093, 509, 61)  # so that offsets, which are multiples of a stride, fall evenly


def add_owners(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Each new owner reads every index, and applies the updates whose place has its remainder.

    Skipping an update costs a cached load, where applying one waits for memory twice.
    """
    first, owned = kernel.writes[0], kernel.outer
    if not kernel.scatters or first.reducer is None:
        return kernel, schedule
    sizes, target = context.sizes, context.target
    updates = volume(axis for axis in first.loops if axis not in owned)
    for count in _PRIMES:
        if sizes.at_least(updates, 2 * count) and sizes.at_least(RESIDENT_ITEMS * target.cores, volume(owned) * count):
            owner = Axis("owner", index(count))
            writes = tuple(_if_owned(write, owner, owned) for write in kernel.writes)
            return replace(kernel, writes=writes, rows=frozenset([owner, *owned])), schedule
    return kernel, schedule


def _if_owned(write: Write, owner: Axis, owned: list[Axis]) -> Write:
    # An owned axis moves all of its updates alike, except through the indices that it reads. So does a constant.
    place = Index.build([term for term in write.offset.terms if term[0] and set(term[0]).isdisjoint(owned)])
    low, number, count = (cast(IndexValue.build(n), UINT32) for n in (place, index(owner), owner.extent))
    return write.changed(loops=(owner, *write.loops), mask=eq(remainder(low, count), number) & write.mask)
