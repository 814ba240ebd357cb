"""A pairwise formula as a nest of loops around assignments, in the manner of FlashAttention.

    for each member of the batch, and group of rows:            # one task
        for each block of rows:
            for each pass:
                for each block of columns that is not empty:
                    compute its pairs, or read those that an earlier pass has kept in a strip
                    add to the pass's reductions

A reduction over the rows is added to where it lies, and has a partial result for each group.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from opwright.ir.definitions import Define, Definition, define, define_reduction, local_nodes
from opwright.ir.elementary import exp
from opwright.ir.expressions import TRUE, Expr, NotNegative, operands_of
from opwright.ir.index import ONE, ZERO, Axis, Index, Least, Shape, ceil_div, index, product
from opwright.ir.kernel.buckets import COSTLY, TASKS_PER_CORE
from opwright.ir.loops import Counter, Trips, When
from opwright.ir.node import postorder
from opwright.ir.primitives import select
from opwright.ir.recurrences import with_extent
from opwright.ir.reductions import SUM, Reduce, Reducer
from opwright.plan.cost import WORKING_BYTES, cost_of_element
from opwright.plan.pairs.classes import BlockClass, block_classes
from opwright.plan.pairs.masks import Mask, Masks
from opwright.plan.pairs.pieces import PairSlicer, rearranged, rows_last
from opwright.plan.pairs.region import PairRegion
from opwright.plan.sweeps.assembly import Array, Assembly, Body, Write, Writes, as_constants, is_worth_fixing
from opwright.plan.sweeps.footprint import Footprint
from opwright.plan.sweeps.labels import Label
from opwright.plan.sweeps.operands import Arrangement, Reading, as_it_is, moved_last
from opwright.plan.sweeps.pieces import Span, Window, origin_of, shape_in

BLOCK = 64  # rows and columns. A few such blocks of float32 stay in the first cache.
_FEWEST_ROWS = 16

_GROUP, _ROW, _COLUMN = Counter("group"), Counter("row_block"), Counter("column_block")


def in_blocks(
    region: PairRegion, masks: Masks, used: list[Mask], removals: list[Expr], footprint: Footprint
) -> dict[Definition, Definition]:
    """For each of the region's results, the definition that takes it from a sweep.

    A block is empty where one of the `removals` holds throughout. A full one is computed without the `used` masks.
    """
    return _PairNest(region, masks, used, removals, footprint).build()


class _PairNest:
    def __init__(
        self, region: PairRegion, masks: Masks, used: list[Mask], removals: list[Expr], footprint: Footprint
    ) -> None:
        self._region, self._masks, self._used, self._footprint = region, masks, used, footprint
        self._removals = removals
        self._sizes, self._assembly = footprint.sizes, Assembly(footprint.sizes)
        self._members = {label: Counter(f"member{n}") for n, label in enumerate(region.batches)}
        self._shared = [root for root in region.roots if not region.is_of_one_row(root)]
        self._serial = [label for label in region.batches if any(map(label.is_reduced_by, region.roots))]
        self._kept = self._kept_in_strips()
        self._groups = self._count_groups()
        self._row_block = (index(_ROW) - 1) * self._groups + _GROUP - 1 if self._groups > 1 else index(_ROW) - 1
        self._height = self._block_height()
        self._spans = {label: Span(index(counter) - 1, ONE) for label, counter in self._members.items()}
        self._spans[region.rows] = self._span(region.rows, self._row_block, self._height)
        self._spans[region.columns] = self._span(region.columns, index(_COLUMN) - 1, BLOCK)
        self._transposed: dict[Array, Write] = {}
        self._results = {root: self._result_array(root) for root in region.results}

    def build(self) -> dict[Definition, Definition]:
        region, rows = self._region, self._region.rows
        own = {
            root: Array(root, True, self._shape(root), root.dtype) for root in region.roots if root not in self._shared
        }
        passes = self._passes(own)
        starts = [(_identity(root, array.shape), array, _zeros(array.shape)) for root, array in own.items()]
        ends: list[Write] = [
            (own[root], array, origin_of(self._window(root))) for root, array in self._results.items() if root in own
        ]
        blocks = ceil_div(rows.extent, self._height)
        count = blocks if self._groups == 1 else (blocks - _GROUP) // self._groups + 1
        body: Body = [Trips(_ROW, count, (Writes([*starts, *self._transposed.values()]), *passes, Writes(ends)))]
        for label in self._serial:
            body = [Trips(self._members[label], label.extent, tuple(body))]
        body = [Writes(list(map(self._cleared, self._shared))), *body]

        grid = [(counter, label.extent) for label, counter in self._members.items() if label not in self._serial]
        grid += [(_GROUP, index(self._groups))] * (self._groups > 1)
        labelled = [label.extent for label in (rows, region.columns, *region.batches)]
        looped = dict.fromkeys(
            axis.extent for t in (*region.products, *region.roots) for load in t.loads for axis in load.axes
        )
        extents = sorted(
            (n for n in looped if n not in labelled and is_worth_fixing(n, self._sizes)), key=lambda n: n.digest
        )
        fixed = as_constants(extents, labelled, self._sizes)
        underflows = any(operands_of(node, exp) for t in region.pairs for node in local_nodes(t.children[-1:]))
        results = self._assembly.sweep(body, list(self._results.values()), tuple(grid), fixed, underflows)
        return {root: self._combined(root, result) for root, result in zip(self._results, results, strict=True)}

    def _passes(self, own: dict[Definition, Array]) -> list[Trips[Writes]]:
        region, columns = self._region, ceil_div(self._region.columns.extent, BLOCK)
        table = self._table()
        known: dict[Definition, Definition] = {}
        found = []
        for roots, kept in zip(region.passes, self._kept, strict=True):
            strips = {tensor: self._strip(tensor) for tensor in kept}
            partial_block, full_block = (self._block(roots, strips, own, known, is_full) for is_full in (False, True))
            body: Body = [partial_block]
            if table is not None:
                variants = [(BlockClass.PARTIAL, partial_block), (BlockClass.FULL, full_block)]
                if partial_block.pieces == full_block.pieces:
                    variants = [(BlockClass.PARTIAL | BlockClass.FULL, full_block)]
                body = [When(Counter("when"), ONE, (writes,), *table, int(kind)) for kind, writes in variants]
            found.append(Trips(_COLUMN, columns, tuple(body)))
            known.update((root, own[root]) for root in roots if root in own)
            for tensor, (array, origin) in strips.items():
                arrangement = rows_last(tensor, self._shape(tensor), region)
                known[tensor] = arrangement.view_of(array.part(origin, arrangement.shape), self._shape(tensor))
        return found

    def _block(
        self,
        roots: Sequence[Definition],
        strips: dict[Definition, tuple[Array, Shape]],
        own: dict[Definition, Array],
        known: dict[Definition, Definition],
        is_full: bool,
    ) -> Writes:
        """A full block has no pair that a mask removes, or that the block before it has."""
        spans = {label: replace(span, overlap=ZERO) if is_full else span for label, span in self._spans.items()}
        assumed = partial(self._masks.when_none_removes, masks=self._used if is_full else [])
        slicer = PairSlicer(self._region, spans, known, self._array_for, assumed, self._transposed)
        writes: list[Write] = []
        for root in roots:
            piece, combine = slicer.piece(root), _reducer(root).combine
            if root in own:
                writes.append(
                    (Define(piece.shape, combine(own[root].element, piece.element)), own[root], _zeros(piece.shape))
                )
            else:
                writes.append(self._added(root, piece, slicer.window(root)))
        for tensor, place in strips.items():
            slicer.piece(tensor)
            writes.append((slicer.in_memory[tensor], *place))
        return Writes(writes, slicer.sizes)

    def _added(self, root: Definition, piece: Definition, window: Window) -> Write:
        arrangement, group = self._arrangement(root, piece.shape), self._group(root)
        piece, window = rearranged(piece, arrangement), arrangement.place(window)
        array, origin, shape = self._results[root], (*group, *origin_of(window)), (*[ONE] * len(group), *piece.shape)
        old = array.part(origin, shape)

        def element(i: Shape) -> Expr:
            own, is_new = i[len(group) :], TRUE
            for position, span in zip(own, window, strict=True):
                is_new &= NotNegative.build(position - span.overlap) if span else TRUE
            return select(is_new, _reducer(root).combine(old.at(i), piece.at(own)), old.at(i))

        return define(shape, element), array, origin

    def _cleared(self, root: Definition) -> Write:
        arrangement, group = self._arrangement(root, root.shape), self._group(root)
        window = arrangement.place(self._window(root, [label for label in self._members if label not in self._serial]))
        shape = (*[ONE] * len(group), *shape_in(window, arrangement.shape))
        return _identity(root, shape), self._results[root], (*group, *origin_of(window))

    def _arrangement(self, root: Definition, shape: Shape) -> Arrangement:
        """What is added to again and again has each column's values together, as the gradient of `k.mT` has not."""
        own, dim = self._region.own_dims(root), self._region.columns.dims.get(root)
        return moved_last(shape, own[-1]) if own and dim is not None and dim > own[-1] else as_it_is(shape)

    def _combined(self, root: Definition, result: Definition) -> Definition:
        groups, arrangement = result.shape[: len(self._group(root))], self._arrangement(root, root.shape)
        total = define_reduction(_reducer(root), arrangement.shape, groups, lambda i, group: result.at((*group, *i)))
        return arrangement.view_of(total, root.shape)

    def _table(self) -> tuple[Array, Shape] | None:
        """Of the blocks' classes, and the place of the current block in it."""
        region, axes = self._region, self._masks.axes
        if not self._removals and all(span.overlap is ZERO for span in self._spans.values()):
            return None
        sides = {region.rows: (self._height, self._row_block), region.columns: (BLOCK, index(_COLUMN) - 1)}
        numbers = {
            label: Axis(f"{axes[label].name}_block", ceil_div(label.extent, size)) for label, (size, _) in sides.items()
        }
        blocks = {axes[label]: (n, self._span(label, index(n), sides[label][0])) for label, n in numbers.items()}
        table, own = block_classes(self._removals, blocks, map(axes.__getitem__, region.batches))
        places = {axes[label]: index(counter) - 1 for label, counter in self._members.items()}
        places.update((numbers[label], position) for label, (_, position) in sides.items())
        return self._assembly.operand(table), tuple(map(places.__getitem__, own))

    def _kept_in_strips(self) -> list[list[Definition]]:
        """For each pass, the pairs that it computes and a later one would otherwise compute again at some cost."""
        region = self._region
        kept: list[list[Definition]] = []
        first: dict[Definition, int] = {}  # the pass that computes each
        for roots in region.passes:
            strips, costs = {tensor for earlier in kept for tensor in earlier}, dict[Definition, int]()
            for tensor in (tensor for tensor in region.pairs if tensor in first):
                below = max((costs.get(source, 0) for source in tensor.sources if source not in strips), default=0)
                costs[tensor] = below + (COSTLY if tensor in region.products else cost_of_element(tensor))
            strips.update(t for t, cost in costs.items() if cost >= COSTLY and cost_of_element(t) and t.dtype.is_float)

            def parts(
                tensor: Definition, strips: set[Definition] = strips, roots: list[Definition] = roots
            ) -> Sequence[Definition]:
                return tensor.sources if tensor in roots or (region.is_pair(tensor) and tensor not in strips) else ()

            for tensor in filter(region.is_pair, postorder(roots, parts)):
                if tensor in strips and tensor not in kept[first[tensor]]:
                    kept[first[tensor]].append(tensor)
                first.setdefault(tensor, len(kept))
            kept.append([])
        return kept

    def _strip(self, tensor: Definition) -> tuple[Array, Shape]:
        """One block after another, and the place of the current one."""
        region, shape = self._region, self._shape(tensor)
        arrangement, dim = rows_last(tensor, shape, region), region.columns.dims[tensor]
        whole = arrangement.place(with_extent(shape, dim, ceil_div(region.columns.extent, BLOCK) * BLOCK))
        origin = arrangement.place(with_extent(_zeros(shape), dim, (index(_COLUMN) - 1) * BLOCK))
        return Array(tensor, True, whole, tensor.dtype), origin

    def _block_height(self) -> int:
        """Fewer rows where a thread's strips would outgrow its share of the working memory."""
        kept = (tensor for tensors in self._kept for tensor in tensors)
        row_bytes, height = self._region.columns.extent * sum(tensor.dtype.size for tensor in kept), BLOCK
        most = min(WORKING_BYTES, self._footprint.program.memory.limit or WORKING_BYTES) // 2
        while height > _FEWEST_ROWS and not self._sizes.at_least(most, row_bytes * height):
            height //= 2
        return height

    def _count_groups(self) -> int:
        """The groups take blocks of rows in turn, so that a triangle is shared out evenly."""
        cores, sizes = self._footprint.target.cores, self._sizes
        members = product(label.extent for label in self._members if label not in self._serial)
        if any(root in self._region.rows.dims for root in self._shared) or sizes.at_least(
            members, TASKS_PER_CORE * cores
        ):
            return 1
        return next(n for n in range(1, cores + 1) if sizes.equal(members * n % cores, 0))

    def _span(self, label: Label, number: Index, size: int) -> Span:
        if self._sizes.equal(label.extent % size, 0):
            return Span(number * size, index(size))
        moved = Least.build(label.extent - size, number * size)
        return Span(moved, index(size), number * size - moved)

    def _window(self, tensor: Definition, labels: Sequence[Label] | None = None) -> Window:
        found = {
            label.dims[tensor]: self._spans[label]
            for label in (self._spans if labels is None else labels)
            if tensor in label.dims
        }
        return tuple(map(found.get, range(len(tensor.shape))))

    def _shape(self, tensor: Definition) -> Shape:
        return shape_in(self._window(tensor), tensor.shape)

    def _group(self, root: Definition) -> Shape:
        """Where the task's partial result is, if there are several."""
        return (index(_GROUP) - 1,) if self._groups > 1 and root in self._shared else ()

    def _result_array(self, root: Definition) -> Array:
        return Array(
            root,
            False,
            (*[index(self._groups)] * len(self._group(root)), *self._arrangement(root, root.shape).shape),
            root.dtype,
        )

    def _array_for(self, tensor: Definition, reading: Reading) -> Definition | None:
        footprint = self._footprint
        if isinstance(tensor, Define) and tensor not in self._region.earlier:
            is_worth_it = tensor in footprint.stored or (cost_of_element(tensor) >= COSTLY and bool(tensor.loads))
            if not is_worth_it or not self._sizes.at_least(footprint.program.memory.allowance, tensor.numel):
                return None
        return self._assembly.operand(tensor)


def _zeros(shape: Shape) -> Shape:
    return (ZERO,) * len(shape)


def _reducer(root: Definition) -> Reducer:
    return root.body.reducer if isinstance(root, Define) and isinstance(root.body, Reduce) else SUM


def _identity(root: Definition, shape: Shape) -> Definition:
    return Define(shape, _reducer(root).identity(root.dtype))
