"""A nest's kernels, scheduled together so that what passes between them stays in registers, as in FlashAttention-2.

Each kernel has an axis of 64 rows, of which a warp takes 16, and every other axis is laid out as the columns of
`mma.sync`'s results are. So a work-item has the same elements in each kernel. Those of the nest's own buffers become
its registers, a reduction along a row takes two shuffles, and a product finds its left operand where the last one left
it. Only the right operand, which all the warps need, goes through shared memory.

A buffer that is also read in another way, as the weights are for the gradient of the values, is kept in memory too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, NamedTuple

from opwright.ir.definitions import Load, is_local, local_nodes
from opwright.ir.dtypes import FLOAT32, INT64
from opwright.ir.expressions import TRUE, Apply, Const, Expr, IndexValue, Lookup, NotNegative, const, operands_of
from opwright.ir.index import ONE, ZERO, Axis, Index, flatten, index, volume
from opwright.ir.kernel.nodes import Buffer, Fragment, Kernel, MatrixProduct, MatrixSum, Write
from opwright.ir.kernel.products import Product, packed, terms_in_word
from opwright.ir.kernel.steps import KernelNest
from opwright.ir.loops import Trips, leaves, tests_in
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.primitives import add, le, lt, sub
from opwright.ir.reductions import SUM, Reduce, bound_axes
from opwright.schedule.context import ScheduleContext, Scheduled
from opwright.schedule.gpu.addressing import choose_addressing
from opwright.schedule.gpu.fragments import HALF, PAIR, G, Runs, SharedOperand, T, as_product, registers_of
from opwright.schedule.record import Schedule, Strategy
from opwright.target import Target

_WARP = Axis("warp", index(4))
_ITEMS = _WARP, G, T
_ROWS = volume((_WARP, G, HALF))
_LONGEST_ROW = 128  # more would spill


class _Layout(NamedTuple):
    """How an access takes a buffer. Two that have the same one give each work-item the same elements."""

    row_stride: Index
    column_stride: Index
    columns: Index


class InRegisters(NamedTuple):
    nest: KernelNest[Any]  # without the buffers that are no longer in memory
    context: ScheduleContext  # for the other kernels, which must have as many work-items
    kernels: dict[Kernel, Scheduled]


@dataclass(frozen=True)
class _ByRows:
    """A kernel, and the axis that is taken for its rows."""

    kernel: Kernel
    row: Axis
    products: Mapping[Reduce, Product]

    def layout(self, offset: Index) -> _Layout | None:
        """None unless it takes a whole row, and at most one other axis."""
        column = next(iter(offset.axes - {self.row}), Axis("none", ONE))
        down, across = (offset.stride(axis) or ZERO for axis in (self.row, column))
        is_whole = down is not ZERO and offset is down * self.row + across * column
        return _Layout(down, across, column.extent) if is_whole else None


@dataclass(frozen=True)
class _Placement:
    ways: Mapping[Kernel, _ByRows]
    held: Mapping[int, _Layout]  # by slot, the buffers that are in registers
    gone: set[int]  # and those of them that are nowhere else

    @property
    def saved(self) -> int:
        return sum(self.held[slot].columns.constant or 1 for slot in self.gone)


def schedule_in_registers(nest: KernelNest[Any], context: ScheduleContext) -> InRegisters:
    """It schedules no kernel unless a matrix instruction takes every product."""
    target, given = context.target, InRegisters(nest, context, {})
    if not target.work_groups or not target.matrix_instructions:
        return given
    nest = replace(nest, body=_with_copies_apart(nest.body))
    options = {kernel: list(_ways(kernel, target)) for kernel in leaves(nest.body)}
    pairwise = [ways for kernel, ways in options.items() if kernel.pairwise]
    if not any(way.products for ways in pairwise for way in ways) or not all(pairwise):
        return given
    # Either side of the first product may be the rows. The other kernels follow it.
    choices = (_agreeing({kernel: ways for kernel, ways in options.items() if ways}, first) for first in pairwise[0])
    placed = max((_placed(nest, chosen) for chosen in choices), key=lambda each: each.saved)
    groups = replace(target.work_groups, items=volume(_ITEMS).constant or 1)
    return InRegisters(
        replace(nest, own=tuple(tensor for tensor in nest.own if tensor.slot not in placed.gone)),
        replace(context, target=replace(target, work_groups=groups)),
        {kernel: _Spreading(way, placed, context).scheduled() for kernel, way in placed.ways.items()},
    )


def _with_copies_apart(body: Iterable[Any]) -> tuple[Any, ...]:
    """Accumulators are cleared and copied out together, but one that is transposed needs rows of its own."""
    steps: list[Any] = []
    for step in body:
        if isinstance(step, Trips):
            steps.append(replace(step, body=_with_copies_apart(step.body)))
        elif step.scatters or step.summed or any(write.buffer in step.sources for write in step.writes):
            steps.append(step)
        else:
            are_copies = all(isinstance(write.value, Const | Load) for write in step.writes)
            steps += [replace(step, writes=(write,)) for write in step.writes] if are_copies else [step]
    return tuple(steps)


def _ways(kernel: Kernel, target: Target) -> Iterator[_ByRows]:
    lengths = [axis.extent.constant or 1 for axis in kernel.axes]
    if kernel.summed or kernel.scatters or any(n % 8 or n > _LONGEST_ROW for n in lengths):
        return
    if any(len(write.loops) > 2 or write.mask is not TRUE for write in kernel.writes):
        return
    if any(reduction.reducer.finds_position for reduction in kernel.reductions):
        return  # a row's digits are not in the order of its positions
    for row in (axis for axis in kernel.outer if axis.extent is _ROWS):
        others = [r for r in kernel.reductions if r.axes != {row} or len(r.over) > 1]  # than those along a row
        products = {r: found for r in others if (found := _product(r, row, target))}
        if len(products) == len(others):
            yield _ByRows(kernel, row, products)


def _product(reduction: Reduce, row: Axis, target: Target) -> Product | None:
    columns = list(reduction.axes - {row})
    if reduction.reducer is not SUM or (len(reduction.axes), len(columns), len(reduction.over)) != (2, 1, 1):
        return None
    if any(isinstance(node, Reduce) for node in local_nodes([reduction.body])):
        return None
    return as_product(reduction.body, ([row], columns), reduction.over, target)


def _own_accesses(kernel: Kernel) -> Iterator[tuple[int, Index, bool]]:
    loads = [(node.source, node.indices[0], False) for node in kernel.nodes if isinstance(node, Load)]
    accesses = [*loads, *((write.buffer, write.offset, True) for write in kernel.writes)]
    return ((b.slot, offset, is_write) for b, offset, is_write in accesses if isinstance(b, Buffer) and b.slot < 0)


def _agreeing(options: Mapping[Kernel, list[_ByRows]], first: _ByRows) -> dict[Kernel, _ByRows]:
    """Each kernel in turn takes the rows that most agree with the choices so far. Wide buffers count for more."""
    taken: set[tuple[int, _Layout]] = set()
    chosen: dict[Kernel, _ByRows] = {}

    def layouts(way: _ByRows) -> set[tuple[int, _Layout]]:
        return {(slot, found) for slot, offset, _ in _own_accesses(way.kernel) if (found := way.layout(offset))}

    def merit(way: _ByRows) -> tuple[int, ...]:
        return way is first, sum(layout.columns.constant or 1 for _, layout in layouts(way) & taken), len(layouts(way))

    while len(chosen) < len(options):
        best = max((way for kernel, ways in options.items() if kernel not in chosen for way in ways), key=merit)
        chosen[best.kernel] = best
        taken |= layouts(best)
    return chosen


def _placed(nest: KernelNest[Any], ways: Mapping[Kernel, _ByRows]) -> _Placement:
    """A buffer is held if it is always written in one layout, and is read in that too."""
    reads: dict[int, set[_Layout | None]] = defaultdict(set, {test.table.slot: {None} for test in tests_in(nest.body)})
    writes: dict[int, set[_Layout | None]] = defaultdict(set)
    for kernel in leaves(nest.body):
        for slot, offset, is_write in _own_accesses(kernel):
            (writes if is_write else reads)[slot].add(ways[kernel].layout(offset) if kernel in ways else None)
    held = {slot: own for slot, (own, *others) in writes.items() if own and not others and own in reads[slot]}
    return _Placement(ways, held, {slot for slot, layout in held.items() if reads[slot] == {layout}})


class _Spreading:
    """Of one kernel over the work-items."""

    def __init__(self, way: _ByRows, placed: _Placement, context: ScheduleContext) -> None:
        self._way, self._held, self._gone, self._context = way, placed.held, placed.gone, context
        self._fills: dict[Axis, None] = {}

    def scheduled(self) -> Scheduled:
        way, kernel = self._way, self._way.kernel
        parts = [part for write in kernel.writes for part in (write.value, write.offset)]
        spread = self._spread(parts, index(HALF), {})
        writes = tuple(each for write in kernel.writes for each in self._writes(write, spread))
        kernel = replace(kernel, writes=writes, rows=None).rewritten(rule=_in_indices)
        digits = [digit for axis in way.kernel.axes if axis is not way.row for digit in _digits(axis)]
        held = bound_axes((*self._fills, *(digit for digit in digits if digit is not PAIR), HALF, PAIR))
        unroll = {axis: axis.extent.constant or 1 for axis in held}
        strategy = Strategy.TILE if way.products else Strategy.untiled(kernel)
        schedule = Schedule(strategy, (*_ITEMS, *held), (), frozenset(), 1, unroll)
        schedule = replace(schedule, items=_ITEMS, held=held, grid_is_launched=True, is_rough=True)
        return choose_addressing(kernel, schedule, self._context)

    def _spread(self, roots: list[Any], half: Index, given: Mapping[Axis, Index]) -> dict[Any, Any]:
        """For one of a work-item's two rows. `given` says which of its elements along an axis are meant, if not all."""
        way = self._way
        numbers = {axis: _number(axis) for axis in way.kernel.axes if axis is not way.row} | dict(given)
        point: dict[Node, Node] = {axis: _position(axis, number) for axis, number in numbers.items()}
        point[way.row] = (index(_WARP) * G.extent + G) * HALF.extent + half
        nodes = postorder(roots, lambda node: () if node in way.products else filter(is_local, node.children))
        uses = Counter(child for node in (*nodes, *way.kernel.writes) for child in node.children)
        for node in nodes:
            if node in way.products:
                point[node] = self._product(node)
            elif isinstance(node, Load) and (found := self._in_registers(node.source, node.indices[0], half, numbers)):
                point[node] = found[0].at([found[1]])

        def over_digits(original: Node, node: Node) -> Node:
            terms = operands_of(node, add)
            if terms and (last := original.children[1]) in way.products and uses[last] == 1:
                return MatrixSum(SUM, (), terms[1].fields[2], terms[0])  # which saves a second set of registers
            if not isinstance(original, Reduce) or not isinstance(node, Reduce):
                return node
            return Reduce.build(node.reducer, (*_digits(original.over[0]), T), node.body)

        return rewrite(roots, over_digits, point, is_local)

    def _in_registers(
        self, buffer: Node, offset: Index, half: Index, numbers: Mapping[Axis, Index]
    ) -> tuple[Fragment, Index] | None:
        assert isinstance(buffer, Buffer)
        if buffer.slot not in self._held or (layout := self._held[buffer.slot]) != self._way.layout(offset):
            return None
        each = ONE if layout.columns is ONE else layout.columns // T.extent
        place = sum((numbers[axis] for axis in offset.axes - {self._way.row}), half * each)
        return Fragment(buffer.slot, buffer.dtype, ((each * HALF.extent, ONE),)), place

    def _writes(self, write: Write, spread: Mapping[Any, Any]) -> Iterator[Write]:
        """Four work-items have each value of a row. All keep it, and the first stores it."""
        columns = [axis for axis in write.loops if axis is not self._way.row]
        loops = (*_ITEMS, HALF, *(digit for axis in columns for digit in _digits(axis)))
        write, offset = write.changed(value=spread[write.value], loops=loops), write.offset
        if found := self._in_registers(write.buffer, offset, index(HALF), {axis: _number(axis) for axis in columns}):
            yield write.changed(buffer=found[0], offset=found[1])
        if write.buffer.slot not in self._gone:
            yield write.changed(offset=spread[offset], mask=TRUE if columns else NotNegative.build(-index(T)))

    def _product(self, reduction: Reduce) -> Expr:
        way, sizes, (term,) = self._way, self._context.sizes, reduction.over
        found, (column,) = way.products[reduction], reduction.axes - {way.row}
        instruction, (run, _, tile) = found.instruction, _digits(column)
        count, each = terms_in_word(instruction), (term.extent.constant or 0) // 4

        def words(piece: Expr, half: int) -> list[Expr]:
            terms = [self._spread([piece], index(half), {term: index(n)})[piece] for n in range(each)]
            return [packed(terms[first : first + count], instruction.left) for first in range(0, each, count)]

        side = Runs([column], ZERO, run.extent.constant or 1, G, _run(column) // 2)
        terms = Runs([term], ZERO, each // _run(term), T, _run(term))
        right = [SharedOperand(piece, instruction, side, terms, [_WARP], sizes) for piece in found.right]
        self._fills.update((axis, None) for operand in right for axis in operand.fills)
        registers = registers_of(
            [[words(piece, half) for half in range(2)] for piece in found.left],
            [operand.words(index(run), index(tile)) for operand in right],
        )
        return MatrixSum(SUM, (), MatrixProduct(instruction, registers, (HALF, PAIR), TRUE), const(0, FLOAT32))


def _in_indices(original: Node, node: Node) -> Node:
    """Sums and comparisons of positions. A work-item's then differ by constants, and share one register of 32 bits."""
    if not (isinstance(node, Apply) and node.primitive in (add, sub, lt, le) and node.operands[0].dtype is INT64):
        return node
    if not all(isinstance(x, IndexValue) or (isinstance(x, Const) and abs(x.value) < 2**31) for x in node.operands):
        return node
    a, b = map(Lookup.build, node.operands)
    if node.dtype is INT64:
        return IndexValue.build(a + b if node.primitive is add else a - b)
    return NotNegative.build(b - a - (node.primitive is lt))


def _run(axis: Axis) -> int:
    """How many neighbours along it a work-item has."""
    return gcd((axis.extent.constant or 0) // 4, 8)


def _digits(axis: Axis) -> tuple[Axis, Axis, Axis]:
    """Of the number of one of a work-item's elements: that of its run, and two for its place in that."""
    run = _run(axis)
    return Axis(f"{axis.name}_run", axis.extent // (4 * run)), PAIR, Axis(f"{axis.name}_tile", index(run // 2))


def _number(axis: Axis) -> Index:
    return flatten(map(index, _digits(axis)), (digit.extent for digit in _digits(axis)))


def _position(axis: Axis, number: Index) -> Index:
    run = _run(axis)
    return (number // run * T.extent + T) * run + number % run
