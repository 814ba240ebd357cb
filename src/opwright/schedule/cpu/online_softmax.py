"""Online softmax: one pass over the pairs for sums that are weighted by `exp(score - greatest score)`.

Softmax, log-sum-exp and attention need the greatest score of a row before they can add anything up. But with the row
cut into blocks, and m_c the greatest score in block c,

    sum_j exp(s_j - m) v_j  =  sum_c exp(m_c - m) (sum_{j in c} exp(s_j - m_c) v_j),

so each block is scored, searched and summed while it is in cache, and only its maximum and its sums are kept.
"""

from dataclasses import replace
from functools import reduce

from opwright.ir.definitions import local_nodes
from opwright.ir.elementary import exp
from opwright.ir.expressions import Expr, operands_of
from opwright.ir.index import Axis, Least, ceil_div, index, substitute
from opwright.ir.kernel.nodes import Kernel, Stage, StageLoad
from opwright.ir.primitives import div, mul, sub, zero_if_infinite
from opwright.ir.reductions import MAX, SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.cpu.staging import stage_between_passes
from opwright.schedule.record import Schedule, Strategy

_BLOCK = 256


def stage_rows(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    """Keep what several passes over a row need, a block at a time where the algebra above allows it."""
    streamed = (
        _online_softmax(kernel, schedule, context.sizes)
        if schedule.strategy is Strategy.TILE and not schedule.is_blocked
        else None
    )
    return streamed or stage_between_passes(kernel, schedule, context.sizes)


def _online_softmax(kernel: Kernel, schedule: Schedule, sizes: Sizes) -> Scheduled | None:
    """None unless every reduction along some axis is that maximum or such a sum."""
    top = next((r for r in kernel.reductions if r.reducer is MAX and r.dtype.is_float and len(r.over) == 1), None)
    if top is None or top.axes != kernel.rows or any(top.over[0] in write.loops for write in kernel.writes):
        return None
    (axis,) = top.over
    sums = [reduction for reduction in kernel.reductions if axis in reduction.over and reduction is not top]
    weights = [exp(top.body - shift) for shift in (top, zero_if_infinite(top))]
    parts = [_weighted(reduction, weights) for reduction in sums]
    if not sums or None in parts or sizes.at_least(_BLOCK, axis.extent):
        return None

    block = Axis("block", ceil_div(axis.extent, _BLOCK))
    length = Least.build(index(_BLOCK), axis.extent - index(block) * _BLOCK)
    scored, inner = Axis("scored", length), Axis("inner", length)

    def in_block(expr: Expr, position: Axis) -> Expr:
        return substitute(expr, {axis: index(block) * _BLOCK + position})

    def per_block(expr: Expr) -> Expr:
        over = (block, *schedule.sorted(expr.axes - top.axes - {block}))
        return StageLoad(Stage(over, expr), tuple(map(index, over)))

    score = StageLoad(Stage((scored,), in_block(top.body, scored)), (index(inner),))
    block_top = Reduce(MAX, (inner,), score)
    weight: Expr = exp(score - zero_if_infinite(block_top))
    if any(not reduction.axes <= top.axes for reduction in sums):  # it is used for each column of the values
        weight = StageLoad(Stage((inner,), weight), (index(inner),))
    replaced: dict[Expr, Expr] = {}
    for reduction, (own, varying, scale) in zip(sums, filter(None, parts), strict=True):
        term = reduce(mul, [in_block(factor, inner) for factor in varying], weight)
        shift = operands_of(operands_of(own, exp)[0], sub)[1]
        total: Expr = Reduce(SUM, (block,), exp(per_block(block_top) - shift) * per_block(Reduce(SUM, (inner,), term)))
        replaced[reduction] = reduce(mul, scale, total)
    replaced[top] = Reduce(MAX, (block,), per_block(block_top))
    # A replacement may itself mention the maximum or another sum, such as the one that normalises.
    while any(node in replaced for node in kernel.nodes):
        kernel = kernel.rewritten(replaced)

    order = list(schedule.order)
    order[order.index(axis) : order.index(axis) + 1] = [scored, inner]
    order.insert(len(schedule.grid), block)
    return kernel, replace(schedule, order=tuple(order))


def _weighted(reduction: Reduce, weights: list[Expr]) -> tuple[Expr, list[Expr], list[Expr]] | None:
    """The factors of a sum's term: its weight, the others that vary along the sum, and those that do not."""
    if reduction.reducer is not SUM or len(reduction.over) > 1:
        return None
    (axis,) = reduction.over
    pending, varying, scale = [reduction.body], [], []
    while pending:
        factor = pending.pop()
        ratio = operands_of(factor, div)
        if axis not in factor.axes:
            scale.append(factor)
        elif ratio and axis not in ratio[1].axes:
            pending += [ratio[0], 1 / ratio[1]]
        elif operands_of(factor, mul):
            pending += operands_of(factor, mul)
        else:
            varying.append(factor)
    own = [factor for factor in varying if factor in weights]
    others = [factor for factor in varying if factor not in weights]
    if len(own) != 1 or any(isinstance(node, Reduce) and axis in node.over for node in local_nodes(others)):
        return None
    return own[0], others, scale
