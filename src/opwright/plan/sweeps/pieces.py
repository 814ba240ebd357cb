"""Pieces of definitions: their elements at one step, for one block of lanes. A piece keeps its definition's rank."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from opwright.ir.definitions import (
    Define,
    Definition,
    Load,
    Scan,
    Scatter,
    define,
    domain_of,
    is_local,
    reads_data,
)
from opwright.ir.expressions import TRUE, Expr, NotNegative, operands_of
from opwright.ir.index import ONE, ZERO, Axis, Index, N, Shape, axes_of, index, substitute
from opwright.ir.node import Node, Steps, rewrite, run_steps
from opwright.ir.primitives import where
from opwright.ir.recurrences import Recurrence, RecurrenceResult, State
from opwright.ir.reductions import Reduce
from opwright.plan.sweeps.labels import Label, exact_axis
from opwright.plan.sweeps.operands import Reading


@dataclass(frozen=True)
class Span:
    """A range of a dimension. The last block of lanes is moved back to be whole, and then `overlaps` the one before."""

    start: Index
    extent: Index
    overlap: Index = ZERO


Window = tuple[Span | None, ...]  # for each dimension, where it is not taken whole


def shape_in(window: Window, shape: Shape) -> Shape:
    return tuple(span.extent if span else extent for span, extent in zip(window, shape, strict=True))


def origin_of(window: Window) -> Shape:
    return tuple(span.start if span else ZERO for span in window)


class Slicer:
    """What is computed from the states takes the `spans` of its labels. Anything else takes the part that is read.

    `array_for` gives the array that holds a definition, if the sweep does not compute it.
    """

    def __init__(
        self,
        time: Label,
        spans: Mapping[Label, Span],
        states: Mapping[Definition, Definition],
        array_for: Callable[[Definition, Reading], Definition | None],
    ) -> None:
        self._time, self._spans, self._array_for = time, spans, array_for
        self._pieces: dict[tuple[Definition, Window], Definition] = {(t, self.window(t)): p for t, p in states.items()}
        self._step = spans[time].start if time in spans else None

    @property
    def sizes(self) -> list[Index]:
        """Of the pieces that differ from step to step."""
        return [piece.numel for (_, window), piece in self._pieces.items() if any(map(self._varies, window))]

    def window(self, tensor: Definition) -> Window:
        found = {label.dims[tensor]: span for label, span in self._spans.items() if tensor in label.dims}
        return tuple(map(found.get, range(len(tensor.shape))))

    def piece(self, tensor: Definition, window: Window | None = None) -> Definition:
        return run_steps(self._piece(tensor, window or self.window(tensor)))

    def assume(self, tensor: Definition, piece: Definition) -> None:
        """What is sliced from now on reads this in place of the tensor's own piece."""
        self._pieces[tensor, self.window(tensor)] = piece

    def _is_stepped(self, tensor: Definition) -> bool:
        return self._step is not None and (tensor in self._time.dims or tensor in self._time.axes)

    def _piece(self, tensor: Definition, window: Window) -> Steps[Definition]:
        if (tensor, window) not in self._pieces:
            shape = shape_in(window, tensor.shape)
            reading = Reading(time=next((dim for dim, span in enumerate(window) if self._varies(span)), None))
            if not self._is_stepped(tensor) and (array := self._array_for(tensor, reading)):
                origin = origin_of(window)
                piece = define(shape, lambda i: array.at(map(Index.__add__, origin, i)))
            elif isinstance(tensor, State):
                piece = State(tensor.number, shape, tensor.dtype, tensor.along)
            elif isinstance(tensor, RecurrenceResult):
                piece = type(tensor)((yield self._inner(tensor.recurrence)), *tensor.fields[1:])
            else:
                piece = yield self._computed(tensor, window, shape)
            self._pieces[tensor, window] = piece
        return self._pieces[tensor, window]

    def _inner(self, recurrence: Recurrence) -> Steps[Recurrence]:
        sides: list[list[Any]] = [[], [], []]
        for tensors in zip(recurrence.states, recurrence.nexts, recurrence.starts, strict=True):
            for side, tensor in zip(sides, tensors, strict=True):
                side.append((yield self._piece(tensor, self.window(tensors[0]))))
        states, nexts, starts = map(tuple, sides)
        return Recurrence(states, nexts, starts, recurrence.interval, recurrence.is_reversed)

    def _computed(self, tensor: Definition, window: Window, shape: Shape) -> Steps[Definition]:
        if self._is_stepped(tensor):
            spans = {label.axes[tensor]: span for label, span in self._spans.items() if tensor in label.axes}
        else:
            spans = {axis: span for axis, span in zip(axes_of(tensor.shape), window, strict=True) if span}
        own = {axis: index(axis.with_extent(span.extent)) for axis, span in spans.items()}
        point = {axis: span.start + own[axis] for axis, span in spans.items()}
        known = self._known_in(tensor)
        sources: dict[Node, tuple[Definition, Shape]] = {}
        for load in (load for load in tensor.loads if load not in known):
            sources[load] = yield self._source(tensor, load, spans)

        def from_piece(original: Node, node: Node) -> Node:
            if original not in sources or not isinstance(node, Load):
                return node
            piece, origin = sources[original]
            return piece.at(map(Index.__sub__, node.indices, origin), node.mask)

        def moved(part: N) -> N:
            return rewrite([part], from_piece, {**point, **known}, is_local)[part]

        match tensor:
            case Scatter():
                domain = tuple(spans[axis].extent if axis in spans else axis.extent for axis in domain_of(tensor))
                indices = tuple(map(Index.__sub__, map(moved, tensor.indices), origin_of(window)))
                start = yield self._piece(tensor.initial, window)
                return Scatter(start, tensor.reducer, domain, indices, moved(tensor.value), moved(tensor.mask))
            case Scan():
                return Scan(shape, tensor.along, moved(tensor.body), tensor.start)
            case Define(body=Reduce() as whole):
                term = moved(whole.body)
                for axis in (axis for axis in whole.over if axis in spans and spans[axis].overlap is not ZERO):
                    is_new = NotNegative.build(own[axis] - spans[axis].overlap)
                    identity, choice = whole.reducer.identity(term.dtype), operands_of(term, where)
                    term = (
                        where(choice[0] & is_new, *choice[1:])
                        if choice and choice[2] is identity
                        else where(is_new, term, identity)
                    )
                return Define(shape, Reduce.build(whole.reducer, tuple(own.get(a, a) for a in whole.over), term))
        assert isinstance(tensor, Define)
        return Define(shape, moved(tensor.body))

    def _known_in(self, tensor: Definition) -> Mapping[Node, Expr]:
        """The nodes of its expressions whose values are known in this piece."""
        return {}

    def _source(self, reader: Definition, load: Load, spans: Mapping[Axis, Span]) -> Steps[tuple[Definition, Shape]]:
        """What a load reads from, and where that starts in its source."""
        source = load.source
        if not self._is_stepped(source) and (array := self._array_for(source, self._reading(reader, load, spans))):
            return array, (ZERO,) * len(source.shape)
        window = self.window(source) if self._is_stepped(source) else window_read(load, spans)
        return (yield self._piece(source, window)), origin_of(window)

    def _reading(self, reader: Definition, load: Load, spans: Mapping[Axis, Span]) -> Reading:
        stepping = {axis for axis, span in spans.items() if self._varies(span)}
        if self._step is None or not load.axes.isdisjoint(stepping):
            dims = [dim for dim, position in enumerate(load.indices) if position.axes and position.axes <= stepping]
            return Reading(time=dims[0] if len(dims) == 1 else None)
        kept = [axis for axis in axes_of(reader.shape) if axis.extent is not ONE]
        is_weight = self._is_stepped(reader) and isinstance(reader, Define) and not load.axes <= set(kept)
        if not (kept and is_weight and kept[-1] not in spans and load.mask is TRUE):
            return Reading(is_invariant=True)
        dims = [
            dim
            for dim, pair in enumerate(zip(load.indices, load.source.shape, strict=True))
            if exact_axis(*pair) is kept[-1]
        ]
        return Reading(is_invariant=True, columns=dims[0] if len(dims) == 1 else None)

    def _varies(self, span: Span | None) -> bool:
        """From step to step."""
        if span is None or self._step is None:
            return False
        return not set(self._step.children).isdisjoint(span.start.children)


def window_read(load: Load, spans: Mapping[Axis, Span]) -> Window:
    """No piece of it leaves the source, whatever the load's mask."""

    def span_of(position: Index, extent: Index) -> Span | None:
        if isinstance(position.atom, Axis) and position.atom in spans and position.atom.extent is extent:
            return Span(spans[position.atom].start, spans[position.atom].extent)
        is_single = bool(position.axes) and all(axis in spans and spans[axis].extent is ONE for axis in position.axes)
        if is_single and load.mask is TRUE and not reads_data(position):
            return Span(substitute(position, {axis: spans[axis].start for axis in position.axes}), ONE)
        return None

    return tuple(map(span_of, load.indices, load.source.shape))
