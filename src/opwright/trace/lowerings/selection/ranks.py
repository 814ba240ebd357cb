"""Sorting, and the operators that pick elements by their rank. Every one is stable."""

import math
from collections.abc import Callable
from typing import Any

from opwright.ir.definitions import Definition, define, define_reduction
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import Expr, IndexValue, NotNegative, const
from opwright.ir.index import ONE, ZERO, Index, IndexLike, Shape, index
from opwright.ir.primitives import cast, is_nan, maximum, ne, row_major, select, with_gradient_of
from opwright.ir.reductions import ARGMAX, SUM
from opwright.trace.lowerings.elementwise.casts import detach
from opwright.trace.lowerings.indexing.gathers import gathered, looked_up
from opwright.trace.lowerings.reductions.aggregates import shared_by_ties
from opwright.trace.lowerings.reductions.scans import associative_scan
from opwright.trace.lowerings.selection.keys import in_memory, keys_of, taken
from opwright.trace.lowerings.selection.merge_sort import BLOCK
from opwright.trace.lowerings.selection.radix_select import position_of_rank
from opwright.trace.lowerings.selection.top_k import MOST_ROUNDS, least_positions
from opwright.trace.lowerings.shapes.views import at_least, flatten, movedim, squeeze
from opwright.trace.table import lowers
from opwright.trace.value import Value, elementwise, normalise_dim, replaced

Picked = dict[str, Value]


def _length(x: Value, dim: int) -> Index:
    return at_least(x, 1).shape[normalise_dim(dim, x.ndim)]


def _along(x: Value, dim: int, count: Index, pick: Callable[[Value], Definition]) -> Picked:
    """The values at the `count` positions that `pick` finds in each row, with `dim` as the rows."""
    dim, source = normalise_dim(dim, x.ndim), at_least(x, 1)
    rows, shape = movedim(source, dim, -1), replaced(source.shape, dim, count)
    if rows.numel is ZERO or count is ZERO or rows.shape[-1] is ONE:
        indices = source.new(shape, lambda _: const(0, INT64), INT64)
    else:
        positions = pick(rows)
        indices = source.new(shape, lambda i: positions.at((*replaced(i, dim), i[dim])), INT64)
    values = gathered(source, shape, lambda i: replaced(i, dim, looked_up(indices, i)))
    if x.context.at_least(count, BLOCK + 1):  # reading a long row in sorted order is slow, so it is done only once
        values = _stored(values)
    results = {"values": values.map(row_major), "indices": indices.map(row_major)}
    return results if x.ndim else {name: result.view((), lambda _: [0]) for name, result in results.items()}


def _stored(x: Value) -> Value:
    stored = Value(x.context, in_memory(detach(x).definition), x.dtype)
    return elementwise(with_gradient_of, stored, x) if x.dtype.is_float else stored


def _one_along(name: str, x: Value, dim: int, keepdim: bool, pick: Callable[[Value], Definition]) -> Picked:
    if _length(x, dim) is ZERO:
        raise IndexError(f"{name}(): Expected reduction dim {dim} to have non-zero size.")
    return {key: result if keepdim else squeeze(result, dim) for key, result in _along(x, dim, ONE, pick).items()}


def _first(rows: Value, count: Index, descending: bool = False) -> Definition:
    return least_positions(rows.context, keys_of(rows, descending), count)


def _at_rank(rows: Value, ranks: Definition) -> Definition:
    context, shape = rows.context, (*ranks.shape, ONE)
    if context.at_least(BLOCK, rows.shape[-1]) or context.at_least(rows.shape[-1], 2**31):
        return taken(_first(rows, rows.shape[-1]), define(shape, lambda i: ranks.at(i[:-1])))
    position = position_of_rank(context, keys_of(rows, False), ranks)
    return define(shape, lambda i: position.at(i[:-1]))


@lowers("topk")
def topk(x: Value, k: IndexLike, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    context = x.context
    if not (context.at_least(k, 0) and context.at_least(_length(x, dim), k)):
        raise RuntimeError(f"selected index k out of range: {context.hint(k)} of {context.hint(_length(x, dim))}")
    count = context.extent(k) if x.ndim else ONE
    return _along(x, dim, count, lambda rows: _first(rows, count, largest))


@lowers("sort")
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Picked:
    return topk(x, _length(x, dim), dim, descending)


lowers("argsort")(lambda x, dim=-1, descending=False, *, stable=False: sort(x, dim, descending)["indices"])
lowers("msort")(lambda x: sort(x, 0)["values"])


@lowers("kthvalue", kinds="iuf")
def kthvalue(x: Value, k: IndexLike, dim: int = -1, keepdim: bool = False) -> Picked:
    context, length = x.context, _length(x, dim)
    if length is not ZERO and not (context.at_least(k, 1) and context.at_least(length, k)):
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")

    def pick(rows: Value) -> Definition:
        if context.at_least(MOST_ROUNDS, k):
            order = _first(rows, context.extent(k))
            return define((*rows.shape[:-1], ONE), lambda i: order.at((*i[:-1], index(k) - 1)))
        return _at_rank(rows, define(rows.shape[:-1], lambda _: IndexValue.build(index(k) - 1)))

    return _one_along("kthvalue", x, dim, keepdim, pick)


def _middle(rows: Value, skips_nan: bool) -> Definition:
    """The lower of two middles. NaNs sort last, and the first of them is the median unless they are skipped."""
    *batch, length = rows.shape
    numbers = define_reduction(SUM, tuple(batch), (length,), lambda i, j: cast(~is_nan(rows.at((*i, *j))), INT64))

    def rank(i: Shape) -> Expr:
        count = numbers.at(i)
        middle = maximum(count - 1, 0) >> 1
        return middle if skips_nan else select(count < IndexValue.build(length), count, middle)

    return _at_rank(rows, define(batch, rank))


def _register_median(name: str, skips_nan: bool) -> None:
    @lowers(name, kinds="iuf")
    def median(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is not None:
            return _one_along(name, x, dim, keepdim, lambda rows: _middle(rows, skips_nan))
        if x.numel is ZERO:
            value = x.new((), lambda _: const(math.nan, x.dtype.compute))
        else:
            value = median(flatten(x), 0)["values"]
        return shared_by_ties(value, x, None, False) if x.dtype.is_float else value


_register_median("median", skips_nan=False)
_register_median("nanmedian", skips_nan=True)


def _most_frequent(rows: Value) -> Definition:
    """The last position of the smallest of the values that come most often."""
    *batch, length = rows.shape
    order = _first(rows, length)
    keys = taken(keys_of(rows, False), order)

    def new_run(i: Shape) -> Expr:
        follows = NotNegative.build(i[-1] - 1)
        differs = ne(keys.at(i), keys.at((*i[:-1], i[-1] - 1), follows))
        return select(differs, IndexValue.build(i[-1]), 0)

    starts = associative_scan(rows.new(rows.shape, new_run, INT64), -1, maximum, 0)
    last = define_reduction(ARGMAX, tuple(batch), (length,), lambda i, j: IndexValue.build(j[0]) - starts.at((*i, *j)))
    return taken(order, define((*batch, ONE), lambda i: last.at(i[:-1])))


lowers("mode")(lambda x, dim=-1, keepdim=False: _one_along("mode", x, dim, keepdim, _most_frequent))
