"""The loop IR: typed values, structured control flow and explicit memory access. Emitters only print it."""

from dataclasses import dataclass, field
from typing import Any

from opwright.ir.dtypes import DType
from opwright.ir.expressions import Expr, Primitive
from opwright.ir.index import Index
from opwright.matrix_instructions import MatrixInstruction


@dataclass(eq=False)
class Register:
    """A virtual register, which is assigned once. One lane is a scalar."""

    dtype: DType
    lanes: int = 1


@dataclass(eq=False)
class Literal(Register):
    items: tuple[Any, ...] = ()


@dataclass(eq=False)
class Local:
    """A variable that is assigned again and again, such as an accumulator."""

    dtype: DType
    lanes: int


@dataclass(eq=False)
class Memory:
    """A buffer of the call, a piece of a thread's scratch memory, or an array that a work-group shares."""

    dtype: DType
    scratch: Register | None = None  # where it starts, in bytes
    local: int = 0  # the elements of a work-group's array
    private: int = 0  # or those of a work-item's, which are its registers
    is_written: bool = False
    whole: "Memory | None" = None  # the one that it reads as another type


@dataclass(frozen=True)
class Address:
    """A vector's lanes are at `offset` plus multiples of `stride`, or at the lanes of `offset` if it has several."""

    memory: Memory
    offset: Register
    stride: Register | None = None  # None is one element
    mask: Register | None = None
    is_aligned: bool = False  # to the whole vector, or to 16 bytes


@dataclass
class Arithmetic:
    result: Register
    primitive: Primitive
    operands: tuple[Register, ...]
    is_exact: bool = False  # index arithmetic, which neither overflows nor divides by zero


@dataclass
class Shuffle:
    """Lanes picked from the sources laid end to end. It also spreads a scalar, and extracts one."""

    result: Register
    sources: tuple[Register, ...]
    picks: tuple[int, ...]


@dataclass
class AnyLane:
    result: Register
    source: Register


@dataclass
class WarpShuffle:
    """The value of the work-item in the same warp whose number differs from this one's by the bit `distance`."""

    result: Register
    source: Register
    distance: int


@dataclass
class MultiplyAccumulate:
    """A vector's lanes, or a warp's work-items together, add the product of their fragments to their `sums`."""

    instruction: MatrixInstruction
    sums: tuple[Local, ...]
    fragments: tuple[Register, ...]


@dataclass
class LoadTile:
    """One of AMX's registers takes rows that are the address's stride apart, or else zeros."""

    tile: int
    address: Address | None


@dataclass
class StoreTile:
    tile: int
    address: Address


@dataclass
class MultiplyTiles:
    instruction: MatrixInstruction
    sums: int
    left: int
    right: int


@dataclass
class Barrier:
    """Every work-item of the group arrives here, and then sees what the others stored in local memory.

    In a function that `shares_writes` it sees all that they stored.
    """


@dataclass
class MemoryRead:
    """Lanes that the mask leaves out are zero."""

    result: Register
    address: Address


@dataclass
class MemoryWrite:
    address: Address
    value: Register


@dataclass
class Prefetch:
    """A hint that the element will be wanted soon. It may lie outside the buffer."""

    address: Address
    level: int  # of the cache, 1 or 2


@dataclass
class Fetch:
    result: Register
    variable: Local


@dataclass
class Assign:
    variable: Local
    value: Register


@dataclass
class For:
    counter: Register
    start: Register
    stop: Register
    step: Register
    body: "Block"
    unroll: int = 1  # left to a C compiler
    is_entered: bool = False  # it has at least one trip


@dataclass
class DoWhile:
    """Only code for work-groups has it."""

    body: "Block"
    again: Local


@dataclass
class If:
    condition: Register
    body: "Block"
    likely: bool = True


@dataclass
class Fail:
    """Record that a check failed. The kernel runs on, and the call raises afterwards."""

    check: Primitive


_Access = MemoryRead | MemoryWrite | Prefetch | Fetch | Assign
_Together = WarpShuffle | MultiplyAccumulate | Barrier
_OfTiles = LoadTile | StoreTile | MultiplyTiles
Operation = Arithmetic | Shuffle | AnyLane | _Together | _OfTiles | _Access | For | DoWhile | If | Fail
Block = list[Operation]


@dataclass
class Function:
    """Runs the tasks from `begin` up to `end`. On a GPU the `items` of a work-group run the one task `begin`.

    The keys of its parameters tell the caller what to pass.
    """

    begin: Register
    end: Register
    item: Register
    tasks: Index
    items: int = 1
    can_fail: bool = False
    flushes_subnormals: bool = False  # it may take them for zeros, where they are slow
    uses_tile_registers: bool = False
    shares_writes: bool = False  # a work-item reads what others of its group wrote to buffers and scratch memory
    scratch_bytes: Register | None = None  # for each thread or work-group
    buffers: dict[int, Memory] = field(default_factory=dict)
    scalars: dict[Expr, Register] = field(default_factory=dict)
    integers: dict[Index, Register] = field(default_factory=dict)
    local_arrays: list[Memory] = field(default_factory=list)
    private_arrays: dict[int, Memory] = field(default_factory=dict)
    idle_arrays: list[Memory] = field(default_factory=list)  # of those, the ones whose contents are no longer needed
    variables: list[Local] = field(default_factory=list)
    body: Block = field(default_factory=list)

    def argument(self, size: Index) -> Register:
        """Computed by the caller, so kernels that differ only in how their sizes arise are one kernel."""
        return self.integers.setdefault(size, Register(self.begin.dtype))
