"""The loops that the planner makes: over chunks of rows, and over the steps of a recurrence."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from opwright.ir.definitions import Definition, Input, Opaque, Program, local_nodes
from opwright.ir.dtypes import DType
from opwright.ir.index import ONE, ZERO, Index, Least, Shape, Size, index
from opwright.ir.node import Node, replaced

S = TypeVar("S")

_FIRST, _LENGTH = Size("first_row"), Size("rows")  # a size is at least 1, so the first row is counted from 1
# A body knows its range by these.
START, LENGTH = index(_FIRST) - 1, index(_LENGTH)


class Loop(Node):
    """Each trip takes `step` of the `rows`, and the last takes what is left.

    The body has an input for each of its outputs, and then one for each of the `invariants`. An output with an
    `initial` value is carried to its input for the next trip. Any other is a piece of a result that is `stacked` along
    one dimension, and its input, which is that whole result, is not read.
    """

    body: Program
    rows: Index
    step: Index
    initial: tuple[Definition | None, ...]
    stacked: tuple[int | None, ...]
    invariants: tuple[Definition, ...]

    @property
    def results(self) -> "tuple[LoopResult, ...]":
        return tuple(LoopResult(self, position) for position in range(len(self.body.outputs)))

    @property
    def types(self) -> tuple[tuple[Shape, DType], ...]:
        return tuple((tensor.shape, tensor.dtype) for tensor in self.body.inputs[: len(self.body.outputs)])


class Counter(Size):
    """The number of a loop's trip, from 1 like any size. Its code serves every trip, so no guard may ask about it."""


def varies_by_trip(position: Index) -> bool:
    return any(isinstance(node, Counter) for node in local_nodes([position]))


@dataclass(frozen=True)
class Trips(Generic[S]):
    """`body` runs `count` times. That may be 0, and may depend on the counters of the loops around."""

    counter: Counter
    count: Index
    body: "tuple[S | Trips[S], ...]"
    is_entered: bool = field(default=False, kw_only=True)  # the count is known not to be 0

    @property
    def most(self) -> Index:
        """The count, in a whole stretch."""
        nodes = local_nodes([self.count]) if varies_by_trip(self.count) else []
        whole: dict[Node, Index] = {node: node.limit for node in nodes if isinstance(node, Least)}
        return replaced([self.count], whole | {node: ONE for node in nodes if isinstance(node, Counter)})[0]

    @property
    def slots(self) -> list[int]:
        return list(dict.fromkeys(slot for step in self.body for slot in step.slots))  # type: ignore[union-attr]


@dataclass(frozen=True)
class When(Trips[S]):
    """The one trip is taken if an element of a table has any of some bits. Those of one body exclude each other."""

    table: Any  # an array of the nest, and once that is planned, a buffer
    place: Shape
    bits: int
    is_exhaustive: bool = field(default=False, kw_only=True)  # this one or another of the same body is taken

    @property
    def slots(self) -> list[int]:
        return list(dict.fromkeys([self.table.slot, *super().slots]))


def leaves(steps: Iterable[Any]) -> Iterator[Any]:
    """The steps that are not `Trips`, at any depth."""
    return (step for step, _ in repeated_leaves(steps))


def loops_in(steps: Iterable[Any]) -> list[Trips[Any]]:
    """At any depth."""
    loops = [step for step in steps if isinstance(step, Trips)]
    return loops + [inner for loop in loops for inner in loops_in(loop.body)]


def tests_in(steps: Iterable[Any]) -> list[When[Any]]:
    return [loop for loop in loops_in(steps) if isinstance(loop, When)]


def repeated_leaves(steps: Iterable[Any], times: Index = ONE) -> Iterator[tuple[Any, Index]]:
    """Each with how often it runs. A short last stretch counts as a whole one, and the first `When` as always taken."""
    has_taken = False
    for step in steps:
        own = ZERO if has_taken and isinstance(step, When) else times
        has_taken |= isinstance(step, When)
        yield from repeated_leaves(step.body, own * step.most) if isinstance(step, Trips) else [(step, own)]


@dataclass(frozen=True)
class Assignment:
    """Each output of the program is written into one of its inputs, from an origin, where the program does not read."""

    program: Program
    arrays: tuple[int, ...]
    origins: tuple[Shape, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Nest:
    """Loops around assignments, whose inputs are all the `arrays`: results, then invariants, then the nest's own."""

    arrays: tuple[Input, ...]
    body: tuple[Assignment | Trips[Assignment], ...]
    grid: tuple[tuple[Counter, Index], ...] | None  # the tasks that each run the body, if it is all one kernel
    fixed: Mapping[Node, Index]  # the sizes that the assignments have as constants
    computes: Mapping[Definition, int]  # how many times over, for `explain`
    flushes_subnormals: bool = False  # it may take them for zeros
    needs_same_bits: bool = True  # its sums may be compared with those that another kernel has computed

    def __repr__(self) -> str:
        return "Nest"  # a node's digest is the same in every process


class Sweep(Node):
    """The steps of a recurrence, with the work that has been fused into them. No rewrite enters its nest."""

    nest: Nest
    types: tuple[tuple[Shape, DType], ...]  # of its results
    invariants: tuple[Definition, ...]

    @property
    def initial(self) -> tuple[None, ...]:
        return (None,) * len(self.types)

    @property
    def results(self) -> "tuple[LoopResult, ...]":
        return tuple(LoopResult(self, position) for position in range(len(self.types)))


class LoopResult(Opaque):
    loop: Loop | Sweep
    position: int

    @cached_property
    def sources(self) -> tuple[Definition, ...]:
        return (*filter(None, self.loop.initial), *self.loop.invariants)

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.loop.types[self.position][0]

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.loop.types[self.position][1]


def trips(rows: int, step: int) -> list[dict[Size, int]]:
    """The sizes that each trip adds to the call's."""
    return [{_FIRST: start + 1, _LENGTH: min(step, rows - start)} for start in range(0, rows, step)]
