"""Extents that change from step to step inside one call, as those of the slice in `mask[:t] = 1` or in `x.roll(t)` do.

All the steps of a loop share their shapes, so a tensor with such an extent is inlined into those that read it:

    a[i] = x[i + t] for i < n - t;  y[i] = a[i] if i < n - t else 0    ->    y[i] = x[i + t] if i < n - t else 0
"""

from collections.abc import Sequence
from typing import Any

from opwright.ir.definitions import Define, Definition, Load, Program, Scatter
from opwright.ir.index import Axis, Shape, Size
from opwright.ir.inlining import open_load
from opwright.ir.node import Node, postorder, rewrite
from opwright.trace.value import Value


def with_steady_extents(results: Sequence[Value], symbol: Size) -> list[Value] | None:
    """None if an extent must still depend on `symbol`, as that of a reduction or of a scatter does."""

    def changes(node: Node) -> bool:
        return symbol in postorder(_extents_of(node))

    def inlined(original: Any, node: Any) -> Any:
        if isinstance(node, Load) and isinstance(node.source, Define) and not node.source.is_reduction:
            return open_load(node) if changes(node.source) else node
        return node

    roots = [result.definition for result in results]
    new = rewrite(roots, inlined, enter=lambda node: not isinstance(node, Program))
    if any(map(changes, postorder(map(new.__getitem__, roots)))):
        return None
    return [Value(result.context, new[result.definition], result.dtype) for result in results]


def _extents_of(node: Node) -> Shape:
    if isinstance(node, Axis):
        return (node.extent,)
    if isinstance(node, Scatter):
        return node.domain
    return node.shape if isinstance(node, Definition) else ()
