"""Sharing a sweep between threads.

Either each thread takes blocks of the lanes through all the steps, inside one kernel, or each step is a few launches
that the threads share. The first has no cost for each step and keeps the states in cache, but needs lanes enough.
"""

import math
from collections.abc import Mapping, Sequence

from opwright.ir.definitions import Define, Definition, domain_of
from opwright.ir.index import volume
from opwright.ir.kernel.buckets import TINY
from opwright.ir.sizes import Sizes
from opwright.plan.cost import BYTE, LANES, cost_of_element
from opwright.plan.sweeps.labels import Label
from opwright.plan.sweeps.region import Region
from opwright.target import Target

Blocks = Mapping[Label, int]  # those that are left out are taken whole

_LAUNCH = 200_000  # in the time of an operation on one lane, with waking the threads
_LOOP = 16 * LANES  # to enter a loop, and wait for its last result


def choose_blocks(region: Region, labels: Sequence[Label], stretch: int, sizes: Sizes, target: Target) -> Blocks | None:
    """None if launches are faster. `stretch` is how many replayed steps are kept at once."""
    if target.is_inside_kernel:
        return {}
    if not target.has_simd_registers:
        return None
    estimate = _Estimate(region, labels, stretch, sizes, target)
    blocks: Blocks = {}
    while True:
        options = [blocks]
        for label in labels:
            others = {other: size for other, size in blocks.items() if other is not label}
            options += [others, *({**others, label: 1 << n} for n in range((estimate.extents[label] - 1).bit_length()))]
        if (best := min(options, key=estimate.in_kernel)) is blocks:
            return blocks if estimate.in_kernel(blocks) <= estimate.in_launches else None
        blocks = best


class _Estimate:
    """Of the time of one step. It holds for all lanes of the same power of two, and leaves guards that say so."""

    def __init__(self, region: Region, labels: Sequence[Label], stretch: int, sizes: Sizes, target: Target) -> None:
        self._region, self._labels, self._stretch, self._sizes, self._target = region, labels, stretch, sizes, target
        self._tensors = region.time.tensors
        self.extents = {label: sizes.hint(label.extent) for label in labels}
        for label, extent in self.extents.items():
            sizes.at_least(label.extent, (1 << (extent - 1).bit_length() - 1) + 1)
            sizes.at_least(1 << (extent - 1).bit_length(), label.extent)
        self._nests = [nest for tensor in self._tensors if (nest := self._loops(tensor))[0]]
        products = [t for t in self._tensors if isinstance(t, Define) and t.is_reduction]
        self._weights = {
            load.source: sizes.hint(volume(load.axes)) * load.dtype.size
            for tensor in products
            for load in tensor.loads
            if region.time.axes[tensor] not in load.axes
            and not load.axes <= set(domain_of(tensor)[: len(tensor.shape)])
            if all(label.axes.get(tensor) not in load.axes for label in labels)
        }
        self._launches = 1 + len(products) // 2 + len(region.replays)

    def in_kernel(self, blocks: Blocks) -> float:
        region, caches = self._region, self._target.caches
        tasks = math.prod(-(-self.extents[label] // size) for label, size in blocks.items())
        own = sum(self._bytes(history, blocks) for history in region.recurrence.histories)
        replayed = sum(self._bytes(history, blocks) for history in region.histories) - own
        time = self._arithmetic(blocks) + sum(self._weights.values())
        # Each cache that the states outgrow costs more, from the first bytes that do not fit.
        time += max(0, 4 * (own + replayed) - caches.first) * BYTE / 8
        time += max(0, 2 * (own + replayed * self._stretch) - caches.second) * BYTE / self._stretch / 2
        for result in region.results:
            if result in region.time.dims and any(label.is_reduced_by(result) for label in blocks):
                time += 2 * BYTE * self._bytes(result, blocks)
        return time * -(-tasks // self._target.cores)

    @property
    def in_launches(self) -> float:
        shared = (self._arithmetic({}) + sum(self._weights.values())) / self._target.cores
        return shared + self._launches * _LAUNCH

    def _loops(self, tensor: Definition) -> tuple[int, list[Label | int]]:
        """The cost of a point of its domain, and the extents for one step: those of its result last."""
        if not hasattr(tensor, "body") and not hasattr(tensor, "value"):
            return 0, []
        labels = {label.axes[tensor]: label for label in self._labels if tensor in label.axes}
        domain = [axis for axis in domain_of(tensor) if axis is not self._region.time.axes.get(tensor)]
        widest = max(
            (load.indices for load in tensor.loads if load.source in self._region.time.dims), key=len, default=()
        )
        inner = [axis for position in widest for axis in domain if axis in position.axes]
        domain.sort(key=lambda axis: inner.index(axis) if axis in inner else -1)
        return cost_of_element(tensor), [labels.get(axis) or self._sizes.hint(axis.extent) for axis in domain]

    def _arithmetic(self, blocks: Blocks) -> float:
        time = 0.0
        for cost, loops in self._nests:
            extents = [blocks.get(loop, self.extents[loop]) if isinstance(loop, Label) else loop for loop in loops]
            whole = [self.extents[loop] if isinstance(loop, Label) else loop for loop in loops]
            vector = max((place for place, extent in enumerate(whole) if extent > TINY), default=None)
            if vector is not None:
                extents[vector] = -(-extents[vector] // LANES) * LANES + LANES // 2
            time += cost * (math.prod(extents) + 2 * LANES) + _LOOP / len(self._nests)
        return time

    def _bytes(self, tensor: Definition, blocks: Blocks) -> float:
        share = math.prod(size / self.extents[label] for label, size in blocks.items() if tensor in label.dims)
        return self._sizes.hint(tensor.numel) / self._sizes.hint(self._region.time.extent) * share * tensor.dtype.size
