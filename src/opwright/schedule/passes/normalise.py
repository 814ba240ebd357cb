"""Rewrites of a kernel's loops that every strategy wants: fewer axes, no tiny ones, no tests on an index."""

from dataclasses import replace
from itertools import pairwise, permutations

from opwright.ir.definitions import is_local, local_nodes, reads_data
from opwright.ir.dtypes import FLOAT32, INT32
from opwright.ir.expressions import FALSE, TRUE, Apply, Expr, NotNegative, operands_of
from opwright.ir.index import ONE, ZERO, Axis, Index, Size, index, substitute, volume
from opwright.ir.kernel.buckets import REUSE, TASKS_PER_CORE, TINY
from opwright.ir.kernel.nodes import Kernel, Write, is_nested
from opwright.ir.kernel.traits import cost, is_sliding
from opwright.ir.kernel.unrolling import combine_along, unrolled
from opwright.ir.loops import varies_by_trip
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.primitives import CAST, bit_and, bit_or, bit_xor, cast, mul, shift_right
from opwright.ir.reductions import SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.target import Target

_MOST_NODES = 2000  # unrolling and cutting stop before a kernel grows past this
_MOST_WRITES = 64
_MOST_REDUCTIONS = 24


def normalise(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    kernel = _with_joins_unrolled(_merge_axes(kernel), sizes, target)
    while (axis := _find_tiny_axis(kernel, sizes)) is not None:
        kernel = _merge_axes(_unroll(kernel, axis, sizes, target))
    kernel = kernel.rewritten(rule=_unpacked_in_words)
    if not (kernel.reductions or kernel.scatters) and len(set(map(frozenset, kernel.binders))) == 1:
        kernel = replace(kernel, rows=None)
    for axis in kernel.axes:
        kernel = _cut_into_pieces(kernel, axis, sizes, target)
    return kernel


def _unpacked_in_words(original: Node, node: Node) -> Node:
    """Bit fields of a small integer that become floats are cut out of its 32-bit form.

    It is then widened once for all its fields, and not once for each. Nor do x86 and GPUs have shifts of bytes.
    """
    source = operands_of(node, CAST)
    if not (source and isinstance(node, Apply) and node.dtype is FLOAT32 and source[0].dtype.is_integer):
        return node
    if source[0].dtype.size >= INT32.size or not _is_bitwise(source[0]):
        return node
    words: dict[Expr, Expr] = {}
    for part in postorder(source, lambda part: part.operands if _is_bitwise(part) else ()):
        words[part] = part.primitive(*map(words.get, part.operands)) if _is_bitwise(part) else cast(part, INT32)
    return cast(words[source[0]], FLOAT32)


def _is_bitwise(expr: Expr) -> bool:
    """Whether it gives the same number in any wider type."""
    return isinstance(expr, Apply) and expr.primitive in (bit_and, bit_or, bit_xor, shift_right)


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


def _with_joins_unrolled(kernel: Kernel, sizes: Sizes, target: Target) -> Kernel:
    """A sum over a concatenation of a few parts of one fixed length takes them side by side, and so needs no masks."""
    ordered = (total for total in kernel.reductions if is_nested(total) or total.reducer is not SUM)
    axes = {axis for total in kernel.reductions for axis in total.over}
    axes = axes.difference(*(write.loops for write in kernel.writes), *(total.over for total in ordered))
    for node in kernel.nodes:
        if isinstance(node, NotNegative) and len(node.axes) == 1 and node.axes <= axes:
            (axis,) = node.axes
            length, extent = (index(axis) - node.index).constant, axis.extent.constant
            if length and extent and TINY < length < extent <= TINY * length and extent % length == 0:
                part = Axis(f"{axis.name}j", index(extent // length))
                split = kernel.rewritten({axis: index(part) * length + axis.with_extent(index(length))})
                return _unroll(split, part, sizes, target)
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
        if not isinstance(node, Reduce) or axis not in node.over:
            return node
        if count == 2 and kernel.pairwise and target.has_simd_registers and _is_long_product(node):
            # Two sums take two multiply-adds for each step of a tile, where one sum of pairs takes three operations.
            others = tuple(other for other in node.over if other is not axis)
            even, odd = (Reduce.build(SUM, others, substitute(node.body, {axis: place})) for place in (ZERO, ONE))
            return even + odd
        return unrolled(node, axis, count, target.has_fma)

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


def _is_long_product(total: Reduce) -> bool:
    is_product = total.reducer is SUM and total.dtype.is_float and bool(operands_of(total.body, mul))
    return is_product and len(total.over) > 1 and not is_nested(total)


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
            if not reads_data(rest) and not varies_by_trip(rest):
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
