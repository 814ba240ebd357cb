"""A region as a nest of loops around assignments.

    for each block of lanes:                    # one task
        for each stretch:
            for each step of the stretch: take the replayed recurrences' steps, and keep their states
            for each step of the stretch: take the step, and write its pieces of the results

A state has two places, which the steps read and write in turn, so that no step overwrites what it still has to read.
If each step changes only a slice of it, it has one place, and the slice is written there after the rest of the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from opwright.ir.definitions import (
    Define,
    Definition,
    define,
    define_reduction,
)
from opwright.ir.expressions import Lookup
from opwright.ir.index import ONE, ZERO, Index, Least, Shape, ceil_div, index
from opwright.ir.loops import Counter, LoopResult, Trips
from opwright.ir.recurrences import Checkpoints, Final, History, Recurrence, RecurrenceResult, with_extent
from opwright.ir.reductions import Reduce, Reducer
from opwright.plan.cost import cost_of_element
from opwright.plan.layout import Orders
from opwright.plan.sweeps.assembly import Array, Assembly, Body, Write, Writes, as_constants, is_worth_fixing
from opwright.plan.sweeps.blocks import choose_blocks
from opwright.plan.sweeps.footprint import Footprint
from opwright.plan.sweeps.labels import Label, lane_labels
from opwright.plan.sweeps.operands import Arrangement, Reading, arrangement_for, as_it_is
from opwright.plan.sweeps.pieces import Slicer, Span, Window, origin_of, shape_in
from opwright.plan.sweeps.region import Region
from opwright.plan.sweeps.slices import changed_slice

R = TypeVar("R", bound=RecurrenceResult)


@dataclass(frozen=True)
class _Turns:
    """An array with a state at several steps: the last two, or those of a stretch."""

    array: Array
    dim: int
    first: Index | None = None  # of the stretch

    def origin(self, step: Index) -> Shape:
        place = step % self.array.shape[self.dim] if self.first is None else step - self.first
        return with_extent((ZERO,) * len(self.array.shape), self.dim, place)

    def at(self, step: Index) -> Definition:
        return self.array.part(self.origin(step), with_extent(self.array.shape, self.dim, ONE))

    def set(self, step: Index, piece: Definition) -> Write:
        return piece, self.array, self.origin(step)


def swept(region: Region, footprint: Footprint, orders: Orders) -> dict[Definition, Definition]:
    """For each of the region's results, the definition that takes it from a sweep."""
    return _NestBuilder(region, footprint, orders).build()


class _NestBuilder:
    def __init__(self, region: Region, footprint: Footprint, orders: Orders) -> None:
        self._region, self._footprint, self._sizes = region, footprint, footprint.sizes
        self._main = main = region.recurrence
        checkpoints = [result.interval for result in self._own(Checkpoints)]
        resumed = [own.interval for own in (main, *region.replays) if own.is_resumed]
        self._interval = next(iter([*checkpoints, *resumed]), None)
        nexts = {h: n for own in (*region.replays, main) for h, n in zip(own.histories, own.opened, strict=True)}
        self._slices = {h: found for h in main.histories if (found := changed_slice(h, nexts[h]))}
        labels = lane_labels(region.time, nexts, nexts)  # type: ignore[arg-type]
        labels = [label for label in labels if all(label.dims.get(h) != s.dim for h, s in self._slices.items())]
        stretch = self._sizes.hint(self._interval or 1)
        self._blocks = choose_blocks(region, labels, stretch, self._sizes, footprint.target)
        self._counters = {label: Counter(f"block{main.along}_{n}") for n, label in enumerate(self._blocks or ())}
        self._lanes = {label: self._span(label, size) for label, size in (self._blocks or {}).items()}
        self._counts = {label: ceil_div(label.extent, span.extent) for label, span in self._lanes.items()}
        self._orders = orders
        self._in_panels: list[Index] = []  # the widths of the weights that are packed
        self._assembly = Assembly(self._sizes)
        self._whole = Slicer(region.time, self._lanes, {}, self._array_for)  # it computes nothing from the states
        self._results = {tensor: self._result_array(tensor) for tensor in region.results}

    def build(self) -> dict[Definition, Definition]:
        main, time, length = self._main, self._region.time, self._main.length
        first_step, past_last = (length - 1, -ONE) if main.is_reversed else (ZERO, length)
        states = [self._turns(history, main.along, 1 if history in self._slices else 2) for history in main.histories]
        sums = {t: self._sum(t) for t in self._results if time.is_reduced_by(t)}
        before, after = Writes(), Writes()
        for tensor, turns in sums.items():
            start = _reducer(tensor).identity(tensor.dtype)
            before.pieces.append(turns.set(first_step, Define(turns.at(ZERO).shape, start)))
            total = turns.at(past_last)
            after.pieces.append(self._result(tensor, define(total.shape[1:], lambda i, t=total: t.at((ZERO, *i)))))  # type: ignore[misc]
        after.pieces += [self._result(final, states[final.position].at(past_last), ZERO) for final in self._own(Final)]
        if not main.is_resumed:
            before.pieces += self._started(main, states, first_step, ZERO)
        if self._interval is None:
            steps = self._steps(states, sums, {}, ZERO, length)
        else:
            steps = self._stretches(states, sums, self._interval)
        return self._results_of([before, steps, after])

    def _stretches(self, states: list[_Turns], sums: dict[Definition, _Turns], interval: Index) -> Trips[Writes]:
        main, counter = self._main, Counter(f"stretch{self._main.along}")
        count = ceil_div(main.length, interval)
        stretch = count - counter if main.is_reversed else index(counter) - 1
        first = stretch * interval
        length = Least.build(interval, main.length - first)

        def entry(recurrence: Recurrence) -> Index:
            return first + length - 1 if recurrence.is_reversed else first

        resuming, saving = Writes(), Writes()
        if main.is_resumed:
            resuming.pieces += self._started(main, states, entry(main), stretch)
        for tensor in self._own(Checkpoints):
            saving.pieces.append(self._result(tensor, states[tensor.position].at(entry(main)), stretch))
        body: list[Writes | Trips[Writes]] = [resuming, saving]
        replayed: dict[Definition, _Turns] = {}
        for replay in self._region.replays:
            own = [self._turns(history, replay.along, interval, first) for history in replay.histories]
            resuming.pieces += self._started(replay, own, entry(replay), stretch)
            replayed.update(zip(replay.histories, own, strict=True))
            inner = Counter(f"step{replay.along}")
            step = first + length - inner if replay.is_reversed else first + inner - 1
            body.append(Trips(inner, length - 1, (self._step(replay, replayed, step)[0],)))
        return Trips(
            counter, count, (*body, self._steps(states, sums, replayed, first, length)), is_entered=count is not ZERO
        )

    def _steps(
        self,
        states: list[_Turns],
        sums: dict[Definition, _Turns],
        replayed: dict[Definition, _Turns],
        first: Index,
        length: Index,
    ) -> Trips[Writes]:
        main, counter = self._main, Counter(f"step{self._main.along}")
        step = first + length - counter if main.is_reversed else first + counter - 1
        writes, last, slicer = self._step(main, {**replayed, **dict(zip(main.histories, states, strict=True))}, step)
        for tensor in self._results:
            if tensor in sums:
                term, old = slicer.piece(tensor), sums[tensor].at(step)
                combine = _reducer(tensor).combine
                new = define(old.shape, lambda i, c=combine, a=old, b=term: c(a.at(i), b.at(i[1:])))  # type: ignore[misc]
                writes.pieces.append(sums[tensor].set(step + 1, new))
            elif tensor in self._region.time.dims:
                writes.pieces.append(self._result(tensor, slicer.piece(tensor), step))
        return Trips(counter, length, (Writes(writes.pieces, slicer.sizes), last), is_entered=length is not ZERO)

    def _step(
        self, recurrence: Recurrence, states: dict[Definition, _Turns], step: Index
    ) -> tuple[Writes, Writes, Slicer]:
        """The second writes are of slices, and come when the step has read all that it needs."""
        time = self._region.time
        entering = {history: turns.at(step) for history, turns in states.items()}
        slicer = Slicer(time, {**self._lanes, time: Span(step, ONE)}, entering, self._array_for)
        following = step - 1 if recurrence.is_reversed else step + 1
        pieces: list[Write] = []
        last = Writes()
        for history, new in zip(recurrence.histories, recurrence.opened, strict=True):
            piece, turns = slicer.piece(new, slicer.window(history)), states[history]
            if (changed := self._slices.get(history)) is None:
                pieces.append(turns.set(following, piece))
                continue
            window = tuple(Span(step, ONE) if dim == recurrence.along else None for dim in range(len(piece.shape)))
            aside, update = _set_aside(piece, changed.dim, slicer.piece(changed.position, window), turns.array)
            pieces += aside
            last.pieces.append(update)
        return Writes(pieces, slicer.sizes), last, slicer

    def _started(self, recurrence: Recurrence, states: Sequence[_Turns], step: Index, stretch: Index) -> list[Write]:
        windows = (self._window(history, stretch) for history in recurrence.histories)
        pieces = map(self._whole.piece, recurrence.starts, windows)
        return [turns.set(step, piece) for turns, piece in zip(states, pieces, strict=True)]

    def _span(self, label: Label, size: int) -> Span:
        start = (index(self._counters[label]) - 1) * size
        if size == 1 or self._sizes.equal(label.extent % size, 0):
            return Span(start, index(size))
        moved = Least.build(label.extent - size, start)
        return Span(moved, index(size), start - moved)

    def _like(self, tensor: Definition) -> Definition:
        """The definition whose labels it has."""
        if isinstance(tensor, RecurrenceResult) and tensor.recurrence is self._main:
            return self._main.histories[tensor.position]
        return tensor

    def _own(self, kind: type[R]) -> list[R]:
        return [
            result for result in self._region.results if isinstance(result, kind) and result.recurrence is self._main
        ]

    def _window(self, tensor: Definition, step: Index | None = None) -> Window:
        window, dim = self._whole.window(self._like(tensor)), self._region.time.dims.get(self._like(tensor))
        return tuple(Span(step, ONE) if step and n == dim else span for n, span in enumerate(window))

    def _turns(self, history: History, along: int, count: Index | int = 2, first: Index | None = None) -> _Turns:
        shape = with_extent(shape_in(self._window(history), history.shape), along, index(count))
        return _Turns(Array(history, True, shape, history.dtype), along, first)

    def _sum(self, tensor: Definition) -> _Turns:
        return _Turns(Array(tensor, True, (index(2), *shape_in(self._window(tensor), tensor.shape)), tensor.dtype), 0)

    def _split_by(self, tensor: Definition) -> list[Label]:
        """A reduction over lanes leaves a partial result for each block."""
        return [label for label in self._lanes if label.is_reduced_by(tensor)]

    def _arrangement(self, result: Definition) -> Arrangement:
        """Time is never its innermost dimension."""
        reading = Reading(time=self._region.time.dims.get(result))
        found = arrangement_for(
            result.shape, tuple(range(len(result.shape))), reading, self._sizes, self._footprint.target
        )
        return found or as_it_is(result.shape)

    def _result_array(self, tensor: Definition) -> Array:
        counts = [self._counts[label] for label in self._split_by(tensor)]
        return Array(tensor, False, (*counts, *self._arrangement(tensor).shape), tensor.dtype)

    def _result(self, tensor: Definition, piece: Definition, step: Index | None = None) -> Write:
        blocks, arrangement = (
            [index(self._counters[label]) - 1 for label in self._split_by(tensor)],
            self._arrangement(tensor),
        )
        shape = (*[ONE] * len(blocks), *arrangement.place(piece.shape))
        arranged = define(shape, lambda i: piece.at(arrangement.original(i[len(blocks) :])))
        return arranged, self._results[tensor], (*blocks, *arrangement.place(origin_of(self._window(tensor, step))))

    def _array_for(self, tensor: Definition, reading: Reading) -> Definition | None:
        footprint = self._footprint
        fits = footprint.fits(tensor, self._main.length)
        if isinstance(tensor, Define) and tensor not in self._region.earlier:
            is_hoisted = reading.is_invariant and cost_of_element(tensor) > 0 and bool(tensor.loads)
            if not fits or not (is_hoisted or tensor in footprint.stored or reading.columns is not None):
                return None
        order = self._orders.of(tensor)
        if (
            not fits
            or footprint.target.is_inside_kernel
            or (arrangement := arrangement_for(tensor.shape, order, reading, self._sizes, footprint.target)) is None
        ):
            return self._assembly.operand(tensor)
        if reading.columns is not None and arrangement.shape[0] is not ONE:
            self._in_panels.append(tensor.shape[reading.columns])
        return arrangement.view_of(self._assembly.operand(arrangement.copy_of(tensor)), tensor.shape)

    def _results_of(self, body: Body) -> dict[Definition, Definition]:
        grid = tuple((self._counters[label], count) for label, count in self._counts.items())
        split = {label.extent for label in self._lanes}
        extents = dict.fromkeys(n for history in self._region.histories for n in history.shape if n not in split)
        others = [n for n in extents if n is not self._main.length and is_worth_fixing(n, self._sizes)]
        fixed = as_constants([*others, *self._in_panels], [self._main.length], self._sizes)
        computed = [tensor for tensor in self._region.time.tensors if isinstance(tensor, Define)]
        results = self._assembly.sweep(
            body, list(self._results.values()), None if self._blocks is None else grid, fixed, computed
        )
        return {tensor: self._combined(tensor, result) for tensor, result in zip(self._results, results, strict=True)}

    def _combined(self, tensor: Definition, result: LoopResult) -> Definition:
        counts, arrangement = result.shape[: len(self._split_by(tensor))], self._arrangement(tensor)
        if not counts:
            return arrangement.view_of(result, tensor.shape)
        shape = arrangement.shape
        total = define_reduction(_reducer(tensor), shape, counts, lambda i, blocks: result.at((*blocks, *i)))
        return arrangement.view_of(total, tensor.shape)


def _set_aside(new: Definition, dim: int, position: Definition, state: Array) -> tuple[list[Write], Write]:
    """The writes that keep a slice of the new state and its position, and the one that puts it in its place."""
    zeros = (ZERO,) * len(new.shape)

    def along(indices: Shape, held: Definition) -> Shape:
        return with_extent(indices, dim, Lookup.build(held.at(zeros)))

    part = define(with_extent(new.shape, dim, ONE), lambda i: new.at(along(i, position)))
    kept = Array(state, True, part.shape, part.dtype)
    place = Array(kept, True, position.shape, position.dtype)
    return [(part, kept, zeros), (position, place, zeros)], (kept, state, along(zeros, place))


def _reducer(tensor: Definition) -> Reducer:
    assert isinstance(tensor, Define) and isinstance(tensor.body, Reduce)
    return tensor.body.reducer
