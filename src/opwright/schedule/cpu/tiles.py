"""The Tile strategy, for reductions that read their operands many times over.

A block of results stays in registers while the reduction runs: some vectors along one axis, times some rows along
another. What varies along the vectors is packed into a panel, and what varies along the rows is broadcast.
"""

from dataclasses import replace
from functools import partial

from opwright.ir.definitions import Load, local_nodes, reads_data
from opwright.ir.expressions import Expr
from opwright.ir.index import ONE, Axis, volume
from opwright.ir.kernel.buckets import REUSE
from opwright.ir.kernel.nodes import Kernel, NestedAxis, is_nested
from opwright.ir.kernel.segments import ragged_axes
from opwright.ir.kernel.traits import cost, is_gathered, is_sliding, memory_order, table_row
from opwright.ir.reductions import SUM, Reduce
from opwright.ir.sizes import Sizes
from opwright.schedule.cpu.vectors import lanes
from opwright.schedule.record import Schedule, Strategy
from opwright.target import Target

# Rows by vectors, best first.
_SHAPES = [(6, 4), (4, 4), (8, 2), (6, 2), (3, 4), (4, 2), (16, 1), (12, 1), (3, 2), (8, 1), (2, 2), (4, 1)]
_LONG_SUM = 100
_MUCH_REUSE = 256
_FEW_ROWS = 12  # do not repay turning a matrix round, if they fit one vector
_UNCACHED = 1 << 18  # results
_AHEAD = 16  # terms
_WIDE_IMAGE = 48
_LONG_STRIP = 1 << 16


def tile_schedule(kernel: Kernel, sizes: Sizes, target: Target) -> Schedule | None:
    """None if no axis of the results suits vectors."""
    width = lanes_for_sums(kernel, target)
    outer = memory_order(kernel, [axis for axis in kernel.outer if axis not in kernel.summed], sizes)
    ragged = ragged_axes(kernel)
    candidates = [axis for axis in outer if axis not in ragged and sizes.at_least(axis.extent * 2, width + 1)]
    if not candidates:
        return None
    looped = {axis for write in kernel.writes for axis in write.loops} - kernel.summed
    reduced = {axis for reduction in kernel.reductions for axis in reduction.over} | kernel.summed
    nested = [reduction for reduction in kernel.reductions if is_nested(reduction)]
    operands = [node for node in kernel.nodes if isinstance(node, Load) and not node.axes.isdisjoint(reduced)]

    def reusing(vector: Axis) -> list[Axis]:
        """The loops across which what is loaded along `vector` stays the same."""
        along = [{vector} if table_row(load, vector) else load.axes for load in operands if vector in load.axes]
        return [a for a in kernel.axes if a in looped and a is not vector and any(a not in axes for axes in along)]

    def gathers(vector: Axis) -> bool:
        """Whether some operand would be put together lane by lane, for one use."""
        others = looped - {vector} if not nested else set()
        for load in (load for load in operands if vector in load.axes and not table_row(load, vector)):
            offset = load.indices[0]
            if is_gathered(offset, vector) and ((others and others <= load.axes) or reads_data(offset)):
                return True
            is_dot_product = all(any(o.indices[0].stride(axis) is ONE for axis in reduced) for o in operands)
            is_turned = is_gathered(offset, vector) and others and is_dot_product and is_long
            if is_turned and not sizes.at_least(volume(others - load.axes), min(_FEW_ROWS, max(width, REUSE) + 1)):
                return True
        return False

    is_long = sizes.at_least(volume(reduced), _LONG_SUM)

    def merit(vector: Axis) -> tuple[int, ...]:
        return (
            all(vector in reduction.axes for reduction in nested),
            not gathers(vector),
            not nested or any(vector not in load.axes for load in operands),  # along a batch, every operand is gathered
            bool(reusing(vector)),
            not (is_long and is_sliding(kernel, vector)),  # its panel would hold each element once for every tap
            sizes.at_least(vector.extent, width),
            all(write.offset.stride(vector) is ONE for write in kernel.writes),
            sizes.at_least(volume(reusing(vector)), _MUCH_REUSE),
            sizes.at_least(vector.extent, 4 * width),
        )

    vector = max(reversed(candidates), key=merit)
    if gathers(vector) and not nested:
        return None
    reuse = memory_order(kernel, reusing(vector), sizes)
    inside = [axis for axis in outer if axis in reuse]
    row = next((axis for axis in reversed(reuse) if axis not in ragged and sizes.at_least(axis.extent, 4)), None)
    is_image = row is not None and is_sliding(kernel, row)
    grid = [axis for axis in outer if axis not in reuse and axis is not vector] + [vector]
    grid += sorted(inside, key=lambda axis: axis is row)
    wide = sorted((axis for axis in kernel.axes if axis in looped and axis not in outer), key=lambda axis: axis is row)
    serial = memory_order(kernel, [a for a in kernel.axes if a not in looped and not isinstance(a, NestedAxis)], sizes)
    order = grid + wide + serial + [axis for axis in kernel.axes if isinstance(axis, NestedAxis)]

    rows, vectors = _tile_shape(kernel, vector, row, reduced, width, is_image, sizes, target)
    if nested and any(sizes.at_least(axis.extent, _LONG_STRIP) for axis in serial):
        vectors = 1  # a strip of pairwise values may be staged, as wide as the tile
    unroll = {vector: vectors, **{axis: rows for axis in ([row] if row else []) + wide[-1:]}}
    # What is read and written after the reduction lies in a column that the hardware does not follow.
    prefetch = {row: 0} if row in grid and sizes.at_least(volume(looped), _UNCACHED) else {}
    if row and serial and sizes.at_least(serial[-1].extent, 4 * _AHEAD):
        broadcast = [load.indices[0] for load in operands if vector not in load.axes]
        if any(offset.stride(row) is ONE and is_gathered(offset, serial[-1]) for offset in broadcast):
            prefetch[serial[-1]] = _AHEAD  # nor does it follow a transposed operand, whose terms each have a line
    schedule = Schedule(Strategy.TILE, tuple(order), tuple(grid), frozenset([vector]), width, unroll, prefetch=prefetch)
    # A row alone waits for its own sums, and takes as long as four.
    if row and target.is_inside_kernel and (left := (row.extent.constant or 0) % rows) > 1:
        return replace(schedule, remainder_steps={row: left})
    is_worth_it = row and rows > 4 and not nested and is_long and not is_image and not target.compiles_slowly
    return (
        replace(schedule, remainder_steps={row: 2})
        if row and is_worth_it and sizes.at_least(512, row.extent)
        else schedule
    )


def lanes_for_sums(kernel: Kernel, target: Target) -> int:
    """Unrolling counts one register for each accumulator, so narrow operands must not widen the vectors past that."""
    sizes = [reduction.dtype.size for reduction in kernel.reductions if reduction.reducer is SUM]
    sizes += [write.value.dtype.size for write in kernel.writes if write.reducer is SUM]
    return min(lanes(kernel, target), target.vector_bytes // min(4, max(sizes, default=1)))


def _cycles(extent: int, shape: tuple[int, int]) -> float:
    """For each vector of a row of results, at two multiply-adds and two loads a cycle, with a latency of four."""
    rows, vectors = shape

    def step(rows: int) -> float:
        return max(rows * vectors / 2, (rows + vectors) / 2, 4) + (rows + vectors) / 8

    return (extent // rows * step(rows) + extent % rows * step(1)) / vectors


def _nearly_divides(rows: int, row: Axis, sizes: Sizes) -> bool:
    return sizes.at_least(row.extent, rows) and sizes.at_least(row.extent, row.extent % rows * 8)


def nested_rows(schedule: Schedule, target: Target) -> int:
    """How many nested reductions to compute side by side, along the loop that they are computed in."""
    vectors = max(schedule.unroll.get(axis, 1) for axis in schedule.vector)  # a stage may have a vector loop of its own
    return min(6, (target.registers - 4) // vectors - 1)


def _tile_shape(
    kernel: Kernel,
    vector: Axis,
    row: Axis | None,
    reduced: set[Axis],
    width: int,
    is_image: bool,
    sizes: Sizes,
    target: Target,
) -> tuple[int, int]:
    terms: list[Expr] = [r.body for r in kernel.reductions if row is None or row in r.axes]
    terms += [write.value for write in kernel.writes if write.reducer]
    nodes = local_nodes(terms)
    inner = [node for node in nodes if not node.axes.isdisjoint(reduced)]
    # Each result holds a register, and so does each operand that the loop needs but does not change.
    held = {child for node in inner for child in node.children if isinstance(child, Expr) and vector in child.axes}
    held = {child for child in held if child.axes.isdisjoint(reduced) and (row is None or row in child.axes)}
    positions = sum(reduction.reducer.finds_position for reduction in kernel.reductions)
    live = len(terms) + positions + len(held)
    per_term = cost([n for n in inner if (row is None or row in n.axes) and not isinstance(n, Reduce)], vector)
    spare = 1 if per_term <= 1 else 2 if per_term <= 4 else 4
    most_vectors = next(count for count in (4, 2, 1) if count == 1 or sizes.at_least(vector.extent, count * width))
    if row is None:
        return 1, next(n for n in (4, 2, 1) if n == 1 or (n <= most_vectors and n * live + spare <= target.registers))

    def fits(rows: int, vectors: int) -> bool:
        return rows * vectors * live + vectors + spare <= target.registers and rows * vectors * per_term <= 400

    if is_image and not sizes.at_least(row.extent, _WIDE_IMAGE):  # a network has few widths, and they are short
        shapes = [(r, v) for v in (4, 2, 1) for r in range(2, 15) if v <= most_vectors and fits(r, v)]
        return min(shapes, key=partial(_cycles, sizes.fix(row.extent)), default=(2, 1))
    for rows, vectors in _SHAPES:
        # Rows that are left over go one by one, which a short axis cannot afford.
        if (
            fits(rows, vectors)
            and vectors <= most_vectors
            and (sizes.at_least(row.extent, 8 * rows) or _nearly_divides(rows, row, sizes))
        ):
            return rows, vectors
    return 2, 1
