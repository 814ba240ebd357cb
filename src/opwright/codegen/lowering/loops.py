"""From a scheduled kernel to a function in the loop IR.

Writes, reductions and stages are all jobs: something to do inside some loops. On entering a loop we take up the
reductions and stages that can now be computed, sort all jobs into passes by what they wait for, and let the jobs of a
pass share a loop if they start with the same axis.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from math import prod

from opwright.codegen.loop_ir.builder import Builder, lane_numbers, literal
from opwright.codegen.loop_ir.nodes import Function, Memory, Register
from opwright.codegen.lowering.accumulators import Accumulators
from opwright.codegen.lowering.host_scalars import host_scalars
from opwright.codegen.lowering.scopes import Bundle, Copy, Scope, Scopes, across
from opwright.codegen.lowering.teamwork import Teamwork
from opwright.codegen.lowering.tile_sums import lower_tile_sums
from opwright.codegen.lowering.values import Values
from opwright.codegen.lowering.writes import lower_writes
from opwright.codegen.maths import expand
from opwright.codegen.maths.on_cuda import rough_nodes
from opwright.ir.definitions import Load, is_local, reads_data
from opwright.ir.dtypes import INT32
from opwright.ir.expressions import Apply, NotNegative
from opwright.ir.index import ZERO, Axis, Index, ceil_div, index, product, substitute, volume
from opwright.ir.kernel.nodes import Accumulation, Buffer, Kernel, NextTile, SharedTile, Stage, TileSums, Write
from opwright.ir.kernel.traits import is_gathered
from opwright.ir.node import Node, postorder
from opwright.ir.primitives import add, lt, maximum, minimum, mul, quotient, remainder, select, sub
from opwright.ir.reductions import Reduce
from opwright.schedule.record import Schedule
from opwright.target import Target

Tasks = tuple[Register, Register]  # a range of iterations of the grid loops that are not yet open, flattened


@dataclass(frozen=True)
class _Job:
    node: Write | Reduce | Stage
    loops: tuple[Axis, ...]  # those not yet open
    starts_in: Scope | None = None
    accumulators: Accumulators | None = None


def lower(kernel: Kernel, schedule: Schedule, target: Target) -> Function:
    begin, end, item = (Register(schedule.index_type) for _ in range(3))
    function = Function(begin, end, item, task_count(schedule.grid, schedule), volume(schedule.items).constant or 1)
    Lowering(kernel, schedule, target, function, Builder(function, function.body)).lower()
    return function


def task_count(grid: tuple[Axis, ...], schedule: Schedule) -> Index:
    return product(ceil_div(axis.extent, schedule.step(axis)) for axis in grid)


def _only_packs(node: Node) -> bool:
    return isinstance(node, Stage) and not isinstance(node.body, Reduce)


class Lowering:
    """Of one kernel, into the block of a function that `build` appends to."""

    def __init__(self, kernel: Kernel, schedule: Schedule, target: Target, function: Function, build: Builder) -> None:
        on_host = host_scalars(kernel) if target.has_own_memory else frozenset()
        rough = rough_nodes(kernel, schedule.is_rough) if target.has_special_function_units else set()

        def expanded(original: Node, node: Node) -> Node:
            return expand(node, target, original in rough) if isinstance(node, Apply) else node

        self.kernel = kernel = kernel.rewritten({expr: expr for expr in on_host}, expanded)
        self.schedule = schedule
        self.target = target
        self.function = function
        self.teamwork = Teamwork(target.work_groups.warp if target.work_groups else 1)
        self.scopes = Scopes(build)
        self.values = Values(self.function, schedule, target, self.scopes, on_host)
        self._next_tiles: list[NextTile] = []
        self.claimed: set[tuple[Node, Scope]] = set()
        self.waits_for: dict[Node, tuple[Reduce | Stage, ...]] = {}  # the nearest reductions and stages below a node
        for node in kernel.nodes:
            below = ((c,) if isinstance(c, Reduce | Stage) else self.waits_for.get(c, ()) for c in node.children)
            self.waits_for[node] = tuple(dict.fromkeys(found for group in below for found in group))

    def lower(self) -> None:
        """As the whole of the function."""
        function, access = self.function, self.values.access
        with self.scopes.enter_all(self._ambient_scopes(function.begin)):
            self._run(self._writes(), None if self.schedule.grid_is_launched else (function.begin, function.end))
        if access.scratch_bytes is not ZERO:
            function.scratch_bytes = function.argument(access.scratch_bytes)

    def lower_within(
        self, counters: Mapping[Axis, Register], own: Mapping[int, Memory], scratch: Index, task: Register
    ) -> Index:
        """Inside loops that are open. A thread runs all of the kernel, and a work-group its one `task`.

        Its stages follow `scratch` bytes, and the total is returned.
        """
        access = self.values.access
        access.in_scratch, access.scratch_bytes = own, scratch
        around = (Scope(self.scopes.root.builder, *pair) for pair in counters.items())
        with self.scopes.enter_all(chain(around, self._ambient_scopes(task))):
            self._run(self._writes(), None)
        return access.scratch_bytes

    def _writes(self) -> list[_Job]:
        return [_Job(write, self.schedule.loops(write.loops)) for write in self.kernel.writes]

    def _ambient_scopes(self, task: Register) -> Iterator[Scope]:
        """The axes that number work-groups, work-items and registers. They are open throughout."""
        schedule, build = self.schedule, self.scopes.root.builder
        counters: dict[Axis, Register] = dict.fromkeys(schedule.held, literal(0, schedule.index_type))
        for axes, number in ((schedule.grid, task), (schedule.items, self.function.item)):
            for axis in reversed(axes if schedule.grid_is_launched else ()):
                extent = self.values.indices.uniform(axis.extent)
                counters[axis] = number if axis is axes[0] else build.index(remainder, number, extent)
                number = number if axis is axes[0] else build.index(quotient, number, extent)
        for axis in schedule.ambient:
            lanes = schedule.lanes if axis in schedule.vector else 1
            yield Scope(build, axis, counters[axis], schedule.unroll.get(axis, 1), lanes)

    def _run(self, jobs: list[_Job], tasks: Tasks | None) -> None:
        scope = self.scopes.current
        if self.schedule.loads_early:
            self._load_early(jobs)
        for group in self._passes(jobs):
            started = [self._start(job) for job in group]
            if group[0].loops:
                is_grid = group[0].loops[0] in self.schedule.grid and isinstance(group[0].node, Write)
                self._loop(started, tasks if is_grid else None)
            else:
                self._do(started)
            for job in started:
                if job.starts_in is scope:
                    self.scopes.home(job.node).finished.add(job.node)
                    if job.accumulators:
                        job.accumulators.finish()
        self._do([job for job in jobs if not job.loops])

    def _load_early(self, jobs: list[_Job]) -> None:
        """A GPU needs many loads in flight, and its compiler moves none across a branch or a barrier."""
        scopes = self.scopes

        def unfinished(node: Node) -> list[Node]:
            is_bound = isinstance(node, Reduce | Stage) and node.axes <= scopes.by_axis.keys()
            return [] if is_bound and node in scopes.home(node).finished else list(filter(is_local, node.children))

        for node in postorder([job.node for job in jobs], unfinished):
            if isinstance(node, Load) and node.axes <= scopes.by_axis.keys() and not self.waits_for[node]:
                for copy in scopes.copies(node.axes):
                    self.values.of(node, copy)

    def _do(self, jobs: list[_Job]) -> None:
        """The jobs whose loops are all open."""
        scopes, values, build = self.scopes, self.values, self.scopes.current.builder
        filled = []
        for job in jobs:
            node = job.node
            if job.accumulators:
                job.accumulators.accumulate()
            if isinstance(node, NextTile):  # its loads are in flight until the end of the trip
                self._load_early([job])
                self._next_tiles.append(node)
                continue
            if isinstance(node, TileSums):
                lower_tile_sums(node, scopes, values)
                continue
            if isinstance(node, SharedTile):
                filled.append((node, self._elements_of(node)))
            elif isinstance(node, Stage):
                for copy in scopes.copies(node.axes.union(node.loops)):
                    value = values.of(node.body, copy)
                    value = self._accumulated(node, copy, value) if isinstance(node, Accumulation) else value
                    values.access.store_stage(node, tuple(map(index, node.over)), copy, value)
        if filled:  # the loads are in flight while the others finish reading the last block
            build.barrier()
            for tile, elements in filled:
                values.access.store_copies(tile, elements)
            build.barrier()
        lower_writes([job.node for job in jobs if isinstance(job.node, Write)], scopes, values, self.target)

    def _elements_of(self, tile: SharedTile) -> dict[Copy, tuple[Bundle, Bundle | None]]:
        return {
            copy: (self.values.of(tile.body, copy), None) for copy in self.scopes.copies(tile.axes.union(tile.loops))
        }

    def _fill_next_tiles(self, axis: Axis) -> None:
        """At the end of a trip of the loop over `axis`."""
        values, tiles = self.values, [tile for tile in self._next_tiles if self.scopes.home(tile).axis is axis]
        for tile in tiles:
            self._next_tiles.remove(tile)
            values.access.store_copies(tile, self._elements_of(tile))
        if tiles:
            self.scopes.current.builder.barrier()

    def _accumulated(self, stage: Accumulation, copy: Copy, terms: Bundle) -> Bundle:
        build, dtype = self.scopes.current.builder, stage.body.dtype
        (is_first,) = self.values.of(NotNegative.build(-index(stage.along)), copy)
        start = literal(stage.reducer.identity(dtype).value, dtype)
        pairs = across(self.values.access.read_stage(build, stage, tuple(map(index, stage.over)), copy), terms)
        return tuple(
            build.compute(stage.reducer.combine, build.compute(select, is_first, start, old), term)
            for old, term in pairs
        )

    def _passes(self, jobs: list[_Job]) -> list[list[_Job]]:
        """The jobs that have loops left, with those that can start here, grouped by shared loop and in order."""
        scopes, scope = self.scopes, self.scopes.current

        def is_bound(node: Node) -> bool:
            return node.axes <= scopes.by_axis.keys()

        def unfinished(node: Node) -> list[Reduce | Stage]:
            return [n for n in self.waits_for[node] if not (is_bound(n) and n in scopes.home(n).finished)]

        given = {job.node: job for job in jobs}
        levels: dict[Node, int] = {}
        reach: dict[Node, set[Reduce | Stage]] = {}  # the jobs starting here that a node waits for
        found: dict[Node, _Job] = {}
        for node in postorder(given, unfinished):
            reach[node] = set().union(*({n} if n in found and n not in given else reach[n] for n in unfinished(node)))
            if node in given:
                found[node] = given[node]
            elif is_bound(node) and (node, scopes.home(node)) not in self.claimed:
                found[node] = _Job(
                    node, self.schedule.loops(node.loops if isinstance(node, Stage) else node.over), scope
                )
                self.claimed.add((node, scopes.home(node)))
            else:
                continue
            # The loop that fills a stage has its values at hand, so a job in that same loop need not wait.
            waits = [levels[n] + (type(n) is not Stage or n.over != found[node].loops) for n in reach[node]]
            levels[node] = max(waits, default=0)

        looping = [job for job in found.values() if job.loops]
        last = {job.loops[0]: levels[job.node] for job in sorted(looping, key=lambda job: levels[job.node])}
        groups: dict[tuple[int, Axis | None, bool], list[_Job]] = {}
        for job in found.values():
            if not job.loops and job.node not in given:
                groups.setdefault((levels[job.node], None, False), []).append(job)
        for job in looping:
            axis, is_write = job.loops[0], isinstance(job.node, Write)
            in_grid = is_write and axis in self.schedule.grid
            groups.setdefault((last[axis] if is_write else levels[job.node], axis, in_grid), []).append(job)
        return [groups[key] for key in sorted(groups, key=lambda key: (key[2], key[0]))]

    def _start(self, job: _Job) -> _Job:
        if isinstance(job.node, Reduce) and job.accumulators is None:
            own = Accumulators(job.node, self.schedule, self.target, self.scopes, self.values, self.teamwork)
            return replace(job, accumulators=own)
        return job

    def _loop(self, jobs: list[_Job], tasks: Tasks | None) -> None:
        """A main loop of whole unrolled steps, then one for what is left, which is masked if it is a vector loop."""
        schedule, build, axis = self.schedule, self.scopes.current.builder, jobs[0].loops[0]
        jobs = [replace(job, loops=job.loops[1:]) for job in jobs]
        lanes = schedule.lanes if axis in schedule.vector and self.scopes.vector is None else 1
        count = schedule.unroll.get(axis, 1) if lanes > 1 or axis not in schedule.vector else 1
        if self.scopes.vector and self.scopes.vector.mask and all(_only_packs(job.node) for job in jobs):
            count = 1  # a tail is gathered, not transposed, so copies would only take long to compile
        step = count * lanes
        start, stop = self._range(axis, tasks)
        unroll = (
            schedule.serial_unroll if schedule.serial_unroll > 1 and self._is_short_and_innermost(axis, jobs) else 1
        )
        whole, is_entered = stop, step == 1 and tasks is None and not axis.extent.axes and not reads_data(axis.extent)
        if step > 1:
            whole = build.compute(sub, stop, build.compute(remainder, build.compute(sub, stop, start), step))

        def steps(build: Builder, start: Register, stop: Register, count: int, masked: bool) -> None:
            with build.loop(start, stop, literal(count * lanes, stop.dtype), unroll, is_entered) as (inner, counter):
                scope = Scope(inner, axis, counter, count, lanes)
                if masked:
                    left = inner.cast(inner.compute(sub, stop, counter), INT32)
                    scope.mask = inner.compute(lt, lane_numbers(lanes, INT32), left)
                with self.scopes.enter(scope):
                    if axis in schedule.prefetch and not masked:
                        self._prefetch(axis)
                    self._run(jobs, self._inner_tasks(inner, axis, counter, tasks))
                    self._fill_next_tiles(axis)

        summing = [job.accumulators for job in jobs if job.accumulators]
        if axis in schedule.blocks and summing:
            length = self.values.indices.uniform(schedule.blocks[axis].trips * step)
            with build.loop(start, whole, length) as (inner, first):
                steps(inner, first, inner.compute(minimum, inner.compute(add, first, length), whole), count, False)
                for accumulators in summing:
                    accumulators.end_block(inner)
        elif (axis.extent.constant or step) >= step and (step == 1 or axis not in schedule.short):
            steps(build, start, whole, count, False)
        if step > 1 and (axis.extent.constant or 1) % step and axis not in schedule.even:
            if lanes == 1 and (pair := schedule.remainder_steps.get(axis, count)) < count:
                start, whole = (
                    whole,
                    build.compute(sub, stop, build.compute(remainder, build.compute(sub, stop, whole), pair)),
                )
                steps(build, start, whole, pair, False)
                if not (axis.extent.constant or 1) % step % pair:
                    return
            steps(build, whole, stop, 1, lanes > 1)

    def _is_short_and_innermost(self, axis: Axis, jobs: list[_Job]) -> bool:
        inside = [node for node in self.kernel.nodes if axis in node.axes]
        if any(job.loops for job in jobs) or any(isinstance(node, Reduce | Stage) for node in inside):
            return False
        return sum(prod(map(self.schedule.step, node.axes)) for node in inside if isinstance(node, Apply)) <= 256

    def _prefetch(self, axis: Axis) -> None:
        ahead = {axis: index(axis) + self.schedule.prefetch[axis]}
        loads = [(node.source, node.indices[0]) for node in self.kernel.nodes if isinstance(node, Load)]
        for buffer, offset in dict.fromkeys([*loads, *((write.buffer, write.offset) for write in self.kernel.writes)]):
            is_streamed = {axis} <= offset.axes <= self.scopes.by_axis.keys() and offset.stride(axis) is not None
            if not (is_streamed and isinstance(buffer, Buffer)) or self.waits_for[offset]:
                continue
            if self.scopes.vector_of(offset.axes):
                self.values.access.prefetch(buffer, substitute(offset, ahead))
            elif self.schedule.prefetch[axis] and is_gathered(offset, axis):
                self.values.access.prefetch_scalars(buffer, substitute(offset, ahead))

    def _range(self, axis: Axis, tasks: Tasks | None) -> tuple[Register, Register]:
        build, extent = self.scopes.current.builder, self.values.indices.uniform(axis.extent)
        if tasks is None:
            counted = self.schedule.index_type
            if extent.dtype is not counted:  # read from data, and perhaps far below zero
                extent = build.cast(build.compute(maximum, extent, 0), counted)
            return literal(0, counted), extent
        below, step = self._tasks_below(axis), self.schedule.step(axis)
        first = build.compute(quotient, tasks[0], below)
        last = build.compute(add, build.compute(quotient, build.compute(sub, tasks[1], 1), below), 1)
        return build.compute(mul, first, step), build.compute(minimum, build.compute(mul, last, step), extent)

    def _inner_tasks(self, build: Builder, axis: Axis, counter: Register, tasks: Tasks | None) -> Tasks | None:
        if tasks is None or axis is self.schedule.grid[-1]:
            return None
        below = self._tasks_below(axis)
        before = build.compute(mul, build.compute(quotient, counter, self.schedule.step(axis)), below)
        begin, end = (build.compute(sub, bound, before) for bound in tasks)
        return build.compute(maximum, begin, 0), build.compute(minimum, end, below)

    def _tasks_below(self, axis: Axis) -> Register:
        grid = self.schedule.grid
        return self.values.indices.uniform(task_count(grid[grid.index(axis) + 1 :], self.schedule))
