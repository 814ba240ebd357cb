"""The Tile strategy on a GPU.

The axes of the results are sorted into rows, columns and a batch by which operands vary along them, and each set is
flattened, as are the reduced axes. A convolution is then a matrix product. A square of work-items computes a tile of
results, a block of terms at a time. Whatever does not vary along both the rows and the columns is first computed, once,
into a tile in shared memory.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from opwright.ir.definitions import Load, loads_in, local_nodes
from opwright.ir.expressions import Expr
from opwright.ir.index import ONE, Axis, Index, Least, capacity, ceil_div, index, product, substitute, volume
from opwright.ir.kernel.buckets import SHARED_TILE_SUM_BLOCK
from opwright.ir.kernel.nodes import SPLIT, Buffer, Kernel, NestedAxis, SharedTile, StageLoad, Write, is_nested
from opwright.ir.kernel.traits import cost, memory_order
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.reductions import Reduce, Reducer, bound_axes
from opwright.ir.sizes import Sizes
from opwright.schedule.context import Choose, Scheduled
from opwright.schedule.gpu.digits import Spread, spread, spread_at
from opwright.schedule.gpu.matrix_tiles import MatrixTile, matrix_tile
from opwright.schedule.record import Schedule, Strategy
from opwright.target import Target

_RUN = 4  # consecutive results of one work-item, whose operands are one wide read of shared memory
_LEAST_SIDE = 8


@dataclass(frozen=True)
class _Side:
    """The rows or the columns of a tile."""

    axes: list[Axis]
    item: Axis
    each: int  # results for each work-item

    @property
    def length(self) -> int:
        return (self.item.extent.constant or 1) * self.each

    @property
    def grid(self) -> Axis:
        return Axis(f"{self.item.name}_group", ceil_div(volume(self.axes), self.length))

    @property
    def held(self) -> tuple[Axis, Axis]:
        run = min(self.each, _RUN)
        return Axis(f"{self.item.name}_run", index(self.each // run)), Axis(f"{self.item.name}_step", index(run))

    @property
    def place(self) -> Index:
        runs, step = self.held
        return (index(runs) * self.item.extent + self.item) * step.extent + step

    def results(self) -> Spread:
        return spread(self.axes, (self.grid, self.held[0], self.item, self.held[1]))


class _ScalarTile:
    """Each work-item combines its own results' terms, whatever they are."""

    def __init__(self, rows: _Side, columns: _Side, reduced: list[Axis], operands: list[Expr]) -> None:
        self._rows, self._columns, self._reduced, self._operands = rows, columns, reduced, operands
        self.depth = rows.item.extent.constant or 1  # the terms of a block
        self.grid, self.items = (rows.grid, columns.grid), (rows.item, columns.item)
        self.held: tuple[Axis, ...] = ()
        self.loops: tuple[Axis, ...] = ()

    def total(self, reducer: Reducer, body: Expr, first: Index, blocks: Index) -> Expr:
        rows, columns, reduced, block = self._rows, self._columns, self._reduced, Axis("block", blocks)
        start = (first + block) * self.depth
        term = Axis("term", Least.build(index(self.depth), volume(reduced) - start))
        along = Spread(bound_axes((block, term)), spread_at(reduced, start + term, ()).point)
        staged = {}
        for operand in self._operands:
            own = rows if operand.axes.intersection(rows.axes) else columns
            staged[operand] = _staged(operand, own, reduced, start, term, rows.item, columns.item)
        fills = [axis for value in staged.values() for axis in value.stage.over if axis not in self.items]
        self.held, self.loops = bound_axes((*fills, *rows.held, *columns.held)), along.digits
        in_tile = rewrite([body], given=staged, enter=lambda node: not node.axes.isdisjoint(reduced))
        return along.reduced(reducer, in_tile[body])

    def written(self, write: Write, updated: Iterable[Buffer]) -> Write:
        return self._columns.results().written(self._rows.results().written(write, updated), updated)


def shared_tile_schedule(kernel: Kernel, sizes: Sizes, target: Target, choose: Choose) -> Scheduled | None:
    """None unless two sets of axes each share an operand."""
    assert target.work_groups is not None
    reductions = [r for r in kernel.reductions if not is_nested(r)]
    combined = [(r.reducer, r.body) for r in reductions] + [(w.reducer, w.value) for w in kernel.writes if w.reducer]
    terms = [term for _, term in combined]
    ranges = {frozenset(r.over) for r in reductions} | ({kernel.summed} if kernel.summed else set())
    side = 16 if target.work_groups.items >= 256 else 8
    if (
        len(ranges) != 1
        or len(set(map(frozenset, (w.loops for w in kernel.writes)))) > 1
        or target.work_groups.items < 64
    ):
        return None
    reduced = memory_order(kernel, [axis for axis in kernel.axes if axis in next(iter(ranges))], sizes)
    free = memory_order(kernel, [axis for axis in kernel.writes[0].loops if axis not in reduced], sizes)
    sets = _sharing_sets(kernel, terms, free, reduced, sizes)
    if sets is None or any(r in reductions for r in local_nodes(terms)):
        return None
    batch = [axis for axis in free if axis not in sets[0] + sets[1]]
    tile: MatrixTile | _ScalarTile | None = matrix_tile(combined, sets, reduced, volume(batch), sizes, target, choose)
    if tile is None:
        operands = _operands(terms, reduced, *sets)
        if (counts := _results_each(kernel, terms, operands, reduced, sets, side, sizes, target, choose)) is None:
            return None
        rows, columns = (_Side(s, Axis(name, index(side)), n) for s, name, n in zip(sets, "yx", counts, strict=True))
        tile = _ScalarTile(rows, columns, reduced, operands)

    blocks, grid = ceil_div(volume(reduced), tile.depth), [*batch, *tile.grid]
    first, part = index(0), Axis("part", ONE)
    if kernel.summed:
        length = ceil_div(blocks, Least.build(ceil_div(4 * target.cores, volume(grid)), ceil_div(blocks, 8)))
        part = Axis("part", ceil_div(blocks, length))
        first, blocks = length * part, Least.build(length, blocks - length * part)

    kernel = kernel.rewritten({r: tile.total(r.reducer, r.body, first, blocks) for r in reductions})
    writes, updated = [], kernel.updated
    for write in kernel.writes:
        if write.reducer:
            total = tile.total(write.reducer, write.value, first, blocks)
            write = write.changed(loops=(*free, part), value=total, reducer=None)
        writes.append(tile.written(write, updated))
    kernel = replace(kernel, writes=tuple(writes))
    kernel = kernel.rewritten({SPLIT: index(part)}) if kernel.summed else kernel

    ambient = (*bound_axes((part, *grid)), *tile.items, *tile.held)
    order = (*ambient, *tile.loops, *(axis for axis in kernel.axes if isinstance(axis, NestedAxis)))
    unroll = {axis: axis.extent.constant or 1 for axis in tile.held}
    schedule = Schedule(Strategy.TILE, order, bound_axes((part, *grid)), frozenset(), 1, unroll, splits=part.extent)
    return kernel, replace(schedule, items=tile.items, held=tile.held, grid_is_launched=True)


def _sharing_sets(
    kernel: Kernel, terms: list[Expr], free: list[Axis], reduced: list[Axis], sizes: Sizes
) -> tuple[list[Axis], list[Axis]] | None:
    """The rows and the columns. The columns hold the axis along which the results are contiguous, if either does."""
    operands = [n for n in local_nodes(terms) if isinstance(n, Load | Reduce) and not n.axes.isdisjoint(reduced)]
    ragged = {outer for axis in reduced for outer in axis.extent.axes}
    sets: dict[frozenset[Node], list[Axis]] = defaultdict(list)
    for axis in free:
        if axis not in ragged:
            sets[frozenset(operand for operand in operands if axis in operand.axes)].append(axis)
    large = [
        key for key, axes in sets.items() if len(key) < len(operands) and sizes.at_least(volume(axes), _LEAST_SIDE)
    ]
    large.sort(key=lambda key: -sizes.hint(volume(sets[key])))
    pairs = ((sets[a], sets[b]) for n, a in enumerate(large) for b in large[n + 1 :] if a.isdisjoint(b))
    if (pair := next(pairs, None)) is None:
        return None
    is_contiguous = any(kernel.writes[0].offset.stride(axis) is ONE for axis in pair[0])
    return pair[::-1] if is_contiguous else pair


def _operands(terms: list[Expr], reduced: list[Axis], rows: list[Axis], columns: list[Axis]) -> list[Expr]:
    """The largest parts of the terms that vary along the reduction and along just one side."""

    def is_operand(node: Node) -> bool:
        return isinstance(node, Expr) and node.axes.isdisjoint(rows) != node.axes.isdisjoint(columns)

    def parts(node: Node) -> list[Node]:
        if is_operand(node) or isinstance(node, Reduce | Load):
            return []
        return [child for child in node.children if isinstance(child, Expr) and not child.axes.isdisjoint(reduced)]

    return [node for node in postorder(terms, parts) if is_operand(node) and not node.axes.isdisjoint(reduced)]


def _results_each(
    kernel: Kernel,
    terms: list[Expr],
    operands: list[Expr],
    reduced: list[Axis],
    sets: tuple[list[Axis], list[Axis]],
    side: int,
    sizes: Sizes,
    target: Target,
    choose: Choose,
) -> tuple[int, int] | None:
    """As many as registers and shared memory hold, unless that would leave compute units idle."""
    assert target.work_groups is not None
    both = [n for n in local_nodes(terms) if all(not n.axes.isdisjoint(axes) for axes in sets)]
    kept = sum(isinstance(node, Load) and node.axes.isdisjoint(reduced) for node in both)
    is_long = not kernel.summed and not sizes.at_least(SHARED_TILE_SUM_BLOCK, product(map(capacity, reduced)))
    live = (len(terms) * (1 + is_long) + kept) * max(1, max(term.dtype.size for term in terms) // 4)
    batch = volume(a for a in kernel.writes[0].loops if a not in (*reduced, *sets[0], *sets[1]))

    def fits(counts: tuple[int, int]) -> bool:
        lengths = [side * counts[operand.axes.isdisjoint(sets[0])] + _RUN for operand in operands]
        size = sum(side * length * operand.dtype.size for length, operand in zip(lengths, operands, strict=True))
        return size <= target.work_groups.shared_bytes  # type: ignore[union-attr]

    def suits(counts: tuple[int, int]) -> bool:
        results = counts[0] * counts[1]
        if results * live > 64 or results * cost(both) > 512:
            return False
        if any(n > 1 and not sizes.at_least(volume(s) * 4, side * n * 3) for s, n in zip(sets, counts, strict=True)):
            return False
        groups = batch * volume(sets[0] + sets[1])
        return results <= 4 or bool(kernel.summed) or sizes.at_least(groups, results * side * side * target.cores)

    shapes = [(a, b) for a in (8, 4, 2, 1) for b in (8, 4, 2, 1) if fits((a, b))]
    shapes.sort(key=lambda shape: (-shape[0] * shape[1], shape[0] + shape[1]))
    if not shapes:
        return None
    default = next(filter(suits, shapes), shapes[-1])
    return divmod(choose("tile", default[0] * 10 + default[1], [a * 10 + b for a, b in shapes]), 10)


def _staged(operand: Expr, own: _Side, reduced: list[Axis], start: Index, term: Axis, y: Axis, x: Axis) -> StageLoad:
    """Neighbouring work-items fill the tile along whichever way the operand lies in memory."""
    offsets = [load.indices[0] for load in loads_in([operand])]
    is_along_terms = not any(offset.stride(own.axes[-1]) is ONE for offset in offsets) and any(
        offset.stride(reduced[-1]) is ONE for offset in offsets
    )
    fill = Axis("fill", index(own.each))
    across, along = (y, x) if is_along_terms else (x, y)
    place, pitch = index(fill) * across.extent + across, own.length + _RUN  # padded to spread the banks
    point = spread_at(own.axes, index(own.grid) * own.length + place, ()).point
    body = substitute(operand, point | spread_at(reduced, start + along, ()).point)
    tile = SharedTile(bound_axes((fill, y, x)), body, index(along) * pitch + place, (x.extent.constant or 1) * pitch)
    return StageLoad(tile, (index(term) * pitch + own.place,))
