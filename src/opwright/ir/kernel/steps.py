"""The steps of a plan that are not kernels: calls of PyTorch's libraries, and loops over another program."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Generic

from opwright.ir.convolutions import Side, Window
from opwright.ir.definitions import Program
from opwright.ir.dtypes import DType
from opwright.ir.index import ZERO, Index, Shape
from opwright.ir.loops import Counter, Nest, S, Trips, loops_in
from opwright.ir.sizes import SizeValues


@dataclass(frozen=True)
class Strided:
    """A tensor in the buffer of a slot, from the element `start`."""

    slot: int
    dtype: DType
    shape: Shape
    strides: Shape
    start: Index = ZERO

    def sizes(self, values: SizeValues) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return tuple(n.evaluate(values) for n in self.shape), tuple(n.evaluate(values) for n in self.strides)


@dataclass(frozen=True)
class OpaqueStep:
    operands: tuple[Strided, ...]
    results: tuple[Strided, ...]

    @property
    def slots(self) -> list[int]:
        return list(dict.fromkeys(tensor.slot for tensor in (*self.operands, *self.results)))


@dataclass(frozen=True)
class Gemm(OpaqueStep):
    """Each tensor is a batch of matrices."""


@dataclass(frozen=True)
class Convolve(OpaqueStep):
    side: Side
    window: Window


@dataclass(frozen=True)
class Repeat(OpaqueStep):
    """A `Loop`. The body takes the results and then the operands, and writes over the results."""

    body: Program
    rows: Index
    step: Index
    stacked: tuple[int | None, ...]
    on_host: frozenset[int]  # of the body's inputs


@dataclass(frozen=True)
class RunSweep(OpaqueStep):
    """A `Sweep` whose assignments are still to be planned."""

    nest: Nest


@dataclass(frozen=True)
class KernelNest(Generic[S]):
    """Loops around kernels, as one kernel. Each task of the grid runs all of the body on one thread."""

    grid: tuple[tuple[Counter, Index], ...]
    body: tuple[S | Trips[S], ...]
    own: tuple[Strided, ...]  # each task's buffers, which have negative slots
    flushes_subnormals: bool = False
    needs_same_bits: bool = True

    @property
    def trips(self) -> dict[Counter, set[Index]]:
        """Each counter's counts. Several loops may share one."""
        counts: dict[Counter, set[Index]] = defaultdict(set)
        for counter, count in (*self.grid, *((loop.counter, loop.count) for loop in loops_in(self.body))):
            counts[counter].add(count)
        return counts

    @property
    def slots(self) -> list[int]:
        used = (slot for step in self.body for slot in step.slots)  # type: ignore[union-attr]
        return [slot for slot in dict.fromkeys(used) if slot >= 0]
