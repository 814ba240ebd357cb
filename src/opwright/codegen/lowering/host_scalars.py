"""Arithmetic on Python floats is done in float64, which devices do slowly or not at all. So the host does it."""

from opwright.ir.definitions import Load
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Apply, Expr, Scalar
from opwright.ir.kernel.nodes import Kernel, Stage
from opwright.ir.node import Node
from opwright.ir.reductions import Reduce


def host_scalars(kernel: Kernel) -> frozenset[Expr]:
    """The expressions with a float64 step that are the same throughout the kernel and read no tensor."""
    known: dict[Node, bool] = {}
    found: set[Expr] = set()
    for node in kernel.nodes:
        is_closed = not node.axes and not isinstance(node, Load | Reduce | Stage)
        known[node] = is_closed and all(known.get(child, True) for child in node.children)
        is_wide = any(isinstance(part, Expr) and part.dtype is FLOAT64 for part in (node, *node.children))
        if known[node] and is_wide and isinstance(node, Apply | Scalar) and node.dtype.compute is node.dtype:
            found.add(node)
    return frozenset(found)
