"""Prefetching for a loop over time.

A block of lanes has a short run of memory at each step, which the hardware does not follow from one step to the next,
and a step is too long for the next one's loads to start early.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from opwright.ir.definitions import Load, reads_data
from opwright.ir.index import ONE, ZERO, Axis, Index, ceil_div, in_order, index, product, substitute
from opwright.ir.kernel.buckets import CACHE_LINE
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.loops import Counter
from opwright.ir.node import replaced
from opwright.ir.sizes import Sizes

_MOST_LINES = 64  # of one tensor at one step. More are a run that the hardware follows.
_STEPS_AHEAD = 2


@dataclass(frozen=True)
class Lines:
    """A cache line at each point of `axes`."""

    buffer: Buffer
    offset: Index
    axes: tuple[Axis, ...]


def lines_ahead(kernels: Iterable[Kernel], counter: Counter, sizes: Sizes) -> list[Lines]:
    """What the kernels of a step, before they are scheduled, will touch a few steps on."""
    found: dict[Lines, None] = {}
    for kernel in kernels:
        loads = [(node.source, node.indices[0]) for node in kernel.nodes if isinstance(node, Load)]
        for buffer, offset in [*loads, *((write.buffer, write.offset) for write in kernel.writes)]:
            assert isinstance(buffer, Buffer)
            if buffer.slot >= 0 and not reads_data(offset) and (lines := _lines(buffer, offset, counter, sizes)):
                found[lines] = None
    return list(found)


def _lines(buffer: Buffer, offset: Index, counter: Counter, sizes: Sizes) -> Lines | None:
    (ahead,), per_line = replaced([offset], {counter: index(counter) + _STEPS_AHEAD}), CACHE_LINE // buffer.dtype.size
    strides = {axis: offset.stride(axis) for axis in in_order(offset.axes)}
    if abs((ahead - offset).constant or per_line * (ahead is not offset)) < per_line or None in strides.values():
        return None
    runs = sorted(strides, key=lambda axis: (strides[axis] is ONE, (strides[axis] or ZERO).digest))
    steps = [per_line if strides[axis] is ONE else 1 for axis in runs]
    axes = tuple(Axis(f"line{n}", ceil_div(axis.extent, steps[n])) for n, axis in enumerate(runs))
    if not sizes.at_least(_MOST_LINES, product(axis.extent for axis in axes)):
        return None
    point = {old: index(new) * step for old, new, step in zip(runs, axes, steps, strict=True)}
    return Lines(buffer, substitute(ahead, point), tuple(axis for axis in axes if axis.extent is not ONE))
