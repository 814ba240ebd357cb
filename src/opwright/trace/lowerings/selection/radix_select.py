"""The element of a given rank in each row, found one bit at a time by counting the keys below a trial value.

That is a few dozen passes over the row, but each is one comparison and one addition for a whole vector.
"""

from collections.abc import Callable

from opwright.ir.definitions import Define, Definition, define, define_reduction
from opwright.ir.dtypes import INT32, INT64
from opwright.ir.expressions import Const, Expr, IndexValue, const
from opwright.ir.index import ONE, ZERO, Index, Shape, index
from opwright.ir.primitives import cast, eq, minimum, select
from opwright.ir.recurrences import Recurrence, State
from opwright.ir.reductions import SUM
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.selection.keys import in_memory


def position_of_rank(context: TraceContext, keys: Definition, ranks: Definition) -> Definition:
    """Where the element is that a stable sort would put at each row's rank. The rows are shorter than 2 ** 31."""
    batch, length = keys.shape[:-1], keys.shape[-1]
    keys = in_memory(keys)
    least, bits = const(keys.dtype.limits[0], keys.dtype), 8 * keys.dtype.size
    key = _largest_with(ranks, length, least, bits, lambda i, trial: keys.at(i) < trial)
    smaller = define_reduction(SUM, batch, (length,), lambda i, j: cast(keys.at((*i, *j)) < key.at(i), INT32))
    among_equals = define(batch, lambda i: ranks.at(i) - cast(smaller.at(i), INT64))

    def is_earlier(i: Shape, trial: Expr) -> Expr:
        return eq(keys.at(i), key.at(i[:-1])) & (cast(IndexValue.build(i[-1]), INT32) < trial)

    bits = next(n for n in (8, 12, 16, 20, 24, 31) if context.at_least(2**n, length))
    position = _largest_with(among_equals, length, const(0, INT32), bits, is_earlier)
    return in_memory(define(batch, lambda i: minimum(cast(position.at(i), INT64), IndexValue.build(length - 1))))


def _largest_with(
    counts: Definition, length: Index, least: Const, bits: int, is_below: Callable[[Shape, Expr], Expr]
) -> Definition:
    """For each row, the largest number that at most `counts` of its elements are below."""
    shape = (index(bits), *counts.shape)
    found = State(0, shape, least.dtype, 0)

    def with_next_bit(i: Shape) -> Expr:
        return found.at(i) + cast(const(1, INT64) << IndexValue.build(bits - 1 - i[0]), least.dtype)

    trial = define(shape, with_next_bit)
    below = define_reduction(SUM, shape, (length,), lambda i, j: cast(is_below((*i[1:], *j), trial.at(i)), INT32))
    kept = define(shape, lambda i: select(cast(below.at(i), INT64) <= counts.at(i[1:]), trial.at(i), found.at(i)))
    (final,) = Recurrence((found,), (kept,), (Define((ONE, *counts.shape), least),), shape[0], False).finals
    return define(counts.shape, lambda i: final.at((ZERO, *i)))
