"""Copying an operand of a tile, so that its terms lie next to each other.

A tile broadcasts a few elements of one operand for each term. If that operand is transposed, every term has a cache
line and often a page to itself, and each panel of the other operand fetches them all again.
"""

from opwright.ir.definitions import Definition, Load
from opwright.ir.dtypes import DType
from opwright.ir.index import ONE, Shape, indices_of, volume
from opwright.ir.kernel.traits import is_gathered
from opwright.ir.reductions import bound_axes
from opwright.ir.sizes import Sizes
from opwright.plan.buffers import Buffers
from opwright.plan.draft import Draft
from opwright.plan.fusion import Fuser, Fusibility
from opwright.plan.layout import Order, dense_strides
from opwright.plan.statements import Statement

_MANY_USES = 768  # of each element; below this, prefetching costs less than the copy
_LARGE = 1 << 18  # elements


class _Transposed(Definition):
    """A copy of a tensor, with its dimensions in another order in memory."""

    of: Definition
    order: Order
    shape: Shape
    dtype: DType


def with_transposed_operand(statement: Statement, fuser: Fuser, draft: Draft) -> Statement:
    if (found := _worth_transposing(statement, draft.buffers, draft.sizes)) is None:
        return statement
    load, order = found
    source = load.source
    copy, indices = _Transposed(source, order, source.shape, source.dtype), indices_of(source.shape)
    if copy not in draft.buffers:
        draft.buffers.allocate(copy, source.shape, dense_strides(source.shape, order))
        fuser.add(Statement(copy, indices, bound_axes(indices), source.element), Fusibility.APART)
    return statement.substituted({load: copy.at(load.indices, load.mask)})


def _worth_transposing(statement: Statement, buffers: Buffers, sizes: Sizes) -> tuple[Load, Order] | None:
    """Its load, and the order of dimensions for the copy."""
    if len(statement.over) != 1 or statement.nested or len(statement.loads) != 2:
        return None
    (term,) = statement.over
    written = buffers.offset(statement.target, statement.indices)
    across = [axis for axis in statement.axes if written.stride(axis) is ONE]
    for load in statement.loads:
        dims = [dim for dim, position in enumerate(load.indices) if term in position.axes]
        if len(dims) != 1 or not load.axes.isdisjoint(across):
            continue
        if (
            is_gathered(buffers.offset(load.source, load.indices), term)
            and load.indices[dims[0]].stride(term) is ONE
            and sizes.at_least(volume(set(statement.axes) - load.axes), _MANY_USES)
            and sizes.at_least(load.source.numel, _LARGE)
            and sizes.at_least(volume(load.axes), load.source.numel)
        ):
            return load, (*(dim for dim in range(len(load.indices)) if dim != dims[0]), dims[0])
    return None
