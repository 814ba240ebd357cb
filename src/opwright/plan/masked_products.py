"""Taking a mask out of a sum of products, where a tile would pay for it at every step and a BLAS could not take it.

    sum(where(m[i], a * b, 0) for k)  =  where(m[i], sum(a * b for k), 0)
    sum(where(m[k], a[k, i] * b[k, j], 0) for k)  =  sum(where(m[k], a[k, i], 0) * where(m[k], b[k, j], 0) for k)

Both factors are masked, so a NaN in either still adds nothing. Ignored targets and padding give such gradients.
In a large product one factor may lack some of the mask's axes, and is zeroed where the mask is false all along them.
Then a NaN spreads further than before only if some result that was not masked had read it anyway.
"""

from collections.abc import Sequence

from opwright.ir.definitions import Define, Program, define_reduction, loads_in
from opwright.ir.expressions import Expr, is_constant, operands_of
from opwright.ir.index import Axis, Shape, in_order, index, substitute, volume
from opwright.ir.node import Node
from opwright.ir.primitives import mul, select, where
from opwright.ir.reductions import MAX, SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.plan.draft import Draft

_LARGE = 1 << 22  # multiplications, which repay a pass over the mask


def unmask_products(draft: Draft) -> None:
    draft.program = without_masked_products(draft.program, draft.sizes, 0 if draft.target.is_inside_kernel else _LARGE)


def without_masked_products(program: Program, sizes: Sizes, large: int = _LARGE) -> Program:
    if all(_unmasked(tensor, sizes, large) is tensor for tensor in program.definitions):
        return program
    return program.rewritten(lambda original, node: _unmasked(node, sizes, large))


def _unmasked(node: Node, sizes: Sizes, large: int) -> Node:
    if not (isinstance(node, Define) and isinstance(total := node.body, Reduce) and total.reducer is SUM):
        return node
    choice = operands_of(total.body, where)
    factors = operands_of(choice[1], mul) if choice and is_constant(choice[2], 0) else ()
    if not factors or not all(factor.axes < choice[1].axes for factor in factors):
        return node
    mask = choice[0]
    if mask.axes.isdisjoint(total.over):
        return Define(node.shape, select(mask, Define(node.shape, Reduce(SUM, total.over, choice[1])).element, 0))
    covering = sum(mask.axes <= factor.axes for factor in factors)
    if not covering or (covering == 1 and not sizes.at_least(volume(choice[1].axes), large)):
        return node
    first, second = (_masked(factor, mask) for factor in factors)
    return Define(node.shape, Reduce(SUM, total.over, first * second))


def _masked(factor: Expr, mask: Expr) -> Expr:
    """A definition of its own, so that it can be stored. It keeps the order of the dimensions that the factor loads."""
    loads = sorted(loads_in([factor]), key=lambda load: -len(load.axes))
    order = [axis for load in loads for position in load.indices for axis in in_order(position.axes)]
    axes = tuple(dict.fromkeys([*order, *in_order(factor.axes)]))
    if others := in_order(mask.axes - factor.axes):
        mask = _named(mask, [axis for axis in axes if axis in mask.axes], others)
    return _named(select(mask, factor, 0), axes)


def _named(expr: Expr, axes: Sequence[Axis], any_along: Sequence[Axis] = ()) -> Expr:
    def term(free: Shape, bound: Shape) -> Expr:
        return substitute(expr, dict(zip((*axes, *any_along), (*free, *bound), strict=True)))

    shape, extents = (tuple(axis.extent for axis in side) for side in (axes, any_along))
    return define_reduction(MAX, shape, extents, term).at(map(index, axes))
