"""Sort keys: signed integers that compare as the elements should sort. Rows lie along the last dimension."""

from opwright.ir.definitions import Definition, Scan, define
from opwright.ir.dtypes import INT32, INT64, UINT32, UINT64
from opwright.ir.expressions import Expr, Lookup, const
from opwright.ir.index import ONE, ZERO, indices_of
from opwright.ir.primitives import cast, order_key
from opwright.trace.value import Value


def keys_of(x: Value, descending: bool) -> Definition:
    return define(x.shape, lambda i: ~_key(x.at(i)) if descending else _key(x.at(i)))


def _key(x: Expr) -> Expr:
    if x.dtype.is_float:
        return order_key(x)
    integer = INT64 if x.dtype.size == 8 else INT32
    return cast(x, integer) ^ integer.limits[0] if x.dtype in (UINT32, UINT64) else cast(x, integer)


def largest_key(keys: Definition) -> Expr:
    """It fills up a row, since a stable sort leaves it at the end."""
    return const(keys.dtype.limits[1], keys.dtype)


def taken(rows: Definition, positions: Definition) -> Definition:
    return define(positions.shape, lambda i: rows.at((*i[:-1], Lookup.build(cast(positions.at(i), INT64)))))


def in_memory(tensor: Definition) -> Definition:
    """The same elements, as a scan of one step, which is always stored, and is saved if backward reads it."""
    shape = (*tensor.shape, ONE)
    stored = Scan(shape, len(tensor.shape), tensor.at(indices_of(tensor.shape)), const(0, tensor.dtype))
    return define(tensor.shape, lambda i: stored.at((*i, ZERO)))
