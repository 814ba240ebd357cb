"""The loop IR: typed values, structured control flow and explicit memory access. Emitters only print it."""

from dataclasses import dataclass, field
from typing import Any

from opwright.ir.dtypes import DType
from opwright.ir.expressions import Primitive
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
    """A buffer of the call, or a piece of the thread's scratch memory that starts `scratch` bytes in."""

    dtype: DType
    scratch: Value | None = None


@dataclass(frozen=True)
class Address:
    """A vector's lanes are at `offset` plus multiples of `stride`, or at the lanes of `offset` if it has several."""

    memory: Memory
    offset: Value
    stride: Value | None = None  # None is one element
    mask: Value | None = None


@dataclass
class Compute:
    result: Value
    primitive: Primitive
    operands: tuple[Value, ...]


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


@dataclass
class When:
    condition: Value
    body: "Block"
    likely: bool = True


@dataclass
class Fail:
    """Record that a check failed. The kernel runs on, and the call raises afterwards."""

    check: Primitive


Statement = Compute | Shuffle | AnyLane | Read | Store | Prefetch | Fetch | Assign | Loop | When | Fail
Block = list[Statement]


@dataclass
class Function:
    """Runs the tasks from `begin` up to `end`. The keys of its parameters tell the caller what to pass."""

    begin: Value
    end: Value
    tasks: Index
    scratch_bytes: Value | None = None
    buffers: dict[int, Memory] = field(default_factory=dict)
    scalars: dict[int, Value] = field(default_factory=dict)
    integers: dict[Index, Value] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    body: Block = field(default_factory=list)
