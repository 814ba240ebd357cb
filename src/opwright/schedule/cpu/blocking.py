"""Cache blocking and operand packing for a tile, as in BLIS.

    for each block of rows and of columns:                  # one task
        for each block of terms:
            pack the broadcast operand: rows x terms        # stays in the second cache
            for each panel of the block's columns:
                pack the panel: terms x a few vectors       # stays in the first cache
                for each few rows: results += a register tile
        finish the block's results

Each step is taken only where it pays. The blocks of terms are those of a two-level sum, so no bit changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opwright.ir.definitions import Load, is_local, loads_in, local_nodes
from opwright.ir.dtypes import BOOL
from opwright.ir.expressions import TRUE, Apply, Expr
from opwright.ir.index import ONE, Axis, Index, Least, capacity, ceil_div, index, substitute, volume
from opwright.ir.kernel.buckets import SUM_BLOCK, TASKS_PER_CORE
from opwright.ir.kernel.nodes import Accumulation, Kernel, MatrixProduct, Stage, StageLoad
from opwright.ir.kernel.segments import segments_in
from opwright.ir.kernel.traits import cost, is_gathered, table_row
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.reductions import Reduce
from opwright.ir.sizes import Sizes
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.record import Schedule, Strategy

_TERMS = 2 * SUM_BLOCK
_COLUMNS = 1024  # over which packing the broadcast operand is amortised
_MOST_ROWS = 1024
_LONG_EPILOGUE = 24  # operations after the sums, which would crowd a tile's registers and multiply its code


def block_for_caches(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    sizes, target = context.sizes, context.target
    if schedule.is_blocked or (axes := matrix_axes(kernel, schedule)) is None:
        return kernel, schedule
    row, column, term = axes
    operands = _broadcast_operands(kernel, row, column, term)
    room = target.caches.second * 5 // 8 // max(reduction.dtype.size for reduction in kernel.reductions)
    is_long = not sizes.at_least(2 * _TERMS, capacity(term))
    packs = [operand for operand in operands if _is_worth_packing(operand, is_long, axes, schedule, sizes)]
    fits = sizes.at_least(room, row.extent * (capacity(term) + schedule.step(column)))
    is_apart = is_long or cost(kernel.nodes) - cost(local_nodes(r.body for r in kernel.reductions)) > _LONG_EPILOGUE
    if (
        not operands
        or (fits and not packs and (is_long or not is_apart))
        or sizes.at_least(schedule.step(column), column.extent)
    ):
        return kernel, schedule
    if not is_long and not sizes.at_least(row.extent, 4 * schedule.step(row)):
        return kernel, schedule  # a few rows stream past each panel once

    outer = [axis for axis in schedule.grid if axis not in axes]
    depth = index(_TERMS) if is_long else capacity(term)
    held = depth * len(operands) + (Least.build(index(_COLUMNS), column.extent) if is_apart and not is_long else 0)
    most_rows = Least.build(index(_MOST_ROWS), index(room) // held + 1)
    rows, columns = task_blocks(
        outer, (row, most_rows, schedule.step(row)), (column, index(_COLUMNS), schedule.step(column)), context
    )
    terms = Blocks(term, index(_TERMS)) if is_long else None

    tile_row, tile_column = rows.inner("tile"), columns.inner("tile")
    tile_term = terms.inner("tile") if terms else term
    packed_row, packed_term = rows.inner("packed"), Axis(f"{term.name}_packed", tile_term.extent)
    written_row, written_column = (rows.inner("done"), columns.inner("done")) if is_apart else (tile_row, tile_column)

    def place(own_row: Axis, own_term: Axis) -> dict[Axis, Index]:
        return {row: rows.place(own_row), term: terms.place(own_term) if terms else index(own_term)}

    stages = {
        operand: StageLoad(
            Stage((packed_row, packed_term), substitute(operand, place(packed_row, packed_term))),
            (index(tile_row), index(tile_term)),
        )
        for operand in packs
    }
    given: dict[Node, Node] = {}
    for reduction in kernel.reductions:
        point: dict[Any, Node] = {**place(tile_row, tile_term), column: columns.place(tile_column), **stages}
        total: Expr = Reduce(
            reduction.reducer, (tile_term,), rewrite([reduction.body], given=point, enter=is_local)[reduction.body]
        )
        if is_apart:
            sides = {row: (tile_row, written_row), column: (tile_column, written_column)}
            filled, read = zip(*(sides[axis] for axis in sides if axis in reduction.axes), strict=True)
            block = filled, total
            stage = Accumulation(*block, reduction.reducer, terms.outer) if terms else Stage(*block)
            total = StageLoad(stage, tuple(map(index, read)))
        given[reduction] = total
    kernel, grid = finished(kernel, given, outer, (rows, columns), (written_row, written_column))

    # A transposed operand is read along its rows, and turned in registers.
    is_crossed = any(load.indices[0].stride(row) is ONE for load in loads_in(packs))
    order = (*grid, *([terms.outer] if terms else []), *[packed_row, packed_term][:: -1 if is_crossed else 1])
    order += tuple(dict.fromkeys((tile_column, tile_row, tile_term, written_row, written_column)))
    unroll = {tile_row: schedule.step(row), written_column: 2, tile_column: schedule.unroll[column]}
    unroll |= {packed_row: min(8, schedule.lanes)} if is_crossed else {packed_term: 2}
    # A small tile feels its loop's overhead. A large one has no register to spare for a second step.
    # And LLVM would reorder the steps of integer sums, and so spill them.
    is_small = target.registers <= 16 and all(reduction.dtype.is_float for reduction in kernel.reductions)
    if is_small and not target.compiles_slowly and sizes.at_least(capacity(term), _TERMS // 2):
        unroll[tile_term] = 4
    prefetch = {}
    if term in schedule.prefetch and not packs:
        prefetch[tile_term] = schedule.prefetch[term]
    return kernel, replace(
        schedule,
        order=order,
        grid=grid,
        vector=frozenset([tile_column, written_column, packed_term]),
        unroll=unroll,
        prefetch=prefetch,
        remainder_steps={tile_row: schedule.remainder_steps[row]} if schedule.remainder_steps else {},
        is_blocked=True,
    )


@dataclass(frozen=True)
class Blocks:
    """An axis cut into blocks of one length, but for the last."""

    axis: Axis
    length: Index

    @staticmethod
    def of(axis: Axis, count: Index, step: int) -> "Blocks":
        """About `count` of them, each of whole steps."""
        return Blocks(axis, ceil_div(axis.extent, count * step) * step)

    @property
    def outer(self) -> Axis:
        return Axis(f"{self.axis.name}_block", ceil_div(self.axis.extent, self.length))

    def inner(self, use: str) -> Axis:
        return Axis(f"{self.axis.name}_{use}", Least.build(self.length, self.axis.extent - self.length * self.outer))

    def place(self, inner: Axis) -> Index:
        return self.length * self.outer + inner


def task_blocks(
    outer: Sequence[Axis], rows: tuple[Axis, Index, int], columns: tuple[Axis, Index, int], context: ScheduleContext
) -> tuple[Blocks, Blocks]:
    """Each side is its axis, the most of it that a block may have, and the step that it is taken in."""
    (row, most_rows, row_step), (column, most_columns, column_step) = rows, columns
    sizes, cores = context.sizes, context.target.cores
    row_count, column_count = ceil_div(row.extent, most_rows), ceil_div(column.extent, most_columns)
    if not sizes.at_least(volume(outer) * row_count * column_count, 2 * TASKS_PER_CORE * cores):
        # Few tasks must come out even.
        if sizes.at_least(row.extent, column.extent // column_count):
            row_count = ceil_div(row_count, cores) * cores
        else:
            column_count = ceil_div(column_count, cores) * cores
    return Blocks.of(row, row_count, row_step), Blocks.of(column, column_count, column_step)


def finished(
    kernel: Kernel, sums: Mapping[Node, Node], outer: Sequence[Axis], sides: Sequence[Blocks], written: Sequence[Axis]
) -> tuple[Kernel, tuple[Axis, ...]]:
    """The kernel with its writes in loops over a block's `written` rows and columns, and the grid of its blocks."""
    given = dict(sums)
    given.update((side.axis, side.place(axis)) for side, axis in zip(sides, written, strict=True))
    new = rewrite([part for w in kernel.writes for part in (w.offset, w.value)], given=given, enter=is_local)
    grid = (*outer, *(side.outer for side in sides))
    loops = (*grid, *written)
    writes = tuple(w.changed(offset=new[w.offset], value=new[w.value], loops=loops) for w in kernel.writes)
    return replace(kernel, writes=writes, rows=frozenset(loops)), grid


def matrix_axes(kernel: Kernel, schedule: Schedule) -> tuple[Axis, Axis, Axis] | None:
    """The rows, the columns and the terms, if the kernel is a batch of plain products and what follows them."""
    ranges = {reduction.over for reduction in kernel.reductions}
    if schedule.strategy is not Strategy.TILE or len(ranges) != 1 or len(over := ranges.pop()) != 1:
        return None
    *_, column, row = (None, None, *schedule.grid)
    if row is None or column is None or column not in schedule.vector or segments_in(kernel):
        return None
    if any(
        set(write.loops) != set(schedule.grid) or write.reducer or write.mask is not TRUE for write in kernel.writes
    ):
        return None
    inside = local_nodes(reduction.body for reduction in kernel.reductions)
    if any(isinstance(node, Reduce) or (isinstance(node, Load) and table_row(node, column)) for node in inside):
        return None

    def is_plain(reduction: Reduce) -> bool:
        if isinstance(reduction.body, MatrixProduct):  # the sum that corrects a flipped sign has no row
            return column in reduction.axes
        is_number = reduction.dtype is not BOOL and not reduction.reducer.finds_position
        return is_number and {row, column} <= reduction.axes

    return (row, column, over[0]) if all(map(is_plain, kernel.reductions)) else None


def _broadcast_operands(kernel: Kernel, row: Axis, column: Axis, term: Axis) -> list[Expr]:
    """The largest parts of the terms that vary along the rows and the reduction, and not along the columns."""

    def parts(node: Node) -> list[Node]:
        is_mixed = column in node.axes and isinstance(node, Apply | MatrixProduct)
        return [child for child in node.children if {row, term} <= child.axes] if is_mixed else []

    nodes = postorder((reduction.body for reduction in kernel.reductions), parts)
    return [node for node in nodes if column not in node.axes and node.dtype is not BOOL and loads_in([node])]


def _is_worth_packing(
    operand: Expr, is_long: bool, axes: tuple[Axis, Axis, Axis], schedule: Schedule, sizes: Sizes
) -> bool:
    """Unpacked, its arithmetic is done a lane at a time for every panel, and its strides may defeat the caches."""
    row, column, term = axes
    panels = ceil_div(column.extent, schedule.step(column))
    if not isinstance(operand, Load) or operand.mask is not TRUE:
        return sizes.at_least(panels, 2) and sizes.at_least(capacity(term), schedule.lanes)
    if is_gathered(operand.indices[0], term):
        return sizes.at_least(panels, 3) and sizes.at_least(row.extent * capacity(term), 1 << 13)
    return is_long and sizes.at_least(panels, 16)
