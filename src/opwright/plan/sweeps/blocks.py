"""Sharing a sweep between threads, or between work-groups.

Either each takes blocks of the lanes through all the steps, inside one kernel, or each step is a few launches
that they all share. The first has no cost for each step and keeps the states in cache, but needs lanes enough.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from opwright.ir.definitions import Define, Definition, domain_of
from opwright.ir.index import Axis, volume
from opwright.ir.kernel.buckets import TINY
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.cost import BYTE, LANES, cost_of_element
from opwright.plan.sweeps.labels import Label
from opwright.plan.sweeps.region import Region
from opwright.target import Target

Blocks = Mapping[Label, int]  # those that are left out are taken whole

_LAUNCH = 200_000  # in the time of an operation on one lane, with waking the threads
_STEP = 64 * LANES  # to find a step's places in memory, and enter its loops
_IN_FLIGHT = 4  # vectors that hide the latency of a chain of operations
_ACROSS_LANES = 8 * LANES  # to combine the lanes of a vector

# A GPU's times are in its cycles, and are rough figures for a recent one.
_GPU_LAUNCH = 8_000  # the host's part of it
_GPU_WAIT = 500  # for memory, after a barrier
_GPU_LANES = 128  # of a compute unit
_GPU_BYTES = 32  # that a compute unit reads in a cycle


def choose_blocks(region: Region, labels: Sequence[Label], stretch: int, sizes: Sizes, target: Target) -> Blocks | None:
    """None if launches are faster. `stretch` is how many replayed steps are kept at once."""
    if target.is_inside_kernel:
        return {}
    if not target.can_nest_kernels:
        return None
    estimate = (_WorkGroupEstimate if target.work_groups else _Estimate)(region, labels, stretch, sizes, target)

    def improved(blocks: Blocks) -> Blocks:
        while True:
            options = [blocks]
            for label in labels:
                others = {other: size for other, size in blocks.items() if other is not label}
                powers = range((estimate.extents[label] - 1).bit_length())
                options += [others, *({**others, label: 1 << n} for n in powers)]
            if (best := min(options, key=estimate.in_kernel)) is blocks:
                return blocks
            blocks = best

    best = min(improved(dict.fromkeys(labels[:-1], 1)), improved({}), key=estimate.in_kernel)
    return best if estimate.in_kernel(best) <= estimate.in_launches else None


@dataclass(frozen=True)
class _Work:
    """That of one definition at one step."""

    cost: int  # of a point
    loops: tuple[Label | int, ...]  # in the order of its states in memory
    reduced: frozenset[int]  # of the loops


class _Estimate:
    """Of the time of one step. It holds while each label stays under the same power of two, and leaves such guards."""

    def __init__(self, region: Region, labels: Sequence[Label], stretch: int, sizes: Sizes, target: Target) -> None:
        self._region, self._labels, self._stretch, self._sizes, self._target = region, labels, stretch, sizes, target
        self.extents = {label: sizes.hint(label.extent) for label in labels}
        for label, extent in self.extents.items():
            power = 1 << (extent - 1).bit_length()
            sizes.at_least(power, label.extent)
            sizes.at_least(power // 2, label.extent)
        self._works = [self._work(tensor) for tensor in region.time.tensors if cost_of_element(tensor)]
        products = [tensor for tensor in region.time.tensors if isinstance(tensor, Define) and tensor.is_reduction]
        weights = {
            load.source: sizes.hint(volume(load.axes)) * load.dtype.size
            for tensor in products
            for load in tensor.loads
            if load.axes.isdisjoint(label.axes.get(tensor) for label in (region.time, *labels))
        }
        self._weight_bytes = sum(weights.values())  # every task reads them at every step
        self._launches = 1 + len(products) // 2 + len(region.replays)

    def in_kernel(self, blocks: Blocks) -> float:
        region, caches = self._region, self._target.caches
        tasks = math.prod(-(-self.extents[label] // size) for label, size in blocks.items())
        own = sum(self._bytes(history, blocks) for history in region.recurrence.histories)
        replayed = sum(self._bytes(history, blocks) for history in region.histories) - own
        time = self._arithmetic(blocks) + self._weight_bytes
        # Each cache that the states outgrow costs more, from the first bytes that do not fit.
        time += max(0, 2 * own + 3 * replayed - caches.first) * BYTE / 8
        time += max(0, 2 * (own + replayed * self._stretch) - caches.second) * BYTE / self._stretch / 8
        for result in region.results:
            if result in region.time.dims and any(label.is_reduced_by(result) for label in blocks):
                time += 2 * BYTE * self._bytes(result, blocks)
        return time * -(-tasks // self._target.cores)

    @property
    def in_launches(self) -> float:
        return (self._arithmetic({}) + self._weight_bytes) / self._target.cores + self._launches * _LAUNCH

    def _work(self, tensor: Definition) -> _Work:
        time = self._region.time
        labels = {label.axes[tensor]: label for label in self._labels if tensor in label.axes}
        domain = [axis for axis in domain_of(tensor) if axis is not time.axes.get(tensor)]
        over: tuple[Axis, ...] = ()
        if isinstance(tensor, Define) and isinstance(tensor.body, Reduce):
            widest = max((load for load in tensor.loads if load.source in time.dims), key=lambda load: len(load.axes))
            order = {axis: dim for dim, position in enumerate(widest.indices) for axis in position.axes}
            domain, over = sorted(domain, key=lambda axis: order.get(axis, -1)), tensor.body.over
        loops = tuple(labels.get(axis) or self._sizes.hint(axis.extent) for axis in domain)
        return _Work(cost_of_element(tensor), loops, frozenset(n for n, axis in enumerate(domain) if axis in over))

    def _arithmetic(self, blocks: Blocks) -> float:
        time = float(_STEP)
        for work in self._works:
            whole = [self.extents[loop] if isinstance(loop, Label) else loop for loop in work.loops]
            extents = [
                blocks.get(loop, n) if isinstance(loop, Label) else n for loop, n in zip(work.loops, whole, strict=True)
            ]
            vector = max((place for place, extent in enumerate(whole) if extent > TINY), default=None)
            vectors = 1 if vector is None else -(-extents.pop(vector) // LANES)
            rows = math.prod(extents)
            if vector in work.reduced:
                time += rows * _ACROSS_LANES
            elif work.reduced:
                vectors = max(vectors, _IN_FLIGHT)
            time += work.cost * LANES * max(rows * vectors, _IN_FLIGHT)
        return time

    def _bytes(self, tensor: Definition, blocks: Blocks) -> float:
        share = math.prod(size / self.extents[label] for label, size in blocks.items() if tensor in label.dims)
        return self._sizes.hint(tensor.numel) / self._sizes.hint(self._region.time.extent) * share * tensor.dtype.size


class _WorkGroupEstimate(_Estimate):
    def in_kernel(self, blocks: Blocks) -> float:
        groups = self._target.inside_kernel.work_groups
        assert groups is not None
        tasks = math.prod(-(-self.extents[label] // size) for label, size in blocks.items())
        partials = [r for r in self._region.results if any(label.is_reduced_by(r) for label in blocks)]
        moved = self._weight_bytes + 2 * sum(self._bytes(result, blocks) for result in partials)
        busy = self._operations(blocks, groups.items) / _GPU_LANES + moved / _GPU_BYTES
        waiting, workers = self._launches * _GPU_WAIT, self._target.workers
        return (
            busy * -(-tasks // self._target.cores) + waiting * -(-tasks // workers) + tasks / workers
        )  # fewer, in a tie

    @property
    def in_launches(self) -> float:
        busy = self._operations({}, 1) / _GPU_LANES + self._weight_bytes / _GPU_BYTES
        return busy / self._target.cores + self._launches * _GPU_LAUNCH

    def _operations(self, blocks: Blocks, items: int) -> int:
        """Counting those of the work-items that have no point."""

        def points(work: _Work) -> int:
            return math.prod(blocks.get(n, self.extents[n]) if isinstance(n, Label) else n for n in work.loops)

        return sum(work.cost * -(-points(work) // items) * items for work in self._works)
