"""States of which each step changes one slice, as `cache[:, t] = y` does. A sweep writes only that slice.

    next[t, i] = state[t, i]    wherever i is not position[t]

Nothing is matched. Each comparison of an index with a position is assumed to fail in turn, and constants are followed.
"""

from dataclasses import dataclass

from opwright.ir.definitions import Define, Definition, Load, is_local, local_nodes, reads_data
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import FALSE, TRUE, Apply, Expr, IndexValue, Lookup, NotNegative, operands_of, same_index
from opwright.ir.index import ONE, Axis, Index, axes_of, index
from opwright.ir.inlining import open_load
from opwright.ir.node import Node, rewrite
from opwright.ir.primitives import eq, maximum, minimum, ne, select, where
from opwright.ir.recurrences import History, with_extent

_DEEPEST = 8  # definitions that are opened, one inside another


@dataclass(frozen=True)
class Slice:
    dim: int
    position: Definition  # at each step, in range. Its other dimensions have one element.


def changed_slice(history: History, new: Definition) -> Slice | None:
    if not isinstance(new, Define) or new.is_reduction:
        return None
    along, axes = history.recurrence.along, axes_of(history.shape)
    body = _written_out(new.body, axes[along])
    tests = {node.index for node in local_nodes([body]) if isinstance(node, NotNegative)}
    for dim, axis in enumerate(axes):
        for difference in sorted((d for d in tests if d.stride(axis) is ONE and -d in tests), key=lambda d: d.digest):
            position = index(axis) - difference
            sides = (
                {NotNegative(difference): a, NotNegative(-difference): b} for a, b in ((TRUE, FALSE), (FALSE, TRUE))
            )
            if (
                dim > along
                and position.axes <= {axes[along]}
                and all(_given(body, s) is history.element for s in sides)
            ):
                shape = with_extent((ONE,) * len(axes), along, history.shape[along])
                return Slice(dim, Define(shape, _clamped(position, axis.extent)))
    return None


def _clamped(position: Index, extent: Index) -> Expr:
    return maximum(minimum(IndexValue.build(position), IndexValue.build(extent - 1)), 0)


def _written_out(expr: Expr, time: Axis) -> Expr:
    """With the formulas of the integers and conditions that it loads, and of what is as large as the state."""
    axes = expr.axes

    def opened(original: Node, node: Node) -> Node:
        if isinstance(node, Load) and isinstance(node.source, Define) and not node.source.is_reduction:
            is_wanted = node.axes >= axes or not (node.dtype.is_float or node.axes <= {time})
            return open_load(node) if is_wanted and not any(map(reads_data, node.indices)) else node
        if isinstance(node, Apply) and node.primitive in (eq, ne) and node.operands[0].dtype is INT64:
            is_same = same_index(*map(Lookup.build, node.operands))
            return is_same if node.primitive is eq else ~is_same
        return select(*choice) if (choice := operands_of(node, where)) else node

    for _ in range(_DEEPEST):
        if (new := rewrite([expr], opened, enter=is_local)[expr]) is expr:
            break
        expr = new
    return expr


def _given(expr: Expr, known: dict[NotNegative, Expr]) -> Expr:
    return rewrite([expr], given=known, enter=is_local)[expr]
