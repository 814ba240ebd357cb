"""Deciding things from the sizes of one call, while keeping track of which other calls they hold for."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from opwright.ir.index import Index, IndexLike, Size, index

T = TypeVar("T")
SizeValues = Mapping[Size, Any]
Guards = dict[tuple[bool, Index], bool]  # (equality?, index) -> whether it is 0, or at least 0


class Sizes:
    """Answers questions about sizes from `values`. Each answer becomes a guard."""

    def __init__(self, values: SizeValues) -> None:
        self.values = dict(values)
        self.guards: Guards = {}

    def hint(self, size: IndexLike) -> int:
        """The value in this call, unguarded: for messages, and for choices that any answer leaves correct."""
        return index(size).evaluate(self.values)

    def at_least(self, a: IndexLike, b: IndexLike) -> bool:
        return self._ask(False, index(a) - b)

    def equal(self, a: IndexLike, b: IndexLike) -> bool:
        return self._ask(True, index(a) - b)

    def fix(self, size: IndexLike) -> int:
        """The value in this call, which the result then holds for alone."""
        value = self.hint(size)
        self.equal(size, value)
        return value

    def hold_for(self, values: SizeValues) -> bool:
        return guards_hold(self.guards, values)

    def _ask(self, equality: bool, difference: Index) -> bool:
        answer = _answer(equality, difference, self.values)
        if difference.constant is None:
            self.guards[equality, difference] = answer
        return answer


class Specialisations(Generic[T]):
    """The results of one computation that asks about sizes, each kept for all the calls that it holds for."""

    def __init__(self, compute: Callable[[Sizes], T]) -> None:
        self._compute = compute
        self._results: list[tuple[Sizes, T]] = []

    def get(self, values: SizeValues) -> T:
        for sizes, result in self._results:
            if sizes.hold_for(values):
                return result
        sizes = Sizes(values)
        result = self._compute(sizes)
        self._results.append((sizes, result))
        return result


def guards_hold(guards: Guards, values: SizeValues) -> bool:
    return all(_answer(*question, values) == answer for question, answer in guards.items())


def _answer(equality: bool, difference: Index, values: SizeValues) -> bool:
    value = difference.evaluate(values)
    return bool(value == 0 if equality else value >= 0)
