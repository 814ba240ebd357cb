"""The products that a sum must see, so that it gets the same bits in every program that computes it.

A sum fuses a multiply with its add only where it sees the multiply. Backward computes short and nested sums again and
compares them with saved maxima, so neither program may read such a product from memory, even if it is an output.
"""

from opwright.ir.definitions import Define, Definition, Load, Program, RuleResult
from opwright.ir.expressions import Apply, Const, operands_of
from opwright.ir.node import Node, postorder
from opwright.ir.primitives import detach, mul, neg, row_major, select, where, with_gradient_of
from opwright.ir.reductions import PRODUCT, SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.statements import is_tiny_reduction

_MOST_NODES = 100  # a chain of choices between shifted copies doubles at each link, and so has to be stored somewhere


def summed_products(program: Program, sizes: Sizes, of_every_sum: bool = False) -> set[Definition]:
    """With the views, masks and signs between each product and its sum."""

    def parts(node: Node) -> tuple[Node, ...]:
        """What `node` may only pass on."""
        match node:
            case Load():
                return (node.source,)
            case RuleResult():
                return node.sources
            case Define() if not node.is_reduction or is_tiny_reduction(node, sizes):
                return (node.body,)
            case Apply() if node.primitive in (select, where):
                return node.operands[1:]
            case Apply() if node.primitive in (neg, detach, row_major, with_gradient_of):
                return node.operands[:1]
            case Apply() if node.primitive is mul and any(isinstance(factor, Const) for factor in node.operands):
                return node.operands
        return ()

    terms = [
        tensor.body.body
        for tensor in program.definitions
        if isinstance(tensor, Define) and isinstance(tensor.body, Reduce)
        if tensor.body.reducer is SUM and tensor.dtype.is_float
        if of_every_sum
        or is_tiny_reduction(tensor, sizes)
        or not sizes.at_least(program.memory.allowance, tensor.numel)
    ]
    written_out: dict[Node, int] = {}  # how many nodes lie between each and its products, or 0 if it has none
    for node in postorder(terms, parts):
        below = sum(written_out[part] for part in parts(node))
        is_product = bool(operands_of(node, mul)) or (isinstance(node, Reduce) and node.reducer is PRODUCT)
        written_out[node] = min(below + 1, _MOST_NODES) if below or is_product else 0
    return {node for node, count in written_out.items() if isinstance(node, Definition) and 0 < count < _MOST_NODES}
