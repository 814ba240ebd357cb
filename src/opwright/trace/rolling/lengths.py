"""Writing the length of a loop as the size that it came from, so that all lengths give one program.

A loop over `range(n)` has fixed `n` at its value. An int and an index with the same value are then interchangeable,
so a wrong guess here costs a compile, and never a wrong result.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from opwright.ir.index import Index
from opwright.ir.node import postorder
from opwright.trace.context import TraceContext
from opwright.trace.rolling.calls import FEWEST_STEPS, PEELED, Call, Draws, Length, Periodic, is_fresh
from opwright.trace.rolling.replay import Loop
from opwright.trace.rolling.subscripts import is_subscript


class Lengths:
    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self._strides: dict[int, set[int]] = {}  # by the length of a loop, how far its subscripts move at a step
        self._starts: dict[int, set[int]] = {}  # and where those start that move by one
        self._known: dict[int, Index] = {}

    def note(self, count: int, strides: Iterable[int], starts: Iterable[Any] = ()) -> None:
        self._strides.setdefault(count, {1}).update(map(abs, strides))
        self._starts.setdefault(count, set()).update(start for start in starts if isinstance(start, int))

    def symbolic(self, roots: Sequence[Call]) -> dict[Call, Call]:
        """Each call under `roots`, with sizes for the ints that are near them."""
        self._find_sizes()
        new: dict[Call, Call] = {}
        for call in postorder(roots, lambda call: call.operands):
            operands = tuple(map(new.__getitem__, call.operands))
            is_index, is_loop = is_subscript(call), isinstance(call.form.function, Loop)
            numbers = tuple(self._number(n, is_index or (is_loop and isinstance(n, Index))) for n in call.numbers)
            is_kept = is_fresh(call.form) or (operands, numbers) == (call.operands, call.numbers)
            new[call] = call if is_kept else Call(call.form, operands, numbers, call.kind)
        return new

    def _find_sizes(self) -> None:
        context = self._context
        values = set(context.fixed_sizes().values())
        for count, strides in self._strides.items():
            options = [(abs(value / k - count), k, value) for value in values for k in strides if value >= count - 1]
            distance, stride, value = min(options, default=(count, 1, 1))
            if distance <= PEELED and value >= FEWEST_STEPS - PEELED:
                size = self._known[value] = self._known.get(value) or context.size_fixed_at(value)
                if stride > 1:
                    self._known[value // stride] = context.floor_div(size, stride)
            elif ends := values & {start + count for start in self._starts[count] if start > 0}:  # `range(delay, n)`
                size = self._known[max(ends)] = self._known.get(max(ends)) or context.size_fixed_at(max(ends))
                self._known.setdefault(count, size + (count - max(ends)))

    def _of_period(self, number: Periodic) -> Any:
        period, times = number.period, round(number / number.period)
        if not times or period < FEWEST_STEPS or period not in self._context.fixed_sizes().values():
            return number
        return self._context.size_fixed_at(period) * times + (number - period * times)

    def _number(self, number: Any, is_index: bool) -> Any:
        if isinstance(number, Periodic) and self._strides:
            return self._of_period(number)
        if isinstance(number, Index) and is_index:  # as `n - 1 - t` is at the last step
            offset = dict(number.terms).get((), 0)
            return number - offset + self._number(offset, is_index)
        if not isinstance(number, int) or abs(number) < FEWEST_STEPS - PEELED or not self._known:
            return number
        if number < 0:  # an index from the end
            opposite = self._number(type(number)(-number), is_index)
            return -opposite if isinstance(opposite, Index) else number
        if isinstance(number, Draws):
            value = max(self._known)
            times = round(number / value)
            return self._known[value] * times + (number - value * times) if times else number
        value = min(self._known, key=lambda value: abs(value - number))
        is_near = abs(value - number) <= (PEELED if isinstance(number, Length) else 2 if is_index else -1)
        return self._known[value] + (number - value) if is_near else number
