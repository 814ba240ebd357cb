"""Maths on NVIDIA's special-function units."""

from collections import defaultdict

from opwright.codegen.maths.arithmetic import polynomial
from opwright.codegen.maths.machine import LibraryFunction, from_library
from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.definitions import Load
from opwright.ir.dtypes import FLOAT32
from opwright.ir.expressions import Apply, Expr, operands_of
from opwright.ir.kernel.nodes import Kernel, MatrixProduct, Stage, StageLoad, Write
from opwright.ir.node import Node
from opwright.ir.reductions import SUM, Reduce

# CUDA's own are within 2 ULP. Its exp2, log2 and log10 miss some results that a float holds exactly.
_IN_LIBRARY = {el.exp, el.expm1, el.log, el.log1p, el.tanh, el.erf}
# These keep at least 16 bits, and take a third of the instructions.
_ROUGH = {
    primitive: LibraryFunction(f"rough_{primitive.name}", primitive.reference, folds=False, symbol=f"rough_{name}")
    for primitive, name in ((p.div, "divide"), (el.exp, "exp"))
}
_ROUGH_LOG = LibraryFunction("rough_log", el.log.reference, folds=False, symbol="rough_log")  # not near 1
_SMOOTH = {p.add, p.sub, p.mul, p.div, p.fma, p.neg, p.sqrt, p.select, el.sigmoid, el.power, *_IN_LIBRARY}


def expand_on_cuda(node: Apply, is_rough: bool) -> Expr | None:
    """None for what every target expands alike."""
    exp = _ROUGH[el.exp] if is_rough else from_library(el.exp)
    divide = _ROUGH[p.div] if is_rough else p.div
    if node.primitive is el.sigmoid:
        (x,) = node.operands
        small = exp(p.select((x < 0) | p.is_nan(x), x, -x))  # as log_sigmoid has it, so that the two share it
        return divide(p.select(x < 0, small, 1), 1 + small)
    if is_rough and node.primitive is el.log1p:
        (x,) = node.operands
        return p.select(abs(x) < 1 / 32, x * polynomial(x, (1, -1 / 2, 1 / 3)), _ROUGH_LOG(1 + x))
    if is_rough and node.primitive in _ROUGH:
        return _ROUGH[node.primitive](*node.operands)
    return from_library(node.primitive)(*node.operands) if node.primitive in _IN_LIBRARY else None


def rough_nodes(kernel: Kernel, is_between_products: bool) -> set[Node]:
    found = _inexact(kernel) if is_between_products else _unseen(kernel)
    return {node for node in found if isinstance(node, Apply) and node.dtype is FLOAT32}


def _inexact(kernel: Kernel) -> set[Node]:
    """The exponentials, and whatever follows from a matrix instruction. A quotient of positions must stay exact."""
    found: set[Node] = set()
    for node in kernel.nodes:
        if isinstance(node, MatrixProduct) or operands_of(node, el.exp) or not found.isdisjoint(node.children):
            found.add(node)
    return found


def _unseen(kernel: Kernel) -> set[Node]:
    """In a kernel on 16-bit floats, the float32 values whose last bits nothing can tell.

    They are never compared, rounded to an integer or written as an element of a wider tensor.
    """
    loads = [node for node in kernel.nodes if isinstance(node, Load) and node.dtype.is_float]
    rank = max((len(load.axes) for load in loads), default=0)
    if not loads or any(load.dtype.size > 2 and len(load.axes) == rank for load in loads):
        return set()
    is_seen: dict[Node, bool] = defaultdict(bool)
    for node in reversed(kernel.nodes):
        if isinstance(node, Apply) and node.primitive is p.CAST:
            sees = not (node.dtype.is_float and node.dtype.size == 2)
        elif isinstance(node, Apply):
            sees = is_seen[node] or node.primitive not in _SMOOTH
        elif isinstance(node, Reduce):
            sees = is_seen[node] or node.reducer is not SUM
        else:
            sees = not isinstance(node.value, Reduce) if isinstance(node, Write) else is_seen[node]
            sees = sees or not isinstance(node, Write | Stage | StageLoad)
        for child in node.children:
            is_seen[child] |= sees
    return {node for node in kernel.nodes if not is_seen[node]}
