"""Recurrences: states that go from each step of a loop over time to the next.

    state[t] = start        at the first step
    state[t] = next[t - 1]  at every other, where `next` is computed from the states

Time is a dimension of every tensor in the body, like any other, and the body reads a state only at its own step. So
once the states are known for all steps, the body is a set of ordinary definitions: it is then `opened`. Whatever else a
step yields is an ordinary definition too, computed from the `History` of the states.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from opwright.ir.definitions import Definition, GradientRule, Opaque, RuleResult
from opwright.ir.dtypes import DType
from opwright.ir.index import ONE, Index, Shape, ceil_div
from opwright.ir.node import Node, postorder, rewrite


class State(Definition):
    """In the body of a recurrence, a state as it enters each step.

    Time is the dimension `along`. Those before it are of the loops around this one, or a batch, so nested recurrences
    differ in it.
    """

    number: int
    shape: Shape
    dtype: DType
    along: int


class Recurrence(Node):
    """The steps go in stretches of `interval`, and `starts` has the states that enter each stretch.

    There is one stretch unless the recurrence is resumed from checkpoints. Stretches are counted from t = 0, even if
    the steps are taken from the last to the first.
    """

    states: tuple[State, ...]
    nexts: tuple[Definition, ...]
    starts: tuple[Definition, ...]
    interval: Index
    is_reversed: bool

    @property
    def along(self) -> int:
        return self.states[0].along

    @property
    def length(self) -> Index:
        return self.states[0].shape[self.along]

    @property
    def is_resumed(self) -> bool:
        return self.interval is not self.length

    @cached_property
    def inside(self) -> dict[Definition, None]:
        """The states and what the body computes from them, in order."""
        return dependents(self.nexts, self.states.__contains__)

    @cached_property
    def operands(self) -> tuple[Definition, ...]:
        """What the body reads that does not depend on the states, and the starts."""
        return tuple(dict.fromkeys([*_frontier(self.nexts, self.inside), *self.starts]))

    @property
    def histories(self) -> "tuple[History, ...]":
        return tuple(History(self, position) for position in range(len(self.states)))

    @property
    def finals(self) -> "tuple[Final, ...]":
        return tuple(Final(self, position) for position in range(len(self.states)))

    @cached_property
    def opened(self) -> tuple[Definition, ...]:
        """The `nexts`, computed from the histories."""
        return tuple(self._opening[tensor] for tensor in self.nexts)

    @cached_property
    def opened_inside(self) -> dict[Definition, Definition]:
        """Each definition of the opened body, with the one of `inside` that it stands for."""
        return {self._opening[tensor]: tensor for tensor in self.inside}

    @cached_property
    def _opening(self) -> dict[Any, Any]:
        kept = {tensor: tensor for tensor in self.operands}
        return rewrite(self.nexts, given={**kept, **dict(zip(self.states, self.histories, strict=True))})


class RecurrenceResult(Opaque):
    recurrence: Recurrence
    position: int

    @cached_property
    def sources(self) -> tuple[Definition, ...]:
        return self.recurrence.operands

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.recurrence.states[self.position].dtype

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return with_extent(self.recurrence.states[self.position].shape, self.recurrence.along, self._steps)

    @property
    def _steps(self) -> Index:
        return self.recurrence.length


class History(RecurrenceResult):
    """A state as it enters each step."""


class Final(RecurrenceResult):
    """A state as it leaves the step that is taken last. Its time dimension has one element."""

    @property
    def _steps(self) -> Index:
        return ONE


class Checkpoints(RecurrenceResult):
    """A state as it enters each stretch of `interval` steps."""

    recurrence: Recurrence
    position: int
    interval: Index

    @property
    def _steps(self) -> Index:
        return ceil_div(self.recurrence.length, self.interval)


def resuming(
    roots: Sequence[Definition], intervals: Mapping[Recurrence, Index], kept: Collection[Definition]
) -> list[Definition]:
    """`roots`, reading the histories of these recurrences from twins that are resumed from checkpoints.

    What is `kept` stays as it is, and a twin reads it in place of computing it again. Earlier recurrences come first.
    """
    given: dict[Any, Any] = {tensor: tensor for tensor in kept}
    for old, interval in intervals.items():
        starts = tuple(Checkpoints(old, position, interval) for position in range(len(old.states)))
        known = {own: opened for opened, own in old.opened_inside.items() if opened in kept and own not in old.states}
        operands = rewrite(old.operands, given=given)
        nexts = rewrite(old.nexts, given={**{tensor: operands[tensor] for tensor in old.operands}, **known})
        new = Recurrence(old.states, tuple(nexts[tensor] for tensor in old.nexts), starts, interval, old.is_reversed)
        given.update(zip((*old.histories, *old.finals), (*new.histories, *old.finals), strict=True))
    changed = rewrite(roots, given=given)
    return [changed[root] for root in roots]


def recurrences_in(definitions: Iterable[Definition]) -> list[Recurrence]:
    return list(dict.fromkeys(tensor.recurrence for tensor in definitions if isinstance(tensor, RecurrenceResult)))


def outermost(recurrences: Sequence[Recurrence]) -> list[Recurrence]:
    """Those that are not part of another's opened body."""
    nested = {inner for outer in recurrences for inner in recurrences_in(outer.opened_inside) if inner is not outer}
    return [recurrence for recurrence in recurrences if recurrence not in nested]


def with_extent(shape: Shape, dim: int, extent: Index) -> Shape:
    return (*shape[:dim], extent, *shape[dim + 1 :])


def parts_of(tensor: Definition) -> Sequence[Definition]:
    """Its sources, and what a gradient given by hand would read."""
    if not isinstance(tensor, RuleResult):
        return tensor.sources
    rule, gradients = tensor.rule, list(filter(None, tensor.rule.gradients))
    bound = bound_by(rule)
    read = (*gradients, *(source for part in bound for source in parts_of(part)))
    return (*rule.arguments, *rule.results, *(part for part in read if part not in bound))


@lru_cache(maxsize=256)
def bound_by(rule: GradientRule) -> dict[Definition, None]:
    """Its cotangents, and what its gradients compute from them. So may the gradients of the rules that they apply."""
    bound: dict[Definition, None] = dict.fromkeys(rule.cotangents)

    def operands(tensor: Definition) -> Sequence[Definition]:
        if tensor in rule.arguments or tensor in bound:
            return ()
        return (*tensor.rule.arguments, *tensor.rule.results) if isinstance(tensor, RuleResult) else tensor.sources

    def add(roots: Iterable[Definition]) -> None:
        for tensor in postorder(roots, operands):
            if any(operand in bound for operand in operands(tensor)):
                bound[tensor] = None
                if isinstance(tensor, RuleResult):
                    add(parts_of(tensor))

    add(filter(None, rule.gradients))
    return bound


def dependents(roots: Iterable[Definition], is_variable: Callable[[Definition], bool]) -> dict[Definition, None]:
    """The variables under `roots`, and the definitions that depend on them, in order."""
    found: dict[Definition, None] = {}
    for tensor in postorder(roots, parts_of):
        if is_variable(tensor) or any(part in found for part in parts_of(tensor)):
            found[tensor] = None
    return found


def with_values(roots: Sequence[Definition], values: Mapping[Any, Definition]) -> dict[Any, Any]:
    """Replaces free states. Another recurrence under `roots` may bind the same ones, and keeps them."""
    kept = _frontier(roots, dependents(roots, values.__contains__))
    return rewrite(roots, given={**{tensor: tensor for tensor in kept}, **values})


def _frontier(roots: Sequence[Definition], inside: Mapping[Definition, None]) -> list[Definition]:
    read = (*roots, *(part for tensor in inside for part in parts_of(tensor)))
    return [tensor for tensor in dict.fromkeys(read) if tensor not in inside]
