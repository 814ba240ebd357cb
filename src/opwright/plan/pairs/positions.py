"""An arg-max of pairs as two plain reductions, which can be put together from blocks.

    x[i, argmax(x[i, j] for j)]  =  m[i]  =  max(x[i, j] for j)
    argmax(x[i, j] for j)        =  min(j if x[i, j] is m[i], or NaN, for j)

That is how `x.max(-1).values` becomes the maximum of a softmax.
"""

from collections.abc import Callable

from opwright.ir.definitions import Define, Definition, Load, Program, is_local
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import TRUE, IndexValue, Lookup, operands_of
from opwright.ir.index import axes_of, index, substitute
from opwright.ir.node import Node, rewrite
from opwright.ir.primitives import eq, is_nan, select, with_gradient_of
from opwright.ir.reductions import ARGMAX, MAX, MIN, Reduce


def as_plain_reductions(program: Program, is_pairwise: Callable[[Definition], bool]) -> dict[Definition, Definition]:
    """For the first extreme of a tensor that goes on to other pairs, and so takes several passes anyway."""
    defines = [tensor for tensor in program.definitions if isinstance(tensor, Define)]
    going_on = {source for t in defines if not t.is_reduction for source in t.sources if source.shape == t.shape}
    found: dict[Definition, Definition] = {}
    for search in defines:
        body = search.body
        if not (isinstance(body, Reduce) and body.reducer.finds_position and len(body.over) == 1):
            continue
        if not (isinstance(score := body.body, Load) and score.mask is TRUE and score.source in going_on):
            continue
        (axis,), place = body.over, Lookup.build(search.at(map(index, axes_of(search.shape))))
        gather = substitute(score, {axis: place})
        readers = [tensor for tensor in defines if gather in tensor.loads and tensor.shape == search.shape]
        if readers and is_pairwise(score.source):
            best = Define(search.shape, Reduce(MAX if body.reducer is ARGMAX else MIN, body.over, score))
            is_best = eq(score, best.element) | is_nan(score)
            position = select(is_best, IndexValue.build(index(axis)), MIN.identity(INT64))
            found[search] = Define(search.shape, Reduce(MIN, body.over, position))
            given = {gather: best.element}
            found.update((t, Define(t.shape, rewrite([t.body], _value, given, is_local)[t.body])) for t in readers)
            break
    return found


def _value(original: Node, node: Node) -> Node:
    return next(iter(operands_of(node, with_gradient_of)), node)
