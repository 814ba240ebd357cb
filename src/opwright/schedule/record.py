"""A schedule: plain data that says how a kernel's loops are ordered, shared, vectorised and unrolled."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from opwright.ir.dtypes import INT64, DType
from opwright.ir.expressions import Expr
from opwright.ir.index import ONE, Axis, Index
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.node import Node, replaced


class Strategy(Enum):
    MAP = auto()  # no reduction
    ROW = auto()  # reductions that read each element about once
    TILE = auto()  # reductions that read their operands many times
    SCATTER = auto()  # updates that are made in order

    def __str__(self) -> str:
        return self.name.title()

    @staticmethod
    def untiled(kernel: Kernel) -> "Strategy":
        if kernel.scatters:
            return Strategy.SCATTER
        return Strategy.ROW if kernel.reductions or kernel.summed else Strategy.MAP


@dataclass(frozen=True)
class SumBlock:
    """Sums along an axis are emptied into a second accumulator every `trips` iterations."""

    trips: Index
    wide: bool  # the second accumulator is float64


class WideAccess(Node):
    """One of `length` neighbouring elements, which a work-item moves as one.

    `start` is aligned to that length, and the rest of the `offset` is a constant once the code is unrolled.
    """

    buffer: Buffer | None  # or else any tile in shared memory
    offset: Index
    mask: Expr
    is_write: bool
    start: Index
    length: int


@dataclass(frozen=True)
class Schedule:
    strategy: Strategy
    order: tuple[Axis, ...]  # every axis, outermost first
    grid: tuple[Axis, ...]  # the leading loops, whose iterations the threads share
    vector: frozenset[Axis]  # a loop over one of these is vectorised unless one around it is
    lanes: int
    unroll: Mapping[Axis, int] = field(default_factory=dict)  # in vectors for a vector axis
    blocks: Mapping[Axis, SumBlock] = field(default_factory=dict)
    prefetch: Mapping[Axis, int] = field(default_factory=dict)  # how many elements ahead
    remainder_steps: Mapping[Axis, int] = field(default_factory=dict)  # taken before the single steps that end a loop
    even: frozenset[Axis] = frozenset()  # loops that are known to leave no remainder
    short: frozenset[Axis] = frozenset()  # and those that are all remainder
    is_blocked: bool = False  # a tile's loops have been cut into blocks for the caches
    splits: Index = ONE  # of a split reduction
    wide_positions: bool = False  # an arg-max may pass 2**31
    grid_is_launched: bool = False  # its axes number work-groups, and are no more loops than the next two kinds
    items: tuple[Axis, ...] = ()  # they number a group's work-items
    held: tuple[Axis, ...] = ()  # each work-item has all their points in registers
    aligned: frozenset[Index] = frozenset()  # the offsets of vectors that can be moved whole
    wide: frozenset[WideAccess] = frozenset()
    index_type: DType = INT64
    is_rough: bool = False  # its values are on their way to or from a matrix instruction, which keeps 16 bits
    loads_early: bool = False  # before any branch or barrier, across which the driver's compiler moves none
    serial_unroll: int = 1  # asked of the driver's compiler, for short innermost loops

    @staticmethod
    def serial(kernel: Kernel) -> "Schedule":
        """Plain loops on one thread, which is where the passes start."""
        return Schedule(Strategy.untiled(kernel), tuple(kernel.axes), (), frozenset(), 1)

    @cached_property
    def ambient(self) -> tuple[Axis, ...]:
        return (*self.grid, *self.items, *self.held) if self.grid_is_launched else ()

    def loops(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return self.sorted(axis for axis in axes if axis not in self.ambient)

    def sorted(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(axes, key=self.order.index))

    def with_sizes(self, given: Mapping[Any, Index]) -> "Schedule":
        """For its kernel with the same sizes replaced."""
        return replace(
            self, aligned=frozenset(replaced(self.aligned, given)), wide=frozenset(replaced(self.wide, given))
        )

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
