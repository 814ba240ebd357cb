"""Whether a backward that the user wrote is linear in its cotangents, as a true one is and one that clips them is not.

Only a linear one may be given the sum of several cotangents in place of each, or each part in place of their sum.
"""

from collections.abc import Container

from opwright.ir import primitives as p
from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import Define, Definition, GradientRule, Load, RuleResult, Scatter, local_nodes
from opwright.ir.expressions import Apply, Expr, is_constant
from opwright.ir.node import Node
from opwright.ir.recurrences import bound_by
from opwright.ir.reductions import SUM, Reduce

# Linear in all their operands together, after any conditions.
_ADDITIVE = {p.add, p.sub, p.neg, p.select, p.where, p.lazy_select, p.detach, p.row_major, p.CAST}


def is_linear(rule: GradientRule) -> bool:
    """False if in doubt."""
    bound = bound_by(rule)
    steps = (tensor for tensor in bound if tensor not in rule.cotangents)
    given = (gradient for gradient in rule.gradients if gradient is not None)
    return all(_is_term(each, bound) for each in given) and all(_keeps_linear(each, bound) for each in steps)


def _is_term(tensor: Definition, linear: Container[Definition]) -> bool:
    """Whether it is linear or zero."""
    while tensor not in linear and isinstance(tensor, Define) and isinstance(tensor.body, Load):
        tensor = tensor.body.source
    return tensor in linear or (isinstance(tensor, Define) and is_constant(tensor.body, 0))


def _keeps_linear(tensor: Definition, linear: Container[Definition]) -> bool:
    match tensor:
        case Define():
            return _is_linear_in(tensor.body, linear)
        case Scatter():
            return tensor.reducer is SUM and _is_term(tensor.initial, linear) and _is_linear_in(tensor.value, linear)
        case Convolution():
            return sum(source in linear for source in tensor.sources) == 1
    return isinstance(tensor, RuleResult)


def _is_linear_in(body: Expr, linear: Container[Definition]) -> bool:
    varying: set[Node] = set()

    def is_term(expr: Expr) -> bool:
        return expr in varying or is_constant(expr, 0) or (isinstance(expr, Load) and _is_term(expr.source, linear))

    def keeps_linear(node: Node) -> bool:
        if isinstance(node, Reduce):
            return node.reducer is SUM
        if not isinstance(node, Apply) or not node.dtype.is_float:
            return False
        if node.primitive in _ADDITIVE:
            return all(map(is_term, node.operands[node.primitive.conditions :]))
        if node.primitive is p.mul:
            return not varying.issuperset(node.operands)
        return node.primitive is p.div and node.operands[1] not in varying

    for node in local_nodes([body]):
        if not varying.isdisjoint(node.children):
            if not keeps_linear(node):
                return False
            varying.add(node)
        elif isinstance(node, Load) and node.source in linear:
            varying.add(node)
    return is_term(body)
