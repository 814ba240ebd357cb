"""Patches: scatters that say which part of a tensor an update changes, so that it can be made in place.

    new = old, with new[indices] = value at each point of the domain

A patch only ever runs forward. Gradients are taken of the same update, written as a definition of the whole tensor.
"""

from dataclasses import dataclass

import numpy as np

from opwright.ir.definitions import Define, Load, Scatter, local_nodes, reads_data
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import TRUE, Expr, IndexValue, Lookup, Primitive, const, operands_of
from opwright.ir.index import ONE, ZERO, Shape, axes_of, flatten, indices_of, substitute, unflatten
from opwright.ir.inlining import open_load
from opwright.ir.primitives import cast, check_index
from opwright.ir.reductions import MAX, Reducer


@dataclass(frozen=True)
class _Assignment:
    at = staticmethod(np.ndarray.__setitem__)


# The planner turns a scatter by this reducer into plain writes, which are made in order.
LAST = Reducer("last", Primitive("second", lambda first, second: second), lambda dtype: 0, _Assignment)


def in_stored_type(patch: Scatter) -> Scatter:
    """From a patch whose value has the type that its tensor is computed in, one that can run in the tensor's memory."""
    dtype, mask = patch.initial.dtype, patch.mask & _where_in_range(patch.indices)
    patch = Scatter(patch.initial, patch.reducer, patch.domain, patch.indices, patch.value, mask)
    if patch.reducer is LAST or patch.value.dtype is dtype:
        return Scatter(patch.initial, patch.reducer, patch.domain, patch.indices, cast(patch.value, dtype), mask)
    return Scatter(patch.initial, LAST, patch.domain, patch.indices, cast(_total(patch), dtype), mask)


def _where_in_range(indices: Shape) -> Expr:
    """A checked index that is out of range becomes 0, and the element there must not be changed for it."""
    mask = TRUE
    for lookup in (node for node in local_nodes(indices) if isinstance(node, Lookup)):
        position = lookup.value
        while isinstance(position, Load) and isinstance(position.source, Define) and not position.source.is_reduction:
            position = open_load(position)
        mask &= next(iter(operands_of(position, check_index)), TRUE)
    return mask


def _total(patch: Scatter) -> Expr:
    """At each point, the new value of its place, so that a narrow float is rounded once.

    The points that share a place add up at the last of them. A table over the dimensions that data indexes finds it.
    """
    domain = axes_of(patch.domain)
    alone = {position.atom for position in patch.indices}  # such an axis tells places apart, and so need not be in it
    moving = {axis for axis in domain if axis not in alone and axis.extent is not ONE}
    moving = moving.union(*(position.axes for position in patch.indices if reads_data(position)))
    for _ in patch.indices:
        moving = moving.union(*(position.axes for position in patch.indices if position.axes & moving))
    dims = [dim for dim, position in enumerate(patch.indices) if position.axes & moving]
    axes, key = [axis for axis in domain if axis in moving], [patch.indices[dim] for dim in dims] or [ZERO]
    old, leader = cast(patch.initial.at(patch.indices), patch.value.dtype), indices_of(patch.domain)
    if not axes:
        return patch.reducer.combine(old, patch.value)
    extents = tuple(axis.extent for axis in axes)
    own = dict(zip(axes, indices_of(extents), strict=True))
    empty = Define(tuple(patch.initial.shape[dim] for dim in dims) or (ONE,), const(0, INT64))
    number = IndexValue.build(flatten(indices_of(extents), extents))
    last = Scatter(empty, MAX, extents, tuple(substitute(position, own) for position in key), number, TRUE)
    found = dict(zip(axes, unflatten(Lookup.build(last.at(key)), extents), strict=True))
    leader = tuple(substitute(position, found) for position in leader)
    return Scatter(Define(patch.domain, old), patch.reducer, patch.domain, leader, patch.value, patch.mask).at(leader)
