"""Running sums, products and extremes."""

import math
from collections.abc import Callable
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.definitions import Carry, Scan
from opwright.ir.dtypes import FLOAT32, INT64
from opwright.ir.expressions import Expr, IndexValue, NotNegative, const
from opwright.ir.index import ONE, ZERO, Shape, ceil_div, index, indices_of, product, total
from opwright.ir.primitives import add, detach, eq, is_infinite, is_nan, maximum, minimum, mul, select, where
from opwright.trace.lowerings.creation.constructors import chosen_dtype
from opwright.trace.lowerings.elementwise.casts import convert
from opwright.trace.lowerings.indexing.gathers import gathered, looked_up
from opwright.trace.lowerings.shapes.views import flatten
from opwright.trace.table import lowers
from opwright.trace.value import Value, normalise_dim, replaced

Combine = Callable[[Expr, Expr], Expr]

_LONGEST_RUN = 512
_BLOCK = 128


def scan(x: Value, dim: int, combine: Combine, start: Any) -> Value:
    dim, dtype = normalise_dim(dim, x.ndim), x.dtype.compute
    if not x.ndim or x.shape[dim] is ONE or x.numel is ZERO:
        return x.map(lambda a: a)
    body = combine(Carry(dtype), x.at(indices_of(x.shape)))
    return Value(x.context, Scan(x.shape, dim, body, const(start, dtype)), x.dtype)


def associative_scan(x: Value, dim: int, combine: Combine, identity: Any) -> Value:
    """A long one is done in blocks, which run side by side and keep a sum's error small."""
    dim = normalise_dim(dim, x.ndim)
    if not x.ndim or x.context.at_least(_LONGEST_RUN, x.shape[dim]):
        return scan(x, dim, combine, identity)
    length, lanes = x.shape[dim], product(replaced(x.shape, dim))
    if x.context.runs_steps_in_kernels and _is_pairwise(x) and x.context.at_least(lanes, _BLOCK):
        return scan(x, dim, combine, identity)  # its readers can then take it a step at a time

    def in_block(i: Shape) -> Expr:
        position = i[dim] * _BLOCK + i[dim + 1]
        inside = NotNegative.build(length - 1 - position)
        return select(inside, x.at((*i[:dim], position, *i[dim + 2 :]), inside), identity)

    blocks = x.new(replaced(x.shape, dim, ceil_div(length, _BLOCK), index(_BLOCK)), in_block)
    within = scan(blocks, dim + 1, combine, identity)
    ends = within.view(replaced(blocks.shape, dim + 1), lambda i: (*i[: dim + 1], _BLOCK - 1, *i[dim + 1 :]))
    totals = associative_scan(ends, dim, combine, identity)

    def element(i: Shape) -> Expr:
        follows = NotNegative.build(i[dim] - 1)
        before = select(follows, totals.at((*i[:dim], i[dim] - 1, *i[dim + 2 :]), follows), identity)
        return combine(before, within.at(i))

    return flatten(x.new(blocks.shape, element), dim, dim + 1).view(x.shape, lambda i: i)


def _is_pairwise(x: Value) -> bool:
    return not x.context.at_least(total(tensor.numel for tensor in x.context.inputs) * 4, x.numel)


def _accumulated(x: Value, dtype: Any) -> Value:
    return convert(x, chosen_dtype(dtype, x.dtype if x.dtype.is_float else INT64))


@lowers("cumsum")
def cumsum(x: Value, dim: int, *, dtype: Any = None) -> Value:
    x = _accumulated(x, dtype)
    if x.dtype is not FLOAT32:
        return associative_scan(x, dim, add, 0)
    return convert(associative_scan(convert(x, x.context.precise(x.dtype)), dim, add, 0), x.dtype)  # as PyTorch does


@lowers("cumprod")
def cumprod(x: Value, dim: int, *, dtype: Any = None) -> Value:
    """In order, since a block's own product may overflow where the running one does not."""
    return scan(_accumulated(x, dtype), dim, mul, 1)


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    top = detach(maximum(a, b))
    return where(is_infinite(top), top, top + el.log(el.exp(a - top) + el.exp(b - top)))


@lowers("logcumsumexp _logcumsumexp", kinds="f")
def logcumsumexp(x: Value, dim: int) -> Value:
    return associative_scan(x, dim, _log_add_exp, -math.inf)


def _running_extreme(x: Value, dim: int, combine: Combine, identity: Any) -> dict[str, Value]:
    """A tie, or a later NaN, takes the place."""
    dim = normalise_dim(dim, x.ndim)
    if not x.ndim:
        return {"values": x.map(lambda a: a), "indices": x.map(lambda a: const(0, INT64), INT64)}
    best = associative_scan(x.map(detach), dim, combine, identity)
    places = x.new(
        x.shape, lambda i: select(eq(x.at(i), best.at(i)) | is_nan(x.at(i)), IndexValue.build(i[dim]), 0), INT64
    )
    indices = associative_scan(places, dim, maximum, 0)
    return {"values": gathered(x, x.shape, lambda i: replaced(i, dim, looked_up(indices, i))), "indices": indices}


lowers("cummax")(lambda x, dim: _running_extreme(x, dim, maximum, x.dtype.compute.limits[0]))
lowers("cummin")(lambda x, dim: _running_extreme(x, dim, minimum, x.dtype.compute.limits[1]))
