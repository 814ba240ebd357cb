"""Taking a mask out of a sum of products, where a tile would pay for it at every step and a BLAS could not take it.

    sum(where(m[i], a * b, 0) for k)  =  where(m[i], sum(a * b for k), 0)
    sum(where(m[k], a[k, i] * b[k, j], 0) for k)  =  sum(where(m[k], a[k, i], 0) * where(m[k], b[k, j], 0) for k)

Both factors are masked, so a NaN in either still adds nothing. Ignored targets and padding give such gradients.
"""

from opwright.ir.definitions import Define, Load, Program
from opwright.ir.expressions import TRUE, Expr, is_constant, operands_of
from opwright.ir.index import Axis, indices_of, substitute
from opwright.ir.node import Node
from opwright.ir.primitives import mul, select, where
from opwright.ir.reductions import SUM, Reduce
from opwright.plan.draft import Draft


def unmask_products(draft: Draft) -> None:
    draft.program = without_masked_products(draft.program)


def without_masked_products(program: Program) -> Program:
    is_masked = any(_unmasked(tensor, tensor) is not tensor for tensor in program.definitions)
    return program.rewritten(_unmasked) if is_masked else program


def _unmasked(original: Node, node: Node) -> Node:
    if not (isinstance(node, Define) and isinstance(total := node.body, Reduce) and total.reducer is SUM):
        return node
    choice = operands_of(total.body, where)
    factors = operands_of(choice[1], mul) if choice and is_constant(choice[2], 0) else ()
    if not factors or not all(isinstance(factor, Load) and factor.axes < choice[1].axes for factor in factors):
        return node
    mask = choice[0]
    if mask.axes.isdisjoint(total.over):
        return Define(node.shape, select(mask, Define(node.shape, Reduce(SUM, total.over, choice[1])).element, 0))
    first, second = (_masked(factor, mask) for factor in factors)  # type: ignore[arg-type]
    return (
        Define(node.shape, Reduce(SUM, total.over, first * second))
        if first is not None and second is not None
        else node
    )


def _masked(load: Load, mask: Expr) -> Expr | None:
    """None unless the load reads its source whole, and has every axis of the mask."""
    source, own = load.source, indices_of(load.source.shape)
    renamed = {i.atom: mine for i, mine in zip(load.indices, own, strict=True) if isinstance(i.atom, Axis)}
    is_whole = len(renamed) == len(own) and tuple(axis.extent for axis in renamed) == source.shape
    if not is_whole or load.mask is not TRUE or not mask.axes <= renamed.keys():
        return None
    return Define(source.shape, select(substitute(mask, renamed), source.element, 0)).at(load.indices)
