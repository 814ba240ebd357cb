"""Lowering a nest of loops around kernels to one function, in which a thread or a work-group runs each whole."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opwright.codegen.loop_ir.barriers import drop_idle_barriers
from opwright.codegen.loop_ir.builder import Builder, literal
from opwright.codegen.loop_ir.nodes import Address, For, Function, Memory, Prefetch, Register
from opwright.codegen.lowering.indices import Indices
from opwright.codegen.lowering.loops import Lowering, task_count
from opwright.codegen.lowering.scopes import Scope, Scopes
from opwright.ir.dtypes import INT64
from opwright.ir.index import ONE, ZERO, Axis, Index, Least, ceil_div, index, product, volume
from opwright.ir.kernel.buckets import CACHE_LINE
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.kernel.steps import Strided
from opwright.ir.loops import Counter, Trips, When, leaves
from opwright.ir.node import Node, replaced
from opwright.ir.primitives import add, bit_and, bit_not, lt, minimum, ne, quotient, remainder, sub
from opwright.schedule.context import Scheduled
from opwright.schedule.cpu.prefetching import Lines
from opwright.schedule.record import Schedule
from opwright.target import Target

Body = Sequence[Scheduled | Lines | Trips[Any]]


class _TripAxis(Axis):
    """Of a loop around the kernels, whose own axes may have any name."""


def lower_nest(grid: Sequence[tuple[Counter, Index]], body: Body, own: Sequence[Strided], target: Target) -> Function:
    """`target` is the whole device. Each thread or work-group has the `own` buffers to itself."""
    tasks, groups = product(count for _, count in grid), target.work_groups
    schedules = [step[1] for step in leaves(body) if not isinstance(step, Lines)]
    index_type = max((schedule.index_type for schedule in schedules), key=lambda dtype: dtype.size)
    function = Function(Register(index_type), Register(index_type), Register(index_type), tasks)
    function.items, function.shares_writes = volume(schedules[0].items).constant or 1, bool(groups)
    memories = {tensor.slot: Memory(tensor.dtype) for tensor in own}
    nest = _NestLowering(function, memories, target.inside_kernel)
    build, counter_of_tasks = Builder(function, []), Register(index_type)
    counters: dict[Axis, Register] = {}
    axes: dict[Node, Index] = {}
    task = counter_of_tasks
    for counter, count in reversed(grid):
        axis = _TripAxis(counter.name, count)
        counters[axis], axes[counter] = build.index(remainder, task, function.argument(count)), index(axis) + 1
        task = build.index(quotient, task, function.argument(count))
    nest.lower(body, build, counters, axes)
    lengths = {memory: index(memory.local) for memory in function.local_arrays}
    for tensor in sorted(own, key=lambda tensor: product(tensor.shape).constant or 0):
        lengths[memories[tensor.slot]] = product(tensor.shape)
    _place(function, lengths, groups.shared_bytes if groups else 0, nest.scratch_bytes)
    if not groups:
        function.body = [For(counter_of_tasks, function.begin, function.end, literal(1, index_type), build.block)]
    elif function.scratch_bytes:  # each needs some, so there are no more of them than run at once
        function.tasks = Least.build(index(target.workers), tasks)
        bounds = function.begin, function.argument(tasks), function.argument(function.tasks)
        function.body = [For(counter_of_tasks, *bounds, build.block, is_entered=True)]
    else:
        function.begin, function.body = counter_of_tasks, build.block
    if function.private_arrays:
        drop_idle_barriers(function.body)
    return function


def _place(function: Function, lengths: Mapping[Memory, Index], shared_bytes: int, scratch: Index) -> None:
    """Each array in turn goes to shared memory if it fits there, and otherwise after the `scratch` bytes so far."""
    function.local_arrays = []
    for memory, length in lengths.items():
        size = ceil_div(length * memory.dtype.size, CACHE_LINE) * CACHE_LINE
        if size.constant and size.constant <= shared_bytes:
            memory.local, shared_bytes = length.constant or 0, shared_bytes - size.constant
            function.local_arrays.append(memory)
        else:
            memory.local, memory.scratch = 0, function.argument(scratch)
            scratch += size
    if scratch is not ZERO:
        function.scratch_bytes = function.argument(scratch)


class _NestLowering:
    """Its counters have the type of the kernels' indices, for which the scheduler has bounded them."""

    def __init__(self, function: Function, memories: Mapping[int, Memory], target: Target) -> None:
        self._function, self._memories, self._target = function, memories, target
        self.scratch_bytes = ZERO

    def lower(self, body: Body, build: Builder, counters: Mapping[Axis, Register], axes: Mapping[Node, Index]) -> None:
        """`axes` has an axis for each counter of the loops around, and `counters` the register that holds it."""
        for step in body:
            if isinstance(step, When):
                with build.when(self._holds(step, build, counters, axes)) as inner:
                    self.lower(step.body, inner, counters, axes)
            elif isinstance(step, Trips) and self._function.shares_writes and When in map(type, step.body):
                self._chosen_trips(step, build, counters, axes)
            elif isinstance(step, Trips):
                axis = _TripAxis(step.counter.name, replaced([step.count], axes)[0])
                stop = self._count(axis, build, counters)
                first, one = (literal(n, stop.dtype) for n in (0, 1))
                with build.loop(first, stop, one, is_entered=step.is_entered) as (inner, counter):
                    self.lower(step.body, inner, {**counters, axis: counter}, {**axes, step.counter: index(axis) + 1})
            elif isinstance(step, Lines):
                self._prefetch(step, replaced([step.offset], axes)[0], build, counters)
            else:
                kernel, schedule = step
                schedule = replace(schedule.with_sizes(axes), index_type=self._function.begin.dtype)
                self._kernel(kernel.rewritten(axes), schedule, build, counters)

    def _holds(
        self, when: When[Any], build: Builder, counters: Mapping[Axis, Register], axes: Mapping[Node, Index]
    ) -> Register:
        wide = {axis: build.cast(counter, INT64) for axis, counter in counters.items()}  # nothing bounds the table
        offset = self._value(replaced(when.place, axes)[0], build, wide)
        bits = build.compute(bit_and, build.read(Address(self._memory(when.table), offset), 1), when.bits)
        return build.compute(ne, bits, 0)

    def _chosen_trips(
        self, trips: Trips[Any], build: Builder, counters: Mapping[Axis, Register], axes: Mapping[Node, Index]
    ) -> None:
        """A loop around one `When`, which holds at least once. It goes from one trip for which that holds to the next.

        No barrier then lies behind a branch, which PoCL's compiler never finishes.
        """
        (when,) = (step for step in trips.body if isinstance(step, When))
        axis = _TripAxis(trips.counter.name, replaced([trips.count], axes)[0])
        stop, axes = self._count(axis, build, counters), {**axes, trips.counter: index(axis) + 1}
        trip = build.variable(literal(-1, stop.dtype))

        def advance(build: Builder) -> Register:
            with build.repeat() as (search, again):
                search.assign(trip, next_trip := search.index(add, search.fetch(trip), 1))
                inside = {**counters, axis: search.index(minimum, next_trip, search.index(sub, stop, 1))}
                is_empty = search.compute(bit_not, self._holds(when, search, inside, axes))
                search.assign(again, search.compute(bit_and, is_empty, search.compute(lt, next_trip, stop)))
            return build.fetch(trip)

        advance(build)
        with build.repeat() as (inner, again):
            self.lower(when.body, inner, {**counters, axis: inner.fetch(trip)}, axes)
            inner.assign(again, inner.compute(lt, advance(inner), stop))

    def _kernel(self, kernel: Kernel, schedule: Schedule, build: Builder, counters: Mapping[Axis, Register]) -> None:
        """A work-group takes its tasks one after another, and then waits for all its work-items."""
        function, tasks = self._function, task_count(schedule.grid, schedule)
        first = literal(0, schedule.index_type)

        def lower_task(build: Builder, task: Register) -> None:
            lowering = Lowering(kernel, schedule, self._target, function, build)
            self.scratch_bytes = lowering.lower_within(counters, self._memories, self.scratch_bytes, task)

        if schedule.grid_is_launched and tasks is not ONE:
            stop = self._value(tasks, build, counters)
            with build.loop(first, stop, literal(1, first.dtype), is_entered=True) as (inner, task):
                lower_task(inner, task)
        else:
            lower_task(build, first)
        if function.shares_writes:
            assert volume(schedule.items).constant == function.items
            build.barrier()
            function.idle_arrays = list(function.local_arrays)

    def _prefetch(self, lines: Lines, offset: Index, build: Builder, counters: Mapping[Axis, Register]) -> None:
        if (axis := next((axis for axis in lines.axes if axis not in counters), None)) is None:
            build.block.append(Prefetch(Address(self._memory(lines.buffer), self._value(offset, build, counters)), 1))
            return
        with build.loop(literal(0), self._value(axis.extent, build, counters), literal(1)) as (inner, counter):
            self._prefetch(lines, offset, inner, {**counters, axis: counter})

    def _memory(self, buffer: Buffer) -> Memory:
        return self._function.buffers.setdefault(buffer.slot, Memory(buffer.dtype))

    def _count(self, axis: Axis, build: Builder, counters: Mapping[Axis, Register]) -> Register:
        return build.cast(self._value(axis.extent, build, counters), self._function.begin.dtype)

    def _value(self, position: Index, build: Builder, counters: Mapping[Axis, Register]) -> Register:
        """Of an index that reads no data."""
        with (scopes := Scopes(build)).enter_all(Scope(build, *pair) for pair in counters.items()):
            return Indices(self._function, scopes, lambda expr, copy: ()).uniform(position)
