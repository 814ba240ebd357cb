"""The Map, Row and Scatter strategies: walk memory in order, in vectors along the contiguous axis."""

from opwright.ir.definitions import Load, loads_in
from opwright.ir.expressions import TRUE, Apply, Lookup
from opwright.ir.index import ONE, Axis, Index, capacity, product, volume
from opwright.ir.kernel.buckets import COSTLY, PARALLEL_WORK
from opwright.ir.kernel.nodes import Kernel, NestedAxis
from opwright.ir.kernel.segments import ragged_axes
from opwright.ir.kernel.traits import (
    best_vector_axis,
    contiguity,
    cost,
    crossed_axis,
    is_gathered,
    largest_load,
    memory_order,
)
from opwright.ir.primitives import div
from opwright.ir.sizes import Sizes
from opwright.schedule.cpu.tiles import lanes_for_sums
from opwright.schedule.cpu.vectors import lanes
from opwright.schedule.record import Schedule, Strategy
from opwright.target import Target

_MOST_COPIED = 1000  # operations in an unrolled body
_GATHER = 32  # operations, where a vector is put together lane by lane
_UNCACHED = 1 << 16  # elements
_MUCH_WORK = 1 << 19  # elements
_AHEAD = 4  # steps
_SHORT_RUN = 32  # elements
_SHARING = 8  # copies of a gather for which its places are worked out once
_RUNS = 16
_SHORT_ROW = 8  # vectors


def streaming_schedule(kernel: Kernel, sizes: Sizes, target: Target) -> Schedule:
    # A nested reduction stays serial, so that it gives the same bits in every kernel that computes it again.
    nested = [axis for axis in kernel.axes if isinstance(axis, NestedAxis)]
    own = memory_order(kernel, [axis for axis in kernel.axes if axis not in nested], sizes)
    outer = [axis for axis in own if axis in kernel.outer] if kernel.rows is not None else []
    inner = [axis for axis in own if axis not in outer]
    ragged = ragged_axes(kernel)
    even = [axis for axis in own if axis not in ragged]
    best = best_vector_axis(kernel, even, sizes)
    vector = {best} if best in outer else _inner_vector_axes(kernel, inner, sizes)
    few = _rows_that_share(kernel, outer, sizes, target) if best not in outer else []
    order = _vectors_last(_with_last(outer, *few), vector) + _vectors_last(inner, vector) + nested

    width = lanes_for_sums(kernel, target)
    unroll = {
        axis: _within_row(_unroll_for(axis, kernel, sizes, target), axis, kernel, sizes, target) for axis in vector
    }
    prefetch: dict[Axis, int] = {}
    if len(vector) == 1 and best is not None:
        body, across = cost(kernel.nodes), crossed_axis(kernel, best, even)
        runs = _rival_runs(kernel, best, sizes)
        if across is not None and body <= _MOST_COPIED // 4:
            copied = body + _GATHER * _left_to_gather(kernel, best, across)
            unroll = {across: min(width, next((n for n in (16, 8) if n * copied <= _MOST_COPIED), 4))}
            if (across in outer) == (best in outer):
                order.remove(across)
                order.insert(order.index(best), across)
            if not kernel.reductions:
                prefetch = {best: 32}  # a block touches more rows than the hardware can follow
            if across in runs:
                order = _with_last(order, across, *(axis for axis in runs if axis is not across), best)
        elif sharing := _sharing_lookups(kernel, best, order, sizes):
            # A few at a time, since each has a plane of its own to keep in cache.
            if sizes.at_least(_SHARING, sharing.extent):
                order, unroll = _with_last(order, sharing), {best: min(2, unroll[best])}
            else:
                unroll = {sharing: max(1, min(_SHARING, _MOST_COPIED // 2 // max(1, cost(kernel.nodes, sharing))))}
        elif runs and body <= 30:
            # Short runs are moved several at a time, so that both layouts see more than a cache line or two.
            unroll[runs[0]] = _RUNS // unroll[best]
            order = _with_last(order, *runs, best)
        elif few and body <= 16:
            unroll = {few[-1]: 4 if sizes.at_least(few[-1].extent, 4) else 2, best: 2}
        elif (
            kernel.pairwise
            and best not in outer
            and (shared := _sharing_axes(kernel, outer, even, sizes))
            and body <= 16
        ):
            # Dot products side by side share their loads.
            unroll = dict.fromkeys(shared, 4 if target.registers > 16 or len(shared) == 1 else 2)
        elif (
            outer
            and outer[-1] in even
            and best not in outer
            and body <= 120
            and sizes.at_least(_SHORT_ROW * width, best.extent)
        ):
            # A short row is one long chain of dependent steps, so several rows go side by side.
            unroll = {outer[-1]: 4}
            # Rows overlap only as far as the CPU looks ahead, whereas the operations of two vectors are interleaved.
            is_deep = any(isinstance(node, Apply) and node.primitive.cost >= COSTLY for node in kernel.nodes)
            if is_deep and (best.extent.constant or 1) % (2 * width) == 0:
                unroll[best] = 2
        elif target.is_inside_kernel and kernel.rows is None and _is_costly_alone(kernel, best, order):
            order = [best, *(axis for axis in order if axis is not best)]  # all is in cache, so any order will do
        elif kernel.summed and best not in kernel.summed and not kernel.reductions and body <= 16:
            # Several rows at a time, so that the sums in memory are read and written less often.
            terms = [axis for axis in order if axis in kernel.summed][-1]
            unroll = {best: 2, terms: 4}
            if shared := _rows_that_share(kernel, [axis for axis in order if axis not in kernel.summed], sizes, target):
                order = _with_last(order, *shared, best)

    grid = []
    for axis in order:
        if axis not in kernel.outer:
            break
        grid.append(axis)
    return Schedule(
        Strategy.untiled(kernel), tuple(order), tuple(grid), frozenset(vector), width, unroll, prefetch=prefetch
    )


def scatter_schedule(kernel: Kernel, sizes: Sizes, target: Target) -> Schedule:
    """Each thread owns whole places and applies their updates in order, so no atomics are needed."""
    owned = memory_order(kernel, kernel.outer, sizes)
    best = best_vector_axis(kernel, owned, sizes)
    vector = {best} if best is not None and contiguity(kernel, best) > 0 else set()
    grid = _vectors_last(owned, vector)
    order = grid + [axis for axis in kernel.axes if axis not in owned]
    width, most = lanes(kernel, target), 4 if cost(kernel.nodes, best) <= 30 else 1
    unroll = {axis: _within_row(most, axis, kernel, sizes, target) for axis in vector}
    prefetch = {}
    if vector and len(order) > len(grid) and sizes.at_least(volume(order), _UNCACHED):
        prefetch[order[-1]] = _AHEAD  # the steps go down a column, which the hardware does not follow
    if grid and not vector and not kernel.writes[0].reducer and cost(kernel.nodes) <= 64:
        unroll[grid[-1]] = 4  # each step of a scan waits for the last, so several scans go side by side
    return Schedule(Strategy.SCATTER, tuple(order), tuple(grid), frozenset(vector), width, unroll, prefetch=prefetch)


def _rival_runs(kernel: Kernel, vector: Axis, sizes: Sizes) -> list[Axis]:
    """If accesses disagree on the axis that continues a short run along `vector`, those axes, with a write's first."""
    if kernel.reductions or kernel.summed or set(kernel.outer) != set(kernel.axes):
        return []
    whole = [offset for offset in kernel.offsets if offset.axes == set(kernel.axes) and offset.stride(vector) is ONE]
    runs = dict.fromkeys(axis for offset in whole for axis in kernel.axes if offset.stride(axis) is vector.extent)
    is_worth_it = len(runs) == 2 and sizes.at_least(_SHORT_RUN, vector.extent)
    return list(runs) if is_worth_it and sizes.at_least(volume(runs) * vector.extent, _UNCACHED) else []


def _sharing_lookups(kernel: Kernel, vector: Axis, order: list[Axis], sizes: Sizes) -> Axis | None:
    """A loop whose trips would each work out the same places to gather from, as a warped image's channels would."""
    lookups = [node for node in kernel.nodes if isinstance(node, Lookup) and vector in node.axes]
    if not lookups or kernel.reductions or kernel.summed or set(kernel.outer) != set(order):
        return None
    sharing = [axis for axis in order if all(axis not in lookup.axes for lookup in lookups)]
    return sharing[-1] if sharing and sizes.at_least(_elements(kernel), PARALLEL_WORK) else None


def _is_costly_alone(kernel: Kernel, vector: Axis, order: list[Axis]) -> bool:
    """Whether the loops around the vectors would repeat a division, or more, that does not depend on them."""
    alone = [node for node in kernel.nodes if node.axes == {vector} and isinstance(node, Apply)]
    return len(order) > 1 and set(kernel.outer) == set(order) and cost(alone) >= div.cost


def _with_last(order: list[Axis], *last: Axis) -> list[Axis]:
    return [axis for axis in order if axis not in last] + list(last)


def _left_to_gather(kernel: Kernel, vector: Axis, across: Axis) -> int:
    """How many accesses cut across the vectors, and yet cannot be moved as a block that is transposed."""
    masked = {node.indices[0] for node in kernel.nodes if isinstance(node, Load) and node.mask is not TRUE}
    crossing = [offset for offset in kernel.offsets if across in offset.axes and is_gathered(offset, vector)]
    return sum(offset in masked or offset.stride(across) is not ONE for offset in crossing)


def _inner_vector_axes(kernel: Kernel, inner: list[Axis], sizes: Sizes) -> set[Axis]:
    """One for each nest of loops, largest nests first, so that a short piece of a row does not choose for the rest."""
    chosen: set[Axis] = set()
    settled: set[Axis] = set()
    for binder in sorted(
        kernel.binders, key=lambda binder: (-len(binder), sum(bool(a.extent.constant) for a in binder))
    ):
        best = best_vector_axis(kernel, [axis for axis in inner if axis in binder and axis not in settled], sizes)
        if best is not None and chosen.isdisjoint(binder):
            chosen.add(best)
        settled.update(binder)
    return chosen


def _rows_that_share(kernel: Kernel, outer: list[Axis], sizes: Sizes, target: Target) -> list[Axis]:
    """Too few for a tile, but each would read the same operand from memory, as a small batch does a layer's weights."""
    if kernel.pairwise or not (kernel.reductions or kernel.summed) or len(outer) < 2 or ragged_axes(kernel):
        return []
    largest = largest_load(loads_in(kernel.writes), sizes)
    if largest is None or not (few := [axis for axis in outer if axis not in largest.axes]):
        return []
    size = product(map(capacity, largest.axes)) * largest.dtype.size
    return [] if sizes.at_least(target.caches.second, size) else few


def _sharing_axes(kernel: Kernel, outer: list[Axis], even: list[Axis], sizes: Sizes) -> list[Axis]:
    loads = [offset for offset in kernel.offsets[len(kernel.writes) :] if not offset.axes <= set(outer)]
    shared = [axis for axis in outer if axis in even and any(axis not in offset.axes for offset in loads)]
    return [axis for axis in shared if sizes.at_least(axis.extent, 4)][-2:]


def _vectors_last(axes: list[Axis], vector: set[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: axis in vector)


def _elements(kernel: Kernel) -> Index:
    return volume(axis for axis in kernel.axes if not axis.extent.axes)


def _within_row(count: int, axis: Axis, kernel: Kernel, sizes: Sizes, target: Target) -> int:
    """A row that is shorter than one unrolled step would be all remainder, which is masked."""
    if not target.is_inside_kernel and (len(kernel.axes) == 1 or not sizes.at_least(_elements(kernel), PARALLEL_WORK)):
        return count
    width = lanes(kernel, target)
    return next(n for n in (4, 2, 1) if n == 1 or (n <= count and sizes.at_least(axis.extent, n * width)))


def _unroll_for(axis: Axis, kernel: Kernel, sizes: Sizes, target: Target) -> int:
    """Several vectors in flight hide latency. A long body needs registers for that, and work to repay compiling."""
    body = cost(kernel.nodes, axis)
    accumulators = sum(axis in reduction.axes or axis in reduction.over for reduction in kernel.reductions)
    most = 4 if body <= 30 else 2 if body <= 120 else 1
    if 30 < body <= 240 and not target.compiles_slowly and target.registers > 16:
        most = 4 if sizes.at_least(_elements(kernel), _MUCH_WORK) else most
    return next(n for n in (4, 2, 1) if n == 1 or (n <= most and n * accumulators <= target.registers * 5 // 8))
