"""Classing each block of pairs as empty, partial or full.

A mask is bounded over a block by interval arithmetic, from the least and the greatest values that its parts take along
the block's rows or along its columns. That costs little, for indices and for lengths or document numbers alike. Only a
part that cannot be taken apart so, such as a boolean tensor, is computed for every pair.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntFlag

from opwright.ir.definitions import Definition, define_reduction
from opwright.ir.dtypes import BOOL, INT64, UINT8
from opwright.ir.expressions import FALSE, Apply, Expr, IndexValue, NotNegative, const
from opwright.ir.index import Axis, Index, Shape, in_order, index, substitute
from opwright.ir.node import Node, postorder
from opwright.ir.primitives import (
    CAST,
    absolute,
    add,
    bit_and,
    bit_not,
    bit_or,
    cast,
    eq,
    le,
    lt,
    maximum,
    minimum,
    ne,
    neg,
    select,
    sub,
)
from opwright.ir.reductions import MAX, MIN, Reducer
from opwright.plan.sweeps.pieces import Span

Bounds = tuple[Expr, Expr]  # of a condition: whether it is sure to hold, and whether it may


class BlockClass(IntFlag):
    """An empty block has neither."""

    PARTIAL = 1
    FULL = 2


def parts_for_each_pair(condition: Expr, row: Axis, column: Axis) -> list[Expr]:
    nodes = postorder([condition], lambda node: _parts(node, row, column))
    return [node for node in nodes if {row, column} <= node.axes and not _parts(node, row, column)]


def block_classes(
    removals: Sequence[Expr], blocks: Mapping[Axis, tuple[Axis, Span]], batches: Iterable[Axis]
) -> tuple[Definition, list[Axis]]:
    """A table, and its axes. `blocks` has, for the row and then the column, its block's number and its range."""
    (row, column), ((row_block, _), (column_block, _)) = blocks, blocks.values()
    is_empty, is_touched = FALSE, FALSE
    for condition in removals:
        sure, possible = _bounds(condition, row, column, blocks)
        is_empty, is_touched = is_empty | sure, is_touched | possible
    for _, span in blocks.values():
        is_touched |= NotNegative.build(span.overlap - 1)
    axes = [*(axis for axis in batches if axis in (is_empty | is_touched).axes), row_block, column_block]
    # One block of each row is always computed, so that a row with no pairs left gives what the formula says.
    has_others = _reduced(MAX, ~is_empty, [column_block])
    is_empty &= has_others | NotNegative.build(index(column_block) - 1)
    kind = select(is_touched, const(BlockClass.PARTIAL, UINT8), const(BlockClass.FULL, UINT8))
    return _defined(MAX, select(is_empty, 0, kind), axes, []), axes


def _parts(node: Node, row: Axis, column: Axis) -> Sequence[Expr]:
    """Those whose bounds give its own. Narrow integers may wrap around, and floats may be NaN."""
    if not {row, column} <= node.axes:
        return ()
    if isinstance(node, IndexValue | NotNegative):
        along_row = Index(tuple(term for term in node.index.terms if any(row in atom.axes for atom in term[0])))
        return () if column in along_row.axes else [IndexValue.build(i) for i in (along_row, node.index - along_row)]
    if not isinstance(node, Apply):
        return ()
    given = node.operands[-1].dtype
    if node.primitive in (bit_and, bit_or, bit_not):
        return node.operands if given is BOOL else ()
    if node.primitive in (lt, le, eq, ne, maximum, minimum) or (node.primitive is CAST and node.dtype is INT64):
        return node.operands if given.is_integer else ()
    return node.operands if node.primitive in (add, sub, neg, absolute) and given is INT64 else ()


def _bounds(condition: Expr, row: Axis, column: Axis, blocks: Mapping[Axis, tuple[Axis, Span]]) -> Bounds:
    known: dict[Node, Bounds] = {}
    for node in postorder([condition], lambda node: _parts(node, row, column)):
        if parts := _parts(node, row, column):
            known[node] = _combined(node, *(known[part] for part in parts))
            continue
        within = {axis: Axis(f"{axis.name}_within", blocks[axis][1].extent) for axis in blocks if axis in node.axes}
        placed = substitute(node, {axis: blocks[axis][1].start + own for axis, own in within.items()})
        known[node] = _reduced(MIN, placed, list(within.values())), _reduced(MAX, placed, list(within.values()))
    return known[condition]


def _combined(node: Expr, *operands: Bounds) -> Bounds:
    (low, high), (other_low, other_high) = operands[0], operands[-1]
    if isinstance(node, NotNegative):
        return low + other_low >= 0, high + other_high >= 0
    primitive = node.primitive if isinstance(node, Apply) else add
    if primitive in (add, bit_and, bit_or, maximum, minimum):
        return primitive(low, other_low), primitive(high, other_high)
    if primitive is sub:
        return low - other_high, high - other_low
    if primitive in (neg, bit_not):
        return primitive(high), primitive(low)
    if primitive in (lt, le):
        return primitive(high, other_low), primitive(low, other_high)
    if primitive in (eq, ne):
        sure, possible = eq(low, other_high) & eq(high, other_low), le(low, other_high) & le(other_low, high)
        return (sure, possible) if primitive is eq else (~possible, ~sure)
    if primitive is absolute:
        return maximum(maximum(low, -high), 0), maximum(-low, high)
    return cast(low, node.dtype), cast(high, node.dtype)


def _reduced(reducer: Reducer, expr: Expr, over: Sequence[Axis]) -> Expr:
    if expr.axes.isdisjoint(over):
        return expr
    axes = in_order(expr.axes.difference(over))
    return _defined(reducer, expr, axes, over).at(map(index, axes))


def _defined(reducer: Reducer, expr: Expr, axes: Sequence[Axis], over: Sequence[Axis]) -> Definition:
    def term(free: Shape, bound: Shape) -> Expr:
        return substitute(expr, dict(zip((*axes, *over), (*free, *bound), strict=True)))

    return define_reduction(reducer, tuple(axis.extent for axis in axes), tuple(axis.extent for axis in over), term)
