"""Replacing a load by the expression that defines the element."""

from collections.abc import Sequence

from opwright.ir.definitions import Define, Load, is_local, local_nodes
from opwright.ir.expressions import TRUE, Apply, Expr
from opwright.ir.index import Axis, axes_of, index, substitute
from opwright.ir.node import Node, rewrite
from opwright.ir.primitives import CHECKS
from opwright.ir.reductions import Reduce


def under_mask(expr: Expr, mask: Expr, safe: Sequence[Node] = ()) -> Expr:
    """`expr`, made safe to compute where `mask` is false: there it reads nothing and raises nothing.

    What is under `safe` is computed anyway. Masking it again would double its copies at each gather of a gather.
    """

    def restrict(original: Node, node: Node) -> Node:
        if isinstance(original, Load) and isinstance(node, Load):
            return node.source.at(node.indices, mask & node.mask)
        if isinstance(original, Apply) and original.primitive in CHECKS and isinstance(node, Apply):
            return node.primitive(node.operands[0] | ~mask, node.operands[1]) if node.primitive in CHECKS else node
        return node

    if mask is TRUE:
        return expr
    return rewrite([expr], restrict, {node: node for node in local_nodes(safe)}, is_local)[expr]


def open_load(load: Load, over: Sequence[Axis] = ()) -> Expr:
    """The body of a load's source at the load's indices. A reduction is given the axes `over` for its own."""
    source = load.source
    if not isinstance(source, Define):
        return source.sources[0].at(load.indices, load.mask)
    values = dict(zip(axes_of(source.shape), load.indices, strict=True))
    body = source.body
    if not isinstance(body, Reduce):
        return under_mask(substitute(body, values), load.mask, load.indices)
    values.update(zip(body.over, map(index, over), strict=True))
    return Reduce.build(body.reducer, tuple(over), under_mask(substitute(body.body, values), load.mask, load.indices))
