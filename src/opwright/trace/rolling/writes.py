"""Store-to-load forwarding, for a tensor that is filled cell by cell.

    out[t] = y; z = out[t]        z = y
    out[0] = a; out[1] = b; ...   out[0:n] = stack([a, b, ...])

A write is put off until something reads the tensor in another way. A loop then carries cells, and not the whole tensor.
That fails where a step reads a cell from long ago, as in a delay line. The writes to such a tensor are then kept.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from opwright.ir.dtypes import DType
from opwright.ir.index import Index, Shape
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.indexing.subscripts import with_item
from opwright.trace.rolling.calls import FEWEST_STEPS, Call, Kind, Length
from opwright.trace.rolling.joins import CAT, STACK
from opwright.trace.rolling.recorder import Likeness, Recorder
from opwright.trace.rolling.repetitions import MOST_CARRIES
from opwright.trace.rolling.subscripts import GET_ITEM, WITH_ITEM, as_subscript, is_write, spelled_out
from opwright.trace.value import Number, Value, replaced

_WHOLE = slice(None)


class Span(NamedTuple):
    start: int
    stop: int


class Open(NamedTuple):
    """Any other slice, which all the cells of a tensor must share."""

    start: Any
    stop: Any
    step: Any


Cell = tuple[int | Span | Open | range, ...]  # by dimension. A range is of ints whose cells have been merged.
_ALL = Open(None, None, None)


@dataclass(eq=False)
class _Buffer:
    """A tensor with writes that are put off. Its cells have one layout, so any two are equal or disjoint."""

    base: Call
    layout: Hashable
    kind: Kind  # of a cell
    writes: list[Call] = field(default_factory=list)
    cells: dict[Cell, Call] = field(default_factory=dict)
    times: dict[Cell, int] = field(default_factory=dict)  # how many writes came before each cell's last
    lag: int = 0  # the most writes that have come between a cell's own and a read of it, counting its own
    lag_at_last_write: int = 0


class Forwarder:
    def __init__(self, recorder: Recorder, kept: Collection[Call] = ()) -> None:
        """The writes that are `kept` stay as they are."""
        self.new: dict[Call, Call] = {}
        self._kept = kept
        self._recorder, self._likeness = recorder, Likeness(recorder.context)
        self._tape: list[Call] = []
        self._buffers: dict[Call, _Buffer] = {}  # by each write that is not on the new tape
        self._written: dict[Call, _Buffer] = {}  # by each write on the old tape that was put off
        self._done: dict[Call, Call] = {}  # for such a write, a call with its value that is

    def rewritten(self, tape: Sequence[Call], roots: Sequence[Call]) -> list[Call] | None:
        """None if there are few writes."""
        forms = Counter(call.form for call in tape)
        if sum(count for form, count in forms.items() if is_write(form.function)) < FEWEST_STEPS:
            return None
        new = self.new
        for old in tape:
            call = old.with_operands([self._latest(new.get(operand, operand)) for operand in old.operands])
            found = None
            if is_write(call.form.function):
                found = None if old in self._kept else self._put_off(call)
                if found is not None:
                    self._written[old] = self._buffers[found]
            elif call.operands and call.operands[0] in self._buffers and (read := as_subscript(call)):
                found = self._read(read.tensor, read.key, call)
            new[old] = found or self._emitted(call)
        new |= {root: self._ready(new.get(root, root)) for root in roots}
        return self._tape

    def read_back(self) -> set[Call]:
        """The writes, on the old tape, to each tensor of which a cell was forwarded."""
        return {old for old, buffer in self._written.items() if buffer.lag}

    def delayed(self) -> set[Call]:
        """Of those, the writes to delay lines. A table is none, since an outer loop carries its rows."""
        far = {buffer for buffer in self._written.values() if buffer.lag_at_last_write > MOST_CARRIES}
        lines = {buffer for buffer in far if sum(len(set(parts)) > 1 for parts in zip(*buffer.cells, strict=True)) == 1}
        return {old for old, buffer in self._written.items() if buffer in lines}

    def _latest(self, call: Call) -> Call:
        return self._done.get(call, call)

    def _emitted(self, call: Call) -> Call:
        self._tape.append(call.with_operands(list(map(self._ready, call.operands))))
        return self._tape[-1]

    def _open(self, tensor: Call) -> _Buffer | None:
        buffer = self._buffers.get(tensor)
        return buffer if buffer and buffer.writes[-1] is tensor and tensor not in self._done else None

    def _put_off(self, call: Call) -> Call | None:
        write = as_subscript(call)
        if write is None or None in write.key or (cell := self._cell(write.tensor.kind, write.key)) is None:
            return None
        if all(isinstance(part, Open) for part in cell):
            return None
        buffer, value = self._open(write.tensor), write.value
        if buffer is None or buffer.layout != _layout(cell):
            base = self._ready(write.tensor)
            buffer = _Buffer(base, _layout(cell), self._recorder.call([], GET_ITEM, base, write.key).kind)
            if buffer.kind.hints == base.kind.hints:
                return None
        if not isinstance(value, Call) or self._likeness.of_kind(value.kind) != self._likeness.of_kind(buffer.kind):
            given = self._ready(value) if isinstance(value, Call) else value
            value = self._recorder.call(self._tape, _fitted, given, buffer.kind.shape, buffer.kind.dtype)
        buffer.times[cell], buffer.lag_at_last_write = len(buffer.writes), buffer.lag
        buffer.writes.append(call)
        buffer.cells[cell], self._buffers[call] = value, buffer
        return call

    def _read(self, tensor: Call, key: tuple[Any, ...], call: Call | None = None) -> Call | None:
        """`call` is one that reads it, if there is one already. None if that is still the way to."""
        buffer, parts = self._open(tensor), self._cell(tensor.kind, key)
        if buffer is not None and parts is not None:
            layout = next(iter(buffer.cells))
            cell = tuple(_ALL if like == _ALL else part for part, like in zip(parts, layout, strict=True))
            if _layout(cell) == buffer.layout and (value := buffer.cells.get(cell)) is not None:
                buffer.lag = max(buffer.lag, len(buffer.writes) - buffer.times[cell])
                rest, value = _within(cell, spelled_out(key, len(cell))), self._latest(value)
                return value if all(item == _WHOLE for item in rest) else self._read(value, rest)
            tensor = buffer.base if _layout(cell) == buffer.layout else tensor
        if call is None:
            return self._recorder.call(self._tape, GET_ITEM, self._ready(tensor), key)
        return self._emitted(call.with_operands([tensor]))

    def _cell(self, kind: Kind, key: tuple[Any, ...]) -> Cell | None:
        context = self._recorder.context
        items = [item for item in spelled_out(key, len(kind.shape)) if item is not None]
        parts: list[int | Span | Open] = []
        for item, extent, hint in zip(items, kind.shape, kind.hints, strict=True):
            if isinstance(item, int | Index):
                context.fix_all([item] if isinstance(item, Index) else [])
                position = context.hint(item)
                parts.append(position if position >= 0 else position + context.fix(extent))
            elif item.step is None and item.start is not None and item.stop is not None:
                start, stop = context.static(item.start), context.static(item.stop)
                if not 0 <= start < stop <= hint:  # the lowering has guarded that
                    return None
                parts.append(Span(start, stop))
            else:
                parts.append(Open(item.start, item.stop, item.step))
        return tuple(parts)

    def _ready(self, call: Call) -> Call:
        """The value on the new tape, after any writes to it that were put off."""
        if (buffer := self._buffers.get(call)) is None or call in self._done:
            return self._latest(call)
        if buffer.writes[-1] is call and len(buffer.writes) >= FEWEST_STEPS:
            tensor, cells = buffer.base, [(cell, self._ready(value)) for cell, value in buffer.cells.items()]
            while len(fewer := self._merged(cells)) < len(cells):
                cells = fewer
            for cell, value in cells:
                tensor = self._recorder.call(self._tape, WITH_ITEM, tensor, tuple(map(_as_key, cell)), value)
            self._done[call] = tensor
            return tensor
        for write in buffer.writes[: buffer.writes.index(call) + 1]:
            if write not in self._done:
                emitted = self._emitted(write)
                self._done[write] = emitted
                if emitted is write:
                    del self._buffers[write]
        return self._done[call]

    def _merged(self, cells: list[tuple[Cell, Call]]) -> list[tuple[Cell, Call]]:
        """Those that were written one after another along a dimension become one."""
        moves = [*(_move(a, b) for (a, _), (b, _) in pairwise(cells)), None, None]
        merged, at = [], 0
        while at < len(cells):
            move, stop = moves[at], at + 1
            if move is not None and (moves[at + 1] == move or moves[at + 1] != moves[at + 2] or not moves[at + 1]):
                while moves[stop - 1] == move:
                    stop += 1
            merged.append(self._joined(cells[at:stop], *move) if move and stop > at + 1 else cells[at])
            at = stop
        return merged

    def _joined(self, run: list[tuple[Cell, Call]], dim: int, distance: int) -> tuple[Cell, Call]:
        run = run[:: 1 if distance > 0 else -1]
        cell, values = run[0][0], [value for _, value in run]
        first: Any
        last: Any
        first, last = cell[dim], run[-1][0][dim]
        part = range(first, last + 1, abs(distance)) if isinstance(first, int) else Span(first.start, last.stop)
        join, along = STACK if isinstance(first, int) else CAT, sum(not isinstance(each, int) for each in cell[:dim])
        return replaced(cell, dim, part), self._recorder.call(self._tape, join, values, along)


def _within(cell: Cell, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """What a key that lies in a cell takes from that cell's value."""
    parts, rest = iter(cell), []
    for item in key:
        if item is None or (part := next(parts)) == _ALL:
            rest.append(item)
        elif not isinstance(part, int):
            rest.append(_WHOLE)
    return tuple(rest)


def _layout(cell: Cell) -> Hashable:
    def of_part(part: Any) -> Hashable:
        if isinstance(part, Span):
            return part.stop - part.start, part.start % (part.stop - part.start)
        return int if isinstance(part, int) else part

    return tuple(map(of_part, cell))


def _move(cell: Cell, after: Cell) -> tuple[int, int] | None:
    """The one dimension along which the second follows the first, and how far."""
    match [(dim, a, b) for dim, (a, b) in enumerate(zip(cell, after, strict=True)) if a != b]:
        case [(dim, int(a), int(b))]:
            return dim, b - a
        case [(dim, Span() as a, Span() as b)] if a.stop == b.start or a.start == b.stop:
            return dim, 1 if a.stop == b.start else -1
    return None


def _as_key(part: int | Span | Open | range) -> Any:
    if isinstance(part, Span | range):
        return slice(Length(part.start), Length(part.stop), getattr(part, "step", None))
    return Length(part) if isinstance(part, int) else slice(*part)


def _fitted(context: TraceContext, value: Value | Number, shape: Shape, dtype: DType) -> Value:
    return with_item(filled(context, shape, 0, dtype), ..., value)
