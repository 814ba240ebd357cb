"""A pairwise formula as a nest of loops around assignments, in the manner of FlashAttention.

    for each member of the batch, and group of rows:            # one task
        for each block of rows:
            for each pass:
                for each block of columns that is not empty:
                    compute its pairs, or read those that an earlier pass has kept in a strip
                    add to the pass's reductions

A reduction over the rows is added to where it lies, and has a partial result for each group.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain

from opwright.ir.definitions import Define, Definition, Load, define, define_reduction, local_nodes
from opwright.ir.elementary import exp
from opwright.ir.expressions import TRUE, Expr, NotNegative, const, operands_of
from opwright.ir.index import ONE, ZERO, Axis, Index, Least, Shape, axes_of, ceil_div, index
from opwright.ir.kernel.buckets import COSTLY
from opwright.ir.kernel.products import narrowest
from opwright.ir.loops import Counter, Trips, When
from opwright.ir.primitives import cast, div, mul, select, sub, zero_if_infinite
from opwright.ir.recurrences import with_extent
from opwright.ir.reductions import MAX, SUM, Reduce, Reducer
from opwright.plan.cost import cost_of_element
from opwright.plan.pairs.blocking import BLOCK, blocking_for
from opwright.plan.pairs.classes import BlockClass, block_classes
from opwright.plan.pairs.masks import Mask, Masks
from opwright.plan.pairs.online_softmax import Factors
from opwright.plan.pairs.pieces import PairSlicer, rearranged, rows_last
from opwright.plan.pairs.region import PairRegion
from opwright.plan.sweeps.assembly import Array, Assembly, Body, Write, Writes, as_constants, is_worth_fixing
from opwright.plan.sweeps.footprint import Footprint
from opwright.plan.sweeps.labels import Label
from opwright.plan.sweeps.operands import Arrangement, Reading, as_it_is, moved_last
from opwright.plan.sweeps.pieces import Span, Window, origin_of, shape_in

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
        self._shared, self._serial = region.shared, region.serial
        self._target, blocking = footprint.target, blocking_for(region, footprint.program, footprint.target)
        self._online, self._kept = blocking.online, blocking.strips
        self._height, self._groups = blocking.height, blocking.groups
        self._roots = [[*region.passes[0], *chain(*self._online)], *region.passes[1 + len(self._online) :]]
        self._row_block = (index(_ROW) - 1) * self._groups + (ZERO if self._groups is ONE else index(_GROUP) - 1)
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
        count = blocks if self._groups is ONE else (blocks - _GROUP) // self._groups + 1
        each = Writes([*starts, *self._transposed.values()]), *passes, Writes(ends)
        body: Body = [
            Trips(_ROW, ONE if self._groups is blocks else count, each, is_entered=self._target.runs_in_lockstep)
        ]
        for label in self._serial:
            body = [Trips(self._members[label], label.extent, tuple(body), is_entered=True)]
        body = [Writes(list(map(self._cleared, self._shared))), *body]

        grid = [(counter, label.extent) for label, counter in self._members.items() if label not in self._serial]
        grid += [(_GROUP, self._groups)] * (self._groups is not ONE)
        labelled = [label.extent for label in (rows, region.columns, *region.batches)]
        looped = dict.fromkeys(
            axis.extent for t in (*region.products, *region.roots) for load in t.loads for axis in load.axes
        )
        extents = sorted(
            (n for n in looped if n not in labelled and is_worth_fixing(n, self._sizes)), key=lambda n: n.digest
        )
        fixed = as_constants(extents, labelled, self._sizes)
        underflows = any(operands_of(node, exp) for t in region.pairs for node in local_nodes(t.children[-1:]))
        results = self._assembly.sweep(
            body, list(self._results.values()), tuple(grid), fixed, self._computed(), underflows, region.has_ties
        )
        return {root: self._combined(root, result) for root, result in zip(self._results, results, strict=True)}

    def _passes(self, own: dict[Definition, Array]) -> list[Writes | Trips[Writes]]:
        region, columns = self._region, ceil_div(self._region.columns.extent, BLOCK)
        table = self._table()
        known: dict[Definition, Definition] = {}
        found: list[Writes | Trips[Writes]] = []
        for roots, kept in zip(self._roots, self._kept, strict=True):
            strips = {tensor: self._strip(tensor) for tensor in kept}
            partial_block, full_block = (self._block(roots, strips, own, known, is_full) for is_full in (False, True))
            body: Body = partial_block
            if table is not None:
                variants = [(BlockClass.PARTIAL, partial_block), (BlockClass.FULL, full_block)]
                if partial_block[0].pieces == full_block[0].pieces or self._target.runs_in_lockstep:
                    variants = [(BlockClass.PARTIAL | BlockClass.FULL, partial_block)]
                when = partial(When, Counter("when"), ONE, is_exhaustive=not self._removals)
                body = [when(tuple(writes), *table, int(kind)) for kind, writes in variants]
            found.append(Trips(_COLUMN, columns, tuple(body), is_entered=True))
            known.update((root, own[root]) for root in roots if root in own)
            if roots is self._roots[0]:
                found += (self._completed(sums, own, known) for sums in self._online)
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
    ) -> list[Writes]:
        """A full block has no pair that a mask removes, or that the block before it has."""
        spans = {label: replace(span, overlap=ZERO) if is_full else span for label, span in self._spans.items()}
        assumed = partial(self._masks.when_none_removes, masks=self._used if is_full else [])
        slicer = PairSlicer(
            self._region,
            spans,
            known,
            self._array_for,
            assumed,
            self._transposed if self._target.has_simd_registers else None,
        )
        sums = {root: factors for sums in self._online for root, factors in sums.items() if root in roots}
        tops = {
            top: Define(own[top].shape, MAX.combine(own[top].element, slicer.piece(top).element))
            for top in filter(None, (factors.top for factors in sums.values()))
        }
        # The sums read the old maxima, so the new ones take their place afterwards.
        raised = {top: Array(own[top], True, piece.shape, piece.dtype) for top, piece in tops.items()}
        writes: list[Write] = [(tops[top], array, _zeros(array.shape)) for top, array in raised.items()]
        for root in (root for root in roots if root not in tops):
            if root in sums:  # no sooner, since a factor may itself be one of the roots before it
                self._stand_in(sums[root], tops, slicer)
            piece, combine = slicer.piece(root), _reducer(root).combine
            if root in sums and (top := sums[root].top):
                scale = self._spread(
                    top, Define(own[top].shape, exp(own[top].element - zero_if_infinite(tops[top].element))), root
                )
                summed = Define(piece.shape, own[root].element * scale.body + piece.element)
                writes.append((summed, own[root], _zeros(piece.shape)))
            elif root in own:
                writes.append(
                    (Define(piece.shape, combine(own[root].element, piece.element)), own[root], _zeros(piece.shape))
                )
            else:
                writes.append(self._added(root, piece, slicer.window(root)))
        for tensor, place in strips.items():
            slicer.piece(tensor)
            writes.append((slicer.in_memory[tensor], *place))
        return [Writes(writes, slicer.sizes), Writes([(new, own[t], _zeros(new.shape)) for t, new in raised.items()])]

    def _stand_in(self, factors: Factors, tops: Mapping[Definition, Define], slicer: PairSlicer) -> None:
        """The running maximum takes the place of the shift, and 0 or 1 that of each other late value."""
        assert factors.shift and factors.top
        shift = Define(tops[factors.top].shape, zero_if_infinite(tops[factors.top].element))
        slicer.assume(factors.shift, self._spread(factors.top, shift, factors.shift))
        for tensor in (*factors.less, *factors.times, *factors.over):
            slicer.assume(tensor, Define(self._shape(tensor), const(tensor not in factors.less, tensor.dtype)))

    def _completed(
        self,
        sums: Mapping[Definition, Factors],
        own: Mapping[Definition, Array],
        known: Mapping[Definition, Definition],
    ) -> Writes:
        """Online sums take the factors that they were computed without."""
        slicer = PairSlicer(self._region, self._spans, known, self._array_for, lambda tensor: {}, None)
        writes: list[Write] = []
        for root, factors in sums.items():

            def late(tensor: Definition | None, root: Definition = root) -> Expr:
                assert tensor is not None
                return self._spread(tensor, slicer.piece(tensor), root).body

            # From the maximum itself: a row of -inf has sums of 0, whose scale must not overflow however low the shift.
            scale = exp(reduce(sub, map(late, (factors.top, factors.shift, *factors.less))))
            scale = reduce(mul, map(late, factors.times), scale)
            scale = reduce(div, map(late, factors.over), scale)
            writes.append((Define(own[root].shape, own[root].element * scale), own[root], _zeros(own[root].shape)))
        return Writes(writes)

    def _spread(self, tensor: Definition, piece: Definition, like: Definition) -> Define:
        """The piece of a tensor that has one value for each row, in the shape of another's piece."""
        dims, shape = self._region.rows.dims, self._shape(like)
        row = index(axes_of(shape)[dims[like]])
        return Define(shape, piece.at(with_extent(_zeros(piece.shape), dims[tensor], row)))

    def _added(self, root: Definition, piece: Definition, window: Window) -> Write:
        arrangement, group = self._arrangement(root, piece.shape), self._group(root)
        piece, window = rearranged(piece, arrangement), arrangement.place(window)
        array, origin, shape = self._results[root], (*group, *origin_of(window)), (*[ONE] * len(group), *piece.shape)
        old = array.part(origin, shape)

        def element(i: Shape) -> Expr:
            own, is_new = i[len(group) :], TRUE
            for position, span in zip(own, window, strict=True):
                is_new &= NotNegative.build(position - span.overlap) if span else TRUE
            before, new = (cast(x, root.dtype.compute) for x in (old.at(i), piece.at(own)))
            return cast(select(is_new, _reducer(root).combine(before, new), before), root.dtype)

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
        whole = define_reduction(_reducer(root), arrangement.shape, groups, lambda i, group: result.at((*group, *i)))
        return arrangement.view_of(whole, root.shape)

    def _table(self) -> tuple[Array, Shape] | None:
        """Of the blocks' classes, and the place of the current block in it."""
        region, axes = self._region, self._masks.axes
        has_edges = self._target.has_simd_registers and any(span.overlap is not ZERO for span in self._spans.values())
        if not self._removals and not has_edges:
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

    def _computed(self) -> Iterator[Definition]:
        """The pairs and the roots, once for each pass that computes them."""
        strips: set[Definition] = set()
        for roots, kept in zip(self._roots, self._kept, strict=True):
            yield from (tensor for tensor in self._region.read_by(roots, strips) if tensor not in strips)
            strips.update(kept)

    def _strip(self, tensor: Definition) -> tuple[Array, Shape]:
        """One block after another, and the place of the current one."""
        region, shape = self._region, self._shape(tensor)
        arrangement, dim = rows_last(tensor, shape, region), region.columns.dims[tensor]
        whole = arrangement.place(with_extent(shape, dim, ceil_div(region.columns.extent, BLOCK) * BLOCK))
        origin = arrangement.place(with_extent(_zeros(shape), dim, (index(_COLUMN) - 1) * BLOCK))
        return Array(tensor, True, whole, tensor.dtype), origin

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
        return (index(_GROUP) - 1,) if self._groups is not ONE and root in self._shared else ()

    def _result_array(self, root: Definition) -> Array:
        return Array(
            root,
            False,
            (*[self._groups] * len(self._group(root)), *self._arrangement(root, root.shape).shape),
            root.dtype,
        )

    def _array_for(self, tensor: Definition, reading: Reading) -> Definition | None:
        footprint = self._footprint
        if isinstance(tensor, Define) and tensor not in self._region.earlier:
            is_worth_it = (tensor in footprint.stored and not isinstance(narrowest(tensor.body), Load)) or (
                cost_of_element(tensor) >= COSTLY and bool(tensor.loads)
            )
            if not is_worth_it or not self._sizes.at_least(footprint.program.memory.allowance, tensor.numel):
                return None
        return self._assembly.operand(tensor)


def _zeros(shape: Shape) -> Shape:
    return (ZERO,) * len(shape)


def _reducer(root: Definition) -> Reducer:
    return root.body.reducer if isinstance(root, Define) and isinstance(root.body, Reduce) else SUM


def _identity(root: Definition, shape: Shape) -> Definition:
    return Define(shape, _reducer(root).identity(root.dtype))
