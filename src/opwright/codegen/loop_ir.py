"""The loop IR: typed values, structured control flow and explicit memory access. Emitters only print it."""

from dataclasses import dataclass, field
from typing import Any

from opwright.ir.dtypes import DType
from opwright.ir.expressions import Expr, Primitive
from opwright.ir.index import Index


@dataclass(eq=False)
class Value:
    """Assigned once. One lane is a scalar."""

    dtype: DType
    lanes: int = 1


@dataclass(eq=False)
class Literal(Value):
    items: tuple[Any, ...] = ()


@dataclass(eq=False)
class Variable:
    dtype: DType
    lanes: int


@dataclass(eq=False)
class Memory:
    """A buffer of the call, a piece of a thread's scratch memory, or an array that a work-group shares."""

    dtype: DType
    scratch: Value | None = None  # where it starts, in bytes
    local: int = 0  # the elements of a work-group's array
    is_written: bool = False


@dataclass(frozen=True)
class Address:
    """A vector's lanes are at `offset` plus multiples of `stride`, or at the lanes of `offset` if it has several."""

    memory: Memory
    offset: Value
    stride: Value | None = None  # None is one element
    mask: Value | None = None
    is_aligned: bool = False  # to the whole vector, or to 16 bytes


@dataclass
class Compute:
    result: Value
    primitive: Primitive
    operands: tuple[Value, ...]
    is_exact: bool = False  # index arithmetic, which neither overflows nor divides by zero


@dataclass
class Shuffle:
    """Lanes picked from the sources laid end to end. It also spreads a scalar, and extracts one."""

    result: Value
    sources: tuple[Value, ...]
    picks: tuple[int, ...]


@dataclass
class AnyLane:
    result: Value
    source: Value


@dataclass
class Exchange:
    """The value of the work-item in the same warp whose number differs from this one's by the bit `distance`."""

    result: Value
    source: Value
    distance: int


@dataclass
class Barrier:
    """Every work-item of the group arrives here, and then sees what the others stored in local memory."""


@dataclass
class Read:
    """Lanes that the mask leaves out are zero."""

    result: Value
    address: Address


@dataclass
class Store:
    address: Address
    value: Value


@dataclass
class Prefetch:
    """A hint that the element will be wanted soon. It may lie outside the buffer."""

    address: Address
    level: int  # of the cache, 1 or 2


@dataclass
class Fetch:
    result: Value
    variable: Variable


@dataclass
class Assign:
    variable: Variable
    value: Value


@dataclass
class Loop:
    counter: Value
    start: Value
    stop: Value
    step: Value
    body: "Block"
    unroll: int = 1  # left to a C compiler


@dataclass
class When:
    condition: Value
    body: "Block"
    likely: bool = True


@dataclass
class Fail:
    """Record that a check failed. The kernel runs on, and the call raises afterwards."""

    check: Primitive


Access = Read | Store | Prefetch | Fetch | Assign
Statement = Compute | Shuffle | AnyLane | Exchange | Barrier | Access | Loop | When | Fail
Block = list[Statement]


@dataclass
class Function:
    """Runs the tasks from `begin` up to `end`. On a GPU the `items` of a work-group run the one task `begin`.

    The keys of its parameters tell the caller what to pass.
    """

    begin: Value
    end: Value
    item: Value
    tasks: Index
    items: int = 1
    can_fail: bool = False
    scratch_bytes: Value | None = None
    buffers: dict[int, Memory] = field(default_factory=dict)
    scalars: dict[Expr, Value] = field(default_factory=dict)
    integers: dict[Index, Value] = field(default_factory=dict)
    local_arrays: list[Memory] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    body: Block = field(default_factory=list)
