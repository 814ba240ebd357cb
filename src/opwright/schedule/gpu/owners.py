"""More work-items for a scatter, still with no atomics."""

from dataclasses import replace

from opwright.ir.dtypes import UINT32
from opwright.ir.expressions import IndexValue
from opwright.ir.index import Axis, Index, index, volume
from opwright.ir.primitives import cast, eq, remainder
from opwright.ir.sizes import Sizes
from opwright.schedule.kernel import Kernel
from opwright.schedule.target import Target

_PRIMES = (4093, 509, 61)  # so that offsets, which are multiples of a stride, fall evenly


def with_more_owners(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    """Each new owner reads every index, and applies the updates whose place has its remainder.

    Skipping an update costs a cached load, where applying one waits for memory twice.
    """
    write, owned = kernel.writes[0], kernel.outer
    if write.reducer is None or len(kernel.writes) > 1:
        return kernel
    updates = volume(axis for axis in write.loops if axis not in owned)
    for count in _PRIMES:
        if sizes.at_least(updates, 2 * count) and sizes.at_least(2048 * target.cores, volume(owned) * count):
            owner = Axis("owner", index(count))
            # An owned axis moves all of its updates alike, except through the indices that it reads.
            place = Index.build([term for term in write.offset.terms if set(term[0]).isdisjoint(owned)])
            low, number = (cast(IndexValue.build(position), UINT32) for position in (place, index(owner)))
            write = write.changed(loops=(owner, *write.loops), mask=eq(remainder(low, count), number) & write.mask)
            return replace(kernel, writes=(write,), rows=frozenset([owner, *owned]))
    return kernel
