"""A tile in AMX's registers, which are filled from memory and emptied to it.

    for each block of rows and of columns:                  # one task
        for each block of terms:
            pack both operands as words                     # they stay in the second cache
            for each 32 columns, and each 32 rows: results += four tile registers
        finish the block's results

A step takes 16 words. The last is moved back to end with the last word, and has zeros for those that it repeats.
Rows and columns past the end are never filled, and their results never read.
"""

from dataclasses import replace
from math import isqrt

from opwright.ir.definitions import loads_in
from opwright.ir.dtypes import UINT32
from opwright.ir.expressions import TRUE, Expr, NotNegative
from opwright.ir.index import ONE, ZERO, Axis, Index, Least, capacity, ceil_div, index, substitute
from opwright.ir.kernel.buckets import TILE_SIDE
from opwright.ir.kernel.nodes import Kernel, MatrixProduct, PaddedStage, StageLoad, TileSums
from opwright.ir.kernel.traits import is_gathered
from opwright.ir.node import Node
from opwright.ir.primitives import select
from opwright.ir.reductions import bound_axes
from opwright.ir.sizes import Sizes
from opwright.matrix_instructions import Unit
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.cpu.blocking import Blocks, finished, matrix_axes, task_blocks
from opwright.schedule.record import Schedule

_SIDE = 2 * TILE_SIDE
_STEPS = 16  # in a block of terms, over which loading and storing the results is amortised
_ROW_WORD, _COLUMN_WORD = Axis("word", index(TILE_SIDE)), Axis("column_word", index(TILE_SIDE))


def fills_tile_registers(row: Axis, column: Axis, words: Axis, sizes: Sizes) -> bool:
    """Of a split reduction, the last split is the shortest."""
    fewest = substitute(words.extent, {split: split.extent - 1 for split in words.extent.axes})
    return all(sizes.at_least(extent, TILE_SIDE) for extent in (row.extent, column.extent, fewest))


def block_for_tile_registers(kernel: Kernel, schedule: Schedule, context: ScheduleContext) -> Scheduled:
    products = {r: r.body for r in kernel.reductions if isinstance(r.body, MatrixProduct)}
    if not any(body.instruction.unit is Unit.TILES for body in products.values()):
        return kernel, schedule
    sizes, axes = context.sizes, matrix_axes(kernel, schedule)
    assert axes is not None
    row, column, words = axes
    outer = [axis for axis in schedule.grid if axis not in axes]
    side = _block_side(context.target.caches.second * 5 // 8, len(products))
    rows, columns = task_blocks(outer, (row, index(side), _SIDE), (column, index(side), _SIDE), context)
    steps = Blocks(Axis("step", ceil_div(words.extent, TILE_SIDE)), index(_STEPS))
    step, packed_row, packed_column = steps.inner("packed"), rows.inner("packed"), columns.inner("packed")
    band, strip = (
        Axis(name, ceil_div(a.extent, _SIDE)) for name, a in (("band", packed_row), ("strip", packed_column))
    )
    height, pitch = rows.length, columns.length + TILE_SIDE  # an odd number of lines, which spreads the cache's sets

    def word_of(operand: Expr, word: Axis) -> Expr:
        start = first = steps.place(step) * TILE_SIDE
        if words.extent.axes or not sizes.equal(words.extent % TILE_SIDE, 0):
            start = Least.build(words.extent - TILE_SIDE, first)
        point = {row: rows.place(packed_row), column: columns.place(packed_column), words: start + word}
        return select(NotNegative.build(start + word - first), substitute(operand, point), 0)

    written = rows.inner("done"), columns.inner("done")
    given: dict[Node, Node] = {}
    for reduction, body in products.items():
        a, b = body.registers
        left = PaddedStage(
            (step, packed_row, _ROW_WORD), word_of(a, _ROW_WORD), (capacity(step), height, index(TILE_SIDE))
        )
        right = PaddedStage(
            (step, _COLUMN_WORD, packed_column), word_of(b, _COLUMN_WORD), (capacity(step), index(TILE_SIDE), pitch)
        )
        corners = (
            StageLoad(left, (ZERO, index(band) * _SIDE, ZERO)),
            StageLoad(right, (ZERO, ZERO, index(strip) * _SIDE)),
        )
        product = MatrixProduct(body.instruction, corners, (), TRUE)
        sums = TileSums((band, strip), product, (height, pitch), step.extent, steps.outer)
        given[reduction] = StageLoad(sums, tuple(map(index, written)))
    kernel, grid = finished(kernel, given, outer, (rows, columns), written)

    # An operand that lies across its vectors is read along its own rows, and turned in registers.
    lefts, rights = zip(*(body.registers for body in products.values()), strict=True)
    turns_left, turns_right = _is_crossed(lefts, words, row), _is_crossed(rights, column, words)
    packing = [step, _ROW_WORD, packed_row] if turns_left else [packed_row, step, _ROW_WORD]
    packing = [packed_column, *packing, _COLUMN_WORD] if turns_right else [*packing, _COLUMN_WORD, packed_column]
    turned = [packed_row] * turns_left + [_COLUMN_WORD] * turns_right
    return kernel, replace(
        schedule,
        order=(*grid, *bound_axes([steps.outer]), *packing, strip, band, *written),
        grid=grid,
        vector=frozenset([_ROW_WORD, packed_column, written[1]]),
        unroll={written[1]: 2, **dict.fromkeys(turned, min(8, schedule.lanes))},
        prefetch={},
        remainder_steps={},
        is_blocked=True,
    )


def _block_side(room: int, sums: int) -> int:
    """The side s of the largest square whose operands and results fit: 2 s words + s s, for each of the sums."""
    words = _STEPS * TILE_SIDE
    return max(1, (isqrt(words**2 + room // (UINT32.size * sums)) - words) // _SIDE) * _SIDE


def _is_crossed(operands: tuple[Expr, ...], vector: Axis, other: Axis) -> bool:
    offsets: list[Index] = [load.indices[0] for load in loads_in(operands)]
    return any(is_gathered(offset, vector) and offset.stride(other) is ONE for offset in offsets)
