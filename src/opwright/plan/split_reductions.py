"""Split reductions (split-K).

    partial[p, i] = sum(f(i, k) for k in split p)
    out[i] = sum(partial[p, i] for p)

Splits give threads work when results are few, and let a sum down the columns of a matrix read its rows in order.
"""

from dataclasses import replace

from opwright.ir.definitions import Definition
from opwright.ir.dtypes import DType
from opwright.ir.index import ONE, Axis, Shape, axes_of, index, indices_of, volume
from opwright.ir.kernel.buckets import PARALLEL_WORK, SPLIT_ROWS, SUM_BLOCK, TASKS_PER_CORE, TINY
from opwright.ir.kernel.nodes import SPLIT
from opwright.ir.kernel.segments import segment_of
from opwright.ir.kernel.traits import is_tiny, largest_load
from opwright.ir.reductions import bound_axes
from opwright.ir.sizes import Sizes
from opwright.plan.buffers import Buffers
from opwright.plan.draft import Draft
from opwright.plan.fusion import Fuser, Fusibility
from opwright.plan.layout import dense_strides
from opwright.plan.statements import Statement

_LONGEST_STRIP = 1024  # rows of a column reduction that stay in cache for a second pass
_LONGEST_PANEL = 4096  # terms of a tiled reduction whose packed operand stays in cache
_SHARE_OF_LIMIT = 8  # the estimate has not allowed for partial results, so they may take only a little
_LONGEST_TEAM_ROW = 1 << 15
_LEAST_SHARED_TERMS = 1024  # of a tile in shared memory


class Partials(Definition):
    """The results of a reduction over each split of its range, indexed by split first."""

    of: Definition
    shape: Shape
    dtype: DType


def wants_split(statement: Statement, pairwise: bool, is_broadcast: bool, draft: Draft) -> bool:
    assert statement.reducer
    if statement.reducer.finds_position or segment_of(statement.reducer, statement.over, statement.value):
        return False
    at_least, results, terms = draft.sizes.at_least, volume(statement.axes), volume(statement.over)
    if not at_least(results * terms, 2 * PARALLEL_WORK) or not at_least(terms, SUM_BLOCK):
        return False
    if pairwise:
        return _splits_tile(statement, draft)
    tasks, is_cooperative = TASKS_PER_CORE * draft.target.cores, draft.target.reduces_cooperatively
    if (not is_cooperative or at_least(terms, _LONGEST_TEAM_ROW)) and not at_least(results, tasks):
        return True
    columns = _columns(statement, draft.buffers, draft.sizes)
    if not columns:
        return False
    if is_cooperative:
        if at_least(results, tasks * 256) or not at_least(terms, 4 * SUM_BLOCK):
            return False
    elif at_least(TINY, volume(columns)):  # they are unrolled, and the rows are read in order
        return False
    elif (limit := draft.program.memory.limit) is not None:
        partials = results * terms // SPLIT_ROWS * statement.value.dtype.size
        if not at_least(limit // _SHARE_OF_LIMIT, partials):
            return False
    return not is_broadcast or not at_least(_LONGEST_STRIP, terms)


def add_split(statement: Statement, pairwise: bool, fuser: Fuser, draft: Draft) -> None:
    tensor, buffers = statement.target, draft.buffers
    partials = Partials(tensor, (index(SPLIT), *tensor.shape), tensor.dtype)
    first = replace(statement, target=partials, indices=(index(SPLIT), *statement.indices))
    count = index(draft.split_count(fuser.add(first, Fusibility.PARTIAL, pairwise)))
    inner = buffers.strides(tensor)
    if tensor in buffers:  # it may be a part of something larger
        inner = dense_strides(tensor.shape, tuple(sorted(range(len(inner)), key=lambda d: -draft.sizes.hint(inner[d]))))
    if draft.target.has_simd_registers and any(map(is_tiny, statement.axes)):  # whole vectors, where results interleave
        order = sorted(buffers.orders.of(tensor), key=lambda dim: not is_tiny(axes_of(tensor.shape)[dim]))
        inner = dense_strides(tensor.shape, tuple(order))
    buffers.allocate(partials, (count, *tensor.shape), (tensor.numel, *inner))
    split, indices = Axis("p", count), indices_of(tensor.shape)
    value = partials.at((index(split), *indices))
    fuser.add(Statement(tensor, indices, bound_axes(indices), value, statement.reducer, (split,)), Fusibility.FINISH)


def _splits_tile(statement: Statement, draft: Draft) -> bool:
    at_least, results, terms = draft.sizes.at_least, volume(statement.axes), volume(statement.over)
    is_matrix = sum(not at_least(TINY, axis.extent) for axis in statement.axes) > 1
    if draft.target.has_shared_memory:
        results_per_core = 4096 if is_matrix else 1
        return at_least(terms, _LEAST_SHARED_TERMS) and not at_least(results, draft.target.cores * results_per_core)
    results_per_task = 256 if is_matrix else 16
    if not at_least(results, TASKS_PER_CORE * draft.target.cores * results_per_task):
        return at_least(terms, _LONGEST_PANEL)
    # A sum along one axis is blocked for the cache within its kernel.
    outgrows_cache = (
        is_matrix and len(statement.over) > 1 and not statement.nested and not at_least(_LONGEST_PANEL, terms)
    )
    return outgrows_cache and at_least(draft.program.memory.allowance * (_LONGEST_PANEL // 4), results * terms)


def _columns(statement: Statement, buffers: Buffers, sizes: Sizes) -> list[Axis]:
    """The axes of the result along which the widest operand is contiguous, if it is not so along the reduction."""
    if (widest := largest_load(statement.loads, sizes)) is None:
        return []
    offset = buffers.offset(widest.source, widest.indices)
    if any(offset.stride(axis) is ONE for axis in statement.over):
        return []
    return [axis for axis in statement.axes if offset.stride(axis) is ONE]
