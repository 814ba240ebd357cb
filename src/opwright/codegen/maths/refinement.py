"""Newton refinement of float32 quotients and square roots.

OpenCL lets them be off by 2.5 and 3 units in the last place, and Mali and Adreno offer nothing better. Then 41 / 41 can
be below 1, which a `floor`, a remainder or a pixel's index turns into a whole step. A fused multiply-add gives the
residual without cancellation, so one step

    q + (a - q b) / b        s + (x - s s) / (2 s)

makes a result that float32 can hold exact, and rounds any other correctly unless it is within about 1e-6 of a unit of a
tie. Where the residual or the reciprocal underflows, the driver's result stands.
"""

import math

from opwright.ir.dtypes import FLOAT32
from opwright.ir.expressions import Apply, Expr
from opwright.ir.node import Node, rewrite
from opwright.ir.primitives import div, fma, ne, select, sqrt
from opwright.target import Target


def refined(expansion: Expr, operands: tuple[Expr, ...], target: Target) -> Expr:
    """`expansion`, with each division and root above its `operands` refined where the target needs that.

    One that is the same throughout the kernel, such as a ratio of sizes, is cheap enough to refine on any driver.
    """

    def rule(original: Node, node: Node) -> Node:
        if not isinstance(node, Apply) or node.dtype is not FLOAT32 or (target.has_ieee_division and node.axes):
            return node
        if node.primitive is div:
            a, b = node.operands
            return _corrected(node, fma(-node, b, a), 1 / b)
        if node.primitive is sqrt:
            return _corrected(node, fma(-node, node, node.operands[0]), 0.5 / node)
        return node

    return rewrite([expansion], rule, {operand: operand for operand in operands})[expansion]


def _corrected(estimate: Expr, residual: Expr, slope: Expr) -> Expr:
    """A zero keeps its sign, and an infinite operand or result is left alone."""
    better = fma(residual, slope, estimate)
    return select(ne(residual, 0) & (abs(better) < math.inf), better, estimate)
