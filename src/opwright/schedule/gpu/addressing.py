"""What a GPU kernel may assume about its offsets."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

from opwright.ir.dtypes import INT32, INT64, DType
from opwright.ir.index import ONE, ZERO, Axis, Clamped, Index, Least, Quotient, Size, index, product, total
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.node import Node
from opwright.ir.sizes import Sizes
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.record import Schedule


def choose_addressing(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Whole vectors where they are aligned, and 32-bit offsets where they fit."""
    aligned = _aligned_offsets(kernel, schedule, context.sizes) if context.target.is_aligned else frozenset()
    return kernel, replace(schedule, aligned=aligned, index_type=_index_type(kernel, schedule, context.sizes))


def _aligned_offsets(kernel: Kernel, schedule: Schedule, sizes: Sizes) -> frozenset[Index]:
    """Those of contiguous vectors that always start at a multiple of their length."""

    def is_aligned(start: Index) -> bool:
        factors: dict[tuple[Node, ...], Index] = defaultdict(lambda: ZERO)
        for atoms, coefficient in start.terms:
            varying = tuple(atom for atom in atoms if not _is_of_sizes(atom))
            factors[varying] += product(index(atom) for atom in atoms if _is_of_sizes(atom)) * coefficient
        return all(sizes.equal(factor % schedule.lanes, 0) for factor in factors.values())

    return frozenset(
        offset
        for lane in schedule.vector
        for offset in kernel.offsets
        if offset.stride(lane) is ONE and is_aligned(offset - lane)
    )


def _index_type(kernel: Kernel, schedule: Schedule, sizes: Sizes) -> DType:
    """32 bits, which a GPU computes several times faster, if no index can need more. Data is always read in 64."""

    @cache
    def bound(node: Node) -> Index:
        match node:
            case Index():
                return total(product(map(bound, atoms)) * abs(coefficient) for atoms, coefficient in node.terms)
            case _ if _is_of_sizes(node):
                return index(node)
            case Axis():
                return bound(node.extent.atom.limit if isinstance(node.extent.atom, Least) else node.extent)
            case Clamped():
                return bound(node.limit)
            case Least():
                return bound(node.limit) + bound(node.other)
            case Quotient():
                return bound(node.dividend) // (node.divisor if _is_of_sizes(node.divisor) else ONE) + 1
        return ONE

    positions = [node for node in kernel.nodes if isinstance(node, Index)]
    positions += [axis.extent for axis in schedule.order]
    return INT32 if all(sizes.at_least(2**31 - 2**16, most) for most in set(map(bound, positions))) else INT64


def _is_of_sizes(node: Node) -> bool:
    """Whether it is known when the kernel is bound, unlike a loop's counter."""
    is_arithmetic = isinstance(node, Index | Quotient | Least)
    return type(node) is Size or (is_arithmetic and not node.axes and all(map(_is_of_sizes, node.children)))
