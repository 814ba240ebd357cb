"""Ties: the gradient of `amax` looks for the values that equal the maximum, so both programs need the same bits."""

from opwright.ir.definitions import Define, Definition, Load, loads_in, local_nodes
from opwright.ir.expressions import Apply, Expr, operands_of
from opwright.ir.node import Node
from opwright.ir.primitives import detach, eq, ne
from opwright.ir.reductions import MAX, MIN, Reduce


def looks_for_ties(tensor: Definition) -> bool:
    """Or finds an extreme whose gradient will."""
    return isinstance(tensor, Define) and any(map(_matters, local_nodes([tensor.body])))


def _matters(node: Node) -> bool:
    if isinstance(node, Reduce):
        return node.reducer in (MAX, MIN) and node.dtype.is_float and not _is_detached(node.body)
    is_test = isinstance(node, Apply) and node.primitive in (eq, ne) and node.operands[0].dtype.is_float
    return is_test and all(loads_in([operand]) for operand in node.children)


def _is_detached(expr: Expr) -> bool:
    return bool(operands_of(expr, detach)) or (
        isinstance(expr, Load) and isinstance(expr.source, Define) and _is_detached(expr.source.body)
    )
