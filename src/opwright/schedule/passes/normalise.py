"""Rewrites of a kernel's loops that every strategy wants: fewer axes, no tiny ones, no tests on an index."""

from dataclasses import replace
from itertools import pairwise, permutations

from opwright.ir.definitions import is_local, local_nodes, reads_data
from opwright.ir.expressions import FALSE, TRUE, NotNegative
from opwright.ir.index import ONE, ZERO, Axis, Index, Size, index, substitute, volume
from opwright.ir.kernel.buckets import REUSE, TASKS_PER_CORE, TINY
from opwright.ir.kernel.nodes import Kernel, Write
from opwright.ir.kernel.traits import cost, is_sliding
from opwright.ir.kernel.unrolling import combine_along, unrolled
from opwright.ir.node import Node, rewrite
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes
from opwright.target import Target

_MOST_NODES = 2000  # unrolling and cutting stop before a kernel grows past this
_MOST_WRITES = 64
_MOST_REDUCTIONS = 24


def normalise(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    kernel = _merge_axes(kernel)
    while (axis := _find_tiny_axis(kernel, sizes)) is not None:
        kernel = _merge_axes(_unroll(kernel, axis, sizes, target))
    if not (kernel.reductions or kernel.scatters) and len(set(map(frozenset, kernel.binders))) == 1:
        kernel = replace(kernel, rows=None)
    for axis in kernel.axes:
        kernel = _cut_into_pieces(kernel, axis, sizes, target)
    return kernel


def _merge_axes(kernel: Kernel) -> Kernel:
    """Two axes are one if every index moves along the outer by a whole run of the inner."""
    fixed = {axis for r in kernel.reductions if r.reducer.finds_position for axis in r.over}
    indices = [node for node in kernel.nodes if isinstance(node, Index) and node.axes]
    sets = [*kernel.binders, kernel.rows or (), kernel.summed]
    for outer, inner in permutations([axis for axis in kernel.axes if axis not in fixed], 2):
        if all((outer in axes) == (inner in axes) for axes in sets) and all(
            (stride := position.stride(inner)) is not None and position.stride(outer) is stride * inner.extent
            for position in indices
        ):
            merged = inner.with_extent(outer.extent * inner.extent)
            return _merge_axes(kernel.rewritten({outer: ZERO, inner: index(merged)}))
    return kernel


def _find_tiny_axis(kernel: Kernel, sizes: Sizes) -> Axis | None:
    """One that would otherwise be an inner loop or the vector axis, or would repeat most of the work."""
    if len(kernel.axes) < 2:
        return None
    reduced = {axis for reduction in kernel.reductions for axis in reduction.over}
    for axis in reversed(kernel.axes):
        if kernel.summed.intersection(kernel.outer) == {axis}:
            continue  # the only one that can be cut into parts
        if kernel.scatters and axis not in kernel.outer:
            continue
        terms = volume(other for other in reduced | kernel.summed if not is_sliding(kernel, other))
        if kernel.pairwise and is_sliding(kernel, axis) and sizes.at_least(terms, REUSE):
            continue  # a tile is unrolled enough, and each copy would pack a panel of its own
        inner = axis in reduced or any(offset.stride(axis) is ONE for offset in kernel.offsets)
        inner |= (kernel.pairwise or axis.extent.constant is not None) and cost(kernel.nodes) > 2 * cost(
            kernel.nodes, axis
        )
        inside = sum(axis in reduction.axes for reduction in kernel.reductions)
        if inside and (axis in reduced or inside * TINY > _MOST_REDUCTIONS):
            continue  # each copy would need a loop and accumulators of its own
        copied = sum(axis in node.axes for node in kernel.nodes)
        affordable = len(kernel.writes) * TINY <= _MOST_WRITES and copied * TINY <= _MOST_NODES
        if inner and affordable and sizes.at_least(TINY, axis.extent):
            return axis
    return None


def _unroll(kernel: Kernel, axis: Axis, sizes: Sizes, target: Target) -> Kernel:
    count = sizes.fix(axis.extent)

    def unroll_reduction(original: Node, node: Node) -> Node:
        return unrolled(node, axis, count, target.has_fma) if isinstance(node, Reduce) and axis in node.over else node

    writes = []
    for write in kernel.rewritten(rule=unroll_reduction).writes:
        loops = tuple(other for other in write.loops if other is not axis)
        if axis not in write.loops:
            writes.append(write)
        elif write.reducer is not None and axis in kernel.summed:
            writes.append(
                write.changed(loops=loops, value=combine_along(write.reducer, write.value, axis, count, target.has_fma))
            )
        else:
            writes += [_substituted(write, axis, index(position), loops) for position in range(count)]
    rows = None if kernel.rows is None else kernel.rows - {axis}
    kernel = replace(kernel, writes=tuple(writes), rows=rows, summed=kernel.summed - {axis})
    return kernel.rewritten({axis.extent.atom: index(count)}) if isinstance(axis.extent.atom, Size) else kernel


def _substituted(write: Write, axis: Axis, value: Index, loops: tuple[Axis, ...]) -> Write:
    parts = {name: substitute(getattr(write, name), {axis: value}) for name in ("offset", "value", "mask")}
    return write.changed(loops=loops, **parts)


def _cut_into_pieces(kernel: Kernel, axis: Axis, sizes: Sizes, target: Target) -> Kernel:
    """Give each part of a concatenation its own range of the loop, in which it computes nothing of the others.

    Pieces of one length share a loop, and so share their common subexpressions.
    """
    if kernel.scatters or axis in kernel.summed or axis in (kernel.rows or ()):
        return kernel
    cut = [write for write in kernel.writes if axis in write.loops]
    tests = {}  # each test on this axis alone: where its answer changes, and its answer from there on
    for node in local_nodes(cut):
        if isinstance(node, NotNegative) and node.axes == {axis} and node.index.stride(axis) in (ONE, -ONE):
            rest = substitute(node.index, {axis: ZERO})
            if not reads_data(rest):
                tests[node] = (-rest, True) if node.index.stride(axis) is ONE else (rest + 1, False)
    edges = {edge for edge, _ in tests.values() if sizes.at_least(edge, 1) and sizes.at_least(axis.extent - 1, edge)}
    bounds = [ZERO, *sorted(edges, key=lambda edge: (sizes.hint(edge), edge.digest)), axis.extent]
    if not edges or len(kernel.writes) * len(bounds) > _MOST_WRITES or len(kernel.nodes) > _MOST_NODES:
        return kernel
    ranges = [(start, stop - start) for start, stop in pairwise(bounds) if sizes.at_least(stop - start, 1)]
    if len(ranges) < len(bounds) - 1:
        return kernel
    uneven = len({length for _, length in ranges}) > 1 or len(cut) < len(kernel.writes)
    if uneven and (target.runs_in_lockstep or kernel.summed):
        return kernel
    if uneven and any(axis in reduction.over for reduction in kernel.reductions):
        return kernel  # the write shares its loop, and its work, with a sum
    if uneven and kernel.rows is None:  # only the loops outside this one can be shared between threads
        outside = [other for other in kernel.outer if other is not axis and _is_outside(other, axis, cut[0], sizes)]
        if not sizes.at_least(volume(outside), TASKS_PER_CORE * target.cores):
            return kernel

    writes = [write for write in kernel.writes if axis not in write.loops]
    for start, length in ranges:
        piece = Axis(f"{axis.name}p", length)
        answers = {t: TRUE if sizes.at_least(start, edge) == then else FALSE for t, (edge, then) in tests.items()}
        for write in cut:
            # A reduction over the same axis is a loop of its own, in which the tests are still open.
            value = rewrite([write.value], given=answers, enter=lambda n: is_local(n) and axis in n.axes)[write.value]
            loops = tuple(piece if other is axis else other for other in write.loops)
            writes.append(_substituted(write.changed(value=value), axis, start + piece, loops))
    return replace(kernel, writes=tuple(writes))


def _is_outside(axis: Axis, other: Axis, write: Write, sizes: Sizes) -> bool:
    return sizes.at_least(write.offset.stride(axis) or ZERO, write.offset.stride(other) or ZERO)
