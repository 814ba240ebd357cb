"""What a GPU kernel may assume about its offsets."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from opwright.ir.definitions import Load, local_nodes
from opwright.ir.dtypes import INT32, INT64, DType
from opwright.ir.expressions import TRUE, Expr, Lookup
from opwright.ir.index import ONE, Axis, Clamped, Index, Least, Quotient, Size, index, product, total
from opwright.ir.kernel.nodes import Buffer, Kernel, MatrixProduct, SharedTile, StageLoad, Write
from opwright.ir.loops import Counter
from opwright.ir.node import Node
from opwright.ir.sizes import Sizes
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.gpu.digits import powers
from opwright.schedule.passes.alignment import exact_quotient, is_of_sizes
from opwright.schedule.record import Schedule, WideAccess

_WIDEST = 16  # bytes in one access


def choose_addressing(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Whole vectors where they are aligned, and 32-bit offsets where they fit."""
    sizes = context.sizes
    if context.target.is_aligned and schedule.vector:
        schedule = replace(schedule, aligned=_aligned_offsets(kernel, schedule, sizes))
    elif context.target.is_aligned and schedule.held:
        schedule = replace(schedule, wide=frozenset(_wide_accesses(kernel, frozenset(schedule.held), sizes)))
    return kernel, replace(schedule, index_type=_index_type(kernel, schedule, context))


def _wide_accesses(kernel: Kernel, held: frozenset[Axis], sizes: Sizes) -> Iterator[WideAccess]:
    """Where the copies of some loads, or of a write, cover whole aligned runs. So no other element is touched."""
    groups: dict[tuple[Any, ...], list[Index]] = defaultdict(list)
    for place, offset, mask, writer in _accesses(kernel):
        groups[place, offset - _unrolled_part(offset, held - mask.axes), mask, writer].append(offset)
    for (place, start, mask, writer), offsets in groups.items():
        buffer, dtype = (place, place.dtype) if isinstance(place, Buffer) else (None, place.body.dtype)
        covered = {value for offset in offsets for value in _values(offset - start)}
        for length in reversed(powers(2, _WIDEST // dtype.size)):
            is_whole = len({value // length for value in covered}) * length == len(covered)
            if is_whole and exact_quotient(start, length, sizes) is not None:
                yield from (WideAccess(buffer, offset, mask, bool(writer), start, length) for offset in offsets)
                break


def _accesses(kernel: Kernel) -> Iterator[tuple[Buffer | SharedTile, Index, Expr, Node | None]]:
    """Each with what writes there, unless it is a read. The tiles are those that hold fragments."""
    has_fragments = any(isinstance(node, MatrixProduct) for node in kernel.nodes)
    for node in kernel.nodes:
        if isinstance(node, Load) and type(node.source) is Buffer:
            yield node.source, node.indices[0], node.mask, None
        elif isinstance(node, Write) and type(node.buffer) is Buffer and not node.reducer:
            yield node.buffer, node.offset, node.mask, node
        elif isinstance(node, StageLoad) and isinstance(node.stage, SharedTile) and has_fragments:
            yield node.stage, node.indices[0], TRUE, None
        elif isinstance(node, SharedTile) and has_fragments:
            yield node, node.place, TRUE, node


def _unrolled_part(offset: Index, held: frozenset[Axis]) -> Index:
    """Its terms that have no size, and no axis but held ones that the other terms lack."""
    terms = [Index((term,)) for term in offset.terms]
    known = [term for term in terms if not any(isinstance(node, Size | Lookup) for node in local_nodes([term]))]
    while True:
        held = held.difference(*(term.axes for term in terms if term not in known))
        if all(term.axes <= held for term in known):
            return total(known)
        known = [term for term in known if term.axes <= held]


def _values(position: Index) -> Iterator[int]:
    axes = list(position.axes)
    points = itertools.product(*(range(axis.extent.constant or 1) for axis in axes))
    return (position.evaluate(dict(zip(axes, point, strict=True))) for point in points)


def _aligned_offsets(kernel: Kernel, schedule: Schedule, sizes: Sizes) -> frozenset[Index]:
    """Those of contiguous vectors that always start at a multiple of their length."""
    return frozenset(
        offset
        for lane in schedule.vector
        for offset in kernel.offsets
        if offset.stride(lane) is ONE and exact_quotient(offset - lane, schedule.lanes, sizes) is not None
    )


def _index_type(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> DType:
    """32 bits, which a GPU computes several times faster, if no index can need more. Data is always read in 64."""

    @cache
    def bound(node: Node) -> Index:
        match node:
            case Index():
                return total(product(map(bound, atoms)) * abs(coefficient) for atoms, coefficient in node.terms)
            case _ if is_of_sizes(node):
                return index(node)
            case Counter() if node in context.trips:
                return total(map(bound, context.trips[node])) + 1
            case Axis():
                return bound(node.extent.atom.limit if isinstance(node.extent.atom, Least) else node.extent)
            case Clamped():
                return bound(node.limit)
            case Least():
                return bound(node.limit) + bound(node.other)
            case Quotient():
                return bound(node.dividend) // (node.divisor if is_of_sizes(node.divisor) else ONE) + 1
        return ONE

    positions = [node for node in kernel.nodes if isinstance(node, Index)]
    positions += [axis.extent for axis in schedule.order]
    return INT32 if all(context.sizes.at_least(2**31 - 2**16, most) for most in set(map(bound, positions))) else INT64
