"""Drawing categories by their weights."""

import math
from typing import Any

from opwright.ir.expressions import Expr, IndexValue, NotNegative
from opwright.ir.index import ONE, ZERO, IndexLike, Shape, ceil_div, index
from opwright.ir.primitives import check_distribution, maximum, minimum, select
from opwright.ir.reductions import MAX, SUM
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.creation.distributions import exponential
from opwright.trace.lowerings.creation.random import fine_uniform
from opwright.trace.lowerings.elementwise.casts import convert, detach, widened
from opwright.trace.lowerings.indexing.gathers import looked_up
from opwright.trace.lowerings.reductions.aggregates import reduce
from opwright.trace.lowerings.reductions.scans import associative_scan, cumsum
from opwright.trace.lowerings.reductions.searches import searchsorted
from opwright.trace.lowerings.selection.ranks import topk
from opwright.trace.table import lowers
from opwright.trace.value import Value, elementwise

_BLOCK = 128


@lowers("multinomial")
def multinomial(x: Value, num_samples: IndexLike, replacement: bool = False, *, generator: Any = None) -> Value:
    context = x.context
    if x.ndim not in (1, 2) or not x.dtype.is_float or x.shape[-1] is ZERO:
        raise RuntimeError("multinomial needs floating-point weights of 1 or 2 dimensions, for at least one category")
    if not context.at_least(num_samples, 1) or not (replacement or context.at_least(x.shape[-1], num_samples)):
        counts = context.hints([num_samples, x.shape[-1]])
        raise RuntimeError(f"multinomial cannot draw {counts[0]} samples from {counts[1]} categories")
    weights = widened(detach(x))
    largest = reduce(MAX, weights.map(lambda w: select(w < 0, math.inf, w)), -1, True)
    shares = weights / largest  # so that neither a sum nor a quotient below overflows
    if context.extent(num_samples) is ONE and context.at_least(x.shape[-1], 4 * _BLOCK):
        drawn = _one_by_blocks(shares, generator)
    elif replacement and context.at_least(num_samples, 2):
        drawn = _by_running_totals(shares, num_samples, generator)
    else:
        drawn = _by_race(shares, num_samples, generator)

    def checked(i: Shape) -> Expr:
        is_valid = (largest.broadcast_at(i) > 0) & (largest.broadcast_at(i) < math.inf)
        return check_distribution(is_valid, minimum(drawn.at(i), IndexValue.build(x.shape[-1] - 1)))

    return drawn.new(drawn.shape, checked)


def _by_race(weights: Value, count: IndexLike, generator: Any) -> Value:
    """Clocks that ring after exponential times, at these rates, ring in the order of draws without replacement."""
    return topk(weights / exponential(weights, generator=generator), count)["indices"]


def _one_by_blocks(weights: Value, generator: Any) -> Value:
    """A block is drawn by its total, and then a category in it, which takes few random numbers."""
    *batch, length = weights.shape

    def weight(i: Shape) -> Expr:
        inside = NotNegative.build(length - 1 - i[-2] * _BLOCK - i[-1])
        return select(inside, weights.at((*i[:-2], i[-2] * _BLOCK + i[-1]), inside), 0)

    blocks = weights.new((*batch, ceil_div(length, _BLOCK), index(_BLOCK)), weight)
    block = _by_race(reduce(SUM, blocks, -1, False), 1, generator)
    contents = blocks.view((*batch, index(_BLOCK)), lambda i: (*i[:-1], looked_up(block, (*i[:-1], ZERO)), i[-1]))
    return block * _BLOCK + _by_race(contents, 1, generator)


def _by_running_totals(weights: Value, count: IndexLike, generator: Any) -> Value:
    """A sum that is taken in parts may creep up, by rounding, over a category of weight zero, which must not win."""
    context = weights.context
    weights = convert(weights, context.precise(weights.dtype))
    totals = elementwise(lambda w, total: select(w > 0, total, 0), weights, cumsum(weights, -1))
    ends = associative_scan(totals, -1, maximum, 0)
    draws = fine_uniform(filled(context, [*weights.shape[:-1], count], 0, weights.dtype), generator)
    last = ends.view(draws.shape, lambda i: (*i[:-1], ends.shape[-1] - 1))
    return searchsorted(ends, elementwise(lambda u, total: (1 - u) * total, draws, last))
