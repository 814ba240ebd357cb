"""Vector maths: the transcendental primitives written in plain arithmetic."""

from opwright.codegen.maths.machine import from_library
from opwright.ir import elementary
from opwright.ir.expressions import Apply, Expr
from opwright.schedule.target import Target


def expand(node: Apply, target: Target) -> Expr:
    """`node` in terms of `ir.primitives` and `maths.machine`, given that its operands already are."""
    if node.primitive is elementary.sigmoid:
        return 1 / (1 + from_library(elementary.exp)(-node.operands[0]))
    if node.primitive in vars(elementary).values() and node.primitive.cost >= 10:
        return from_library(node.primitive)(*node.operands)
    return node
