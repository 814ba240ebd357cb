"""Appending statements to a block of loop IR."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opwright.codegen.loop_ir import nodes as ir
from opwright.codegen.loop_ir.nodes import Literal, Local, Register
from opwright.ir.dtypes import BOOL, INT64, DType
from opwright.ir.expressions import Primitive
from opwright.ir.primitives import CAST, bit_and


def literal(value: Any, dtype: DType = INT64, lanes: int = 1) -> Literal:
    return Literal(dtype, lanes, (value,) * lanes)


def lane_numbers(lanes: int, dtype: DType, step: int = 1, first: int = 0) -> Literal:
    return Literal(dtype, lanes, tuple(lane * step for lane in range(first, first + lanes)))


class Builder:
    def __init__(self, function: ir.Function, block: ir.Block) -> None:
        self.function = function
        self.block = block
        self._spread: dict[tuple[Register, int], Register] = {}

    def index(self, primitive: Primitive, *operands: Register | int) -> Register:
        """Arithmetic on positions, in the widest of their types."""
        widest = max((x.dtype for x in operands if isinstance(x, Register)), key=lambda dtype: dtype.size)
        widened = [self.cast(x, widest) if isinstance(x, Register) and x.dtype is not BOOL else x for x in operands]
        return self.compute(primitive, *widened, is_exact=True)

    def compute(
        self, primitive: Primitive, *operands: Register | int, dtype: DType | None = None, is_exact: bool = False
    ) -> Register:
        """Scalars are spread to the width of the other operands, and Python ints take their type."""
        values = [operand for operand in operands[primitive.conditions :] if isinstance(operand, Register)]
        own = values[0].dtype if values else INT64
        typed = [operand if isinstance(operand, Register) else literal(operand, own) for operand in operands]
        lanes = max(operand.lanes for operand in typed)
        result = Register(dtype or primitive.result or own, lanes)
        self.block.append(ir.Arithmetic(result, primitive, tuple([self.spread(x, lanes) for x in typed]), is_exact))
        return result

    def cast(self, value: Register, dtype: DType) -> Register:
        if isinstance(value, Literal) and dtype.is_integer and value.dtype.is_integer and min(value.items) >= 0:
            return Literal(dtype, value.lanes, value.items)
        return value if value.dtype is dtype else self.compute(CAST, value, dtype=dtype)

    def both(self, a: Register | None, b: Register | None) -> Register | None:
        """The conjunction of two masks, of which None lets everything through."""
        return self.compute(bit_and, a, b) if a and b else a or b

    def spread(self, value: Register, lanes: int) -> Register:
        if value.lanes == lanes:
            return value
        if isinstance(value, Literal):
            return literal(value.items[0], value.dtype, lanes)
        if (value, lanes) not in self._spread:
            self._spread[value, lanes] = self.shuffle([value], [0] * lanes)
        return self._spread[value, lanes]

    def shuffle(self, sources: Sequence[Register], picks: Sequence[int]) -> Register:
        result = Register(sources[0].dtype, len(picks))
        self.block.append(ir.Shuffle(result, tuple(sources), tuple(picks)))
        return result

    def any_lane(self, mask: Register) -> Register:
        if mask.lanes == 1:
            return mask
        result = Register(BOOL)
        self.block.append(ir.AnyLane(result, mask))
        return result

    def read(self, address: ir.Address, lanes: int) -> Register:
        result = Register(address.memory.dtype, lanes)
        self.block.append(ir.MemoryRead(result, address))
        return result

    def store(self, address: ir.Address, value: Register) -> None:
        address.memory.is_written = True
        self.block.append(ir.MemoryWrite(address, value))

    def exchange(self, value: Register, distance: int) -> Register:
        result = Register(value.dtype, value.lanes)
        self.block.append(ir.WarpShuffle(result, value, distance))
        return result

    def barrier(self) -> None:
        self.block.append(ir.Barrier())

    def local_array(self, dtype: DType, count: int) -> ir.Memory:
        function = self.function
        if memory := next((memory for memory in function.idle_arrays if memory.dtype is dtype), None):
            function.idle_arrays.remove(memory)
        else:
            function.local_arrays.append(memory := ir.Memory(dtype))
        memory.local = max(memory.local, count)
        return memory

    def variable(self, initial: Register) -> Local:
        variable = Local(initial.dtype, initial.lanes)
        self.function.variables.append(variable)
        self.assign(variable, initial)
        return variable

    def fetch(self, variable: Local) -> Register:
        result = Register(variable.dtype, variable.lanes)
        self.block.append(ir.Fetch(result, variable))
        return result

    def assign(self, variable: Local, value: Register) -> None:
        self.block.append(ir.Assign(variable, self.spread(value, variable.lanes)))

    # A nested statement joins the block only when its body is complete, so whatever is hoisted meanwhile precedes it.

    @contextmanager
    def loop(
        self, start: Register, stop: Register, step: Register, unroll: int = 1, is_entered: bool = False
    ) -> "Iterator[tuple[Builder, Register]]":
        inner, counter = Builder(self.function, []), Register(stop.dtype)
        yield inner, counter
        self.block.append(ir.For(counter, start, stop, step, inner.block, unroll, is_entered))

    @contextmanager
    def repeat(self) -> "Iterator[tuple[Builder, Local]]":
        """The body runs until it leaves the local false."""
        inner, again = Builder(self.function, []), self.variable(literal(False, BOOL))
        yield inner, again
        self.block.append(ir.DoWhile(inner.block, again))

    @contextmanager
    def when(self, condition: Register, likely: bool = True) -> "Iterator[Builder]":
        inner = Builder(self.function, [])
        yield inner
        self.block.append(ir.If(condition, inner.block, likely))
