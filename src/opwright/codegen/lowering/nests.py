"""Lowering a nest of loops around kernels to one function, in which a thread runs each kernel whole."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opwright.codegen.loop_ir.builder import Builder, literal
from opwright.codegen.loop_ir.nodes import Address, Function, Memory, Prefetch, Register
from opwright.codegen.lowering.indices import Indices
from opwright.codegen.lowering.loops import Lowering
from opwright.codegen.lowering.scopes import Scope, Scopes
from opwright.ir.dtypes import INT64
from opwright.ir.index import ZERO, Axis, Index, ceil_div, index, product
from opwright.ir.kernel.buckets import CACHE_LINE
from opwright.ir.kernel.nodes import Buffer
from opwright.ir.kernel.steps import Strided
from opwright.ir.loops import Counter, Trips, When
from opwright.ir.node import Node, replaced
from opwright.ir.primitives import bit_and, ne, quotient, remainder
from opwright.schedule.context import Scheduled
from opwright.schedule.cpu.prefetching import Lines
from opwright.target import Target

Body = Iterable[Scheduled | Lines | Trips[Any]]


def lower_nest(grid: Sequence[tuple[Counter, Index]], body: Body, own: Sequence[Strided], target: Target) -> Function:
    """The `own` buffers are in each thread's scratch memory."""
    function = Function(Register(INT64), Register(INT64), Register(INT64), product(count for _, count in grid))
    scratch, memories = ZERO, {}
    for tensor in own:
        memories[tensor.slot] = Memory(tensor.dtype, function.argument(scratch))
        scratch += ceil_div(product(tensor.shape) * tensor.dtype.size, CACHE_LINE) * CACHE_LINE
    nest = _NestLowering(function, memories, scratch, target)
    with Builder(function, function.body).loop(function.begin, function.end, literal(1)) as (build, task):
        counters: dict[Axis, Register] = {}
        axes: dict[Node, Index] = {}
        for counter, count in reversed(grid):
            axis = Axis(counter.name, count)
            counters[axis], axes[counter] = build.index(remainder, task, function.argument(count)), index(axis) + 1
            task = build.index(quotient, task, function.argument(count))
        nest.lower(body, build, counters, axes)
    function.scratch_bytes = function.argument(nest.scratch_bytes)
    return function


class _NestLowering:
    def __init__(self, function: Function, memories: Mapping[int, Memory], scratch: Index, target: Target) -> None:
        self._function, self._memories, self._target = function, memories, target
        self.scratch_bytes = scratch

    def lower(self, body: Body, build: Builder, counters: Mapping[Axis, Register], axes: Mapping[Node, Index]) -> None:
        """`axes` has an axis for each counter of the loops around, and `counters` the register that holds it."""
        for step in body:
            if isinstance(step, When):
                offset = self._value(replaced(step.place, axes)[0], build, counters)
                bits = build.compute(bit_and, build.read(Address(self._memory(step.table), offset), 1), step.bits)
                with build.when(build.compute(ne, bits, 0)) as inner:
                    self.lower(step.body, inner, counters, axes)
            elif isinstance(step, Trips):
                axis = Axis(step.counter.name, replaced([step.count], axes)[0])
                stop = self._value(axis.extent, build, counters)
                with build.loop(literal(0), stop, literal(1)) as (inner, counter):
                    self.lower(step.body, inner, {**counters, axis: counter}, {**axes, step.counter: index(axis) + 1})
            elif isinstance(step, Lines):
                self._prefetch(step, replaced([step.offset], axes)[0], build, counters)
            else:
                kernel, schedule = step
                lowering = Lowering(kernel.rewritten(axes), schedule, self._target, self._function, build)
                self.scratch_bytes = lowering.lower_within(counters, self._memories, self.scratch_bytes)

    def _prefetch(self, lines: Lines, offset: Index, build: Builder, counters: Mapping[Axis, Register]) -> None:
        if (axis := next((axis for axis in lines.axes if axis not in counters), None)) is None:
            build.block.append(Prefetch(Address(self._memory(lines.buffer), self._value(offset, build, counters)), 1))
            return
        with build.loop(literal(0), self._value(axis.extent, build, counters), literal(1)) as (inner, counter):
            self._prefetch(lines, offset, inner, {**counters, axis: counter})

    def _memory(self, buffer: Buffer) -> Memory:
        return self._function.buffers.setdefault(buffer.slot, Memory(buffer.dtype))

    def _value(self, position: Index, build: Builder, counters: Mapping[Axis, Register]) -> Register:
        """Of an index that reads no data."""
        with (scopes := Scopes(build)).enter_all(Scope(build, *pair) for pair in counters.items()):
            return Indices(self._function, scopes, lambda expr, copy: ()).uniform(position)
