"""More work-items for a scatter, still with no atomics."""

from dataclasses import replace

from opwright.ir.expressions import same_index
from opwright.ir.index import ZERO, Axis, index, substitute, volume
from opwright.ir.inlining import under_mask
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
            place = substitute(write.offset, dict.fromkeys(owned, ZERO))
            mine = same_index(place % count, index(owner))
            write = write.changed(
                loops=(owner, *write.loops), value=under_mask(write.value, mine), mask=write.mask & mine
            )
            return replace(kernel, writes=(write,), rows=frozenset([owner, *owned]))
    return kernel
