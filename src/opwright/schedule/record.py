"""A schedule: plain data that says how a kernel's loops are ordered, shared, vectorised and unrolled."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from opwright.ir.dtypes import INT64, DType
from opwright.ir.index import ONE, Axis, Index


@dataclass(frozen=True)
class SumBlock:
    """Sums along an axis are emptied into a second accumulator every `trips` iterations."""

    trips: Index
    wide: bool  # the second accumulator is float64


@dataclass(frozen=True)
class Schedule:
    strategy: str  # "Map", "Row", "Tile" or "Scatter"
    order: tuple[Axis, ...]  # every axis, outermost first
    grid: tuple[Axis, ...]  # the leading loops, whose iterations the threads share
    vector: frozenset[Axis]  # a loop over one of these is vectorised unless one around it is
    lanes: int
    unroll: Mapping[Axis, int] = field(default_factory=dict)  # in vectors for a vector axis
    blocks: Mapping[Axis, SumBlock] = field(default_factory=dict)
    prefetch: Mapping[Axis, int] = field(default_factory=dict)  # how many elements ahead
    even: frozenset[Axis] = frozenset()  # loops that are known to leave no remainder
    short: frozenset[Axis] = frozenset()  # and those that are all remainder
    parts: Index = ONE  # of a reduction that is summed in parts
    wide_positions: bool = False  # an arg-max may pass 2**31
    # On a GPU the axes of `grid` number the work-groups, and these three kinds are not loops.
    on_gpu: bool = False
    items: tuple[Axis, ...] = ()  # they number a group's work-items
    held: tuple[Axis, ...] = ()  # each work-item has all their points in registers
    aligned: frozenset[Index] = frozenset()  # the offsets of vectors that can be moved whole
    index_type: DType = INT64

    @cached_property
    def ambient(self) -> tuple[Axis, ...]:
        return (*self.grid, *self.items, *self.held) if self.on_gpu else ()

    def loops(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return self.sorted(axis for axis in axes if axis not in self.ambient)

    def sorted(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=self.order.index))

    def renamed(self, old: Axis, new: Axis) -> "Schedule":
        def follow(axis: Axis) -> Axis:
            return new if axis is old else axis

        return replace(
            self,
            order=tuple(map(follow, self.order)),
            vector=frozenset(map(follow, self.vector)),
            unroll={follow(axis): count for axis, count in self.unroll.items()},
            prefetch={follow(axis): distance for axis, distance in self.prefetch.items()},
        )

    def step(self, axis: Axis) -> int:
        """How many elements one iteration of a grid loop covers."""
        return self.unroll.get(axis, 1) * (self.lanes if axis in self.vector else 1)
