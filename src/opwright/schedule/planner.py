"""From a program and the strides of its inputs to kernels and the buffers between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opwright.ir.definitions import Definition, Input, Load, Program, Scan, Scatter, is_local, reads_data
from opwright.ir.dtypes import DType
from opwright.ir.expressions import FALSE, TRUE
from opwright.ir.index import ONE, ZERO, Axis, Index, Shape, Size, axes_of, index, indices_of, total, volume
from opwright.ir.node import Node, rewrite
from opwright.ir.reductions import bound_axes
from opwright.ir.sizes import Sizes
from opwright.schedule.fusion import Fuser, Group, Role
from opwright.schedule.kernel import PART, Buffer, Kernel, Write
from opwright.schedule.layout import Order, Orders, StrideClass, dense_strides, input_strides
from opwright.schedule.limits import PARALLEL_WORK, REUSE, SUM_BLOCK, TASKS_PER_CORE, TINY
from opwright.schedule.overwrites import can_overwrite
from opwright.schedule.products import factors_of
from opwright.schedule.segments import segment_of
from opwright.schedule.statements import Inliner, Statement
from opwright.schedule.storage import choose_stored, continued_scatters
from opwright.schedule.summands import summed_products
from opwright.schedule.target import Target
from opwright.schedule.traits import is_tiny
from opwright.schedule.turning import operand_to_turn

_LONGEST_STRIP = 1024  # rows of a column reduction that stay in cache for a second pass
_LONGEST_PANEL = 4096  # terms of a tiled reduction whose packed operand stays in cache
_LONGEST_TEAM_ROW = 1 << 15


class _Copy(Definition):
    """An output that repeats an input or another output."""

    position: int
    shape: Shape
    dtype: DType


class _Turned(Definition):
    """A copy of a tensor, with its dimensions in another order in memory."""

    of: Definition
    order: Order
    shape: Shape
    dtype: DType


class _Partials(Definition):
    """The results of a reduction over each part of its range, indexed by part first."""

    of: Definition
    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Allocation:
    buffer: Buffer
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered inputs first, then outputs, then temporaries."""

    outputs: tuple[Allocation, ...]
    temporaries: tuple[Allocation, ...]
    # Each kernel, and the size that stands for its number of parts in the shapes and the kernels after it.
    kernels: tuple[tuple[Kernel, Size], ...]


@dataclass(frozen=True)
class Call:
    """How the tensors of a call lie in memory."""

    classes: tuple[StrideClass, ...]
    into: tuple[int | None, ...] = ()  # for the leading outputs, the input that each is written over
    on_host: frozenset[int] = frozenset()  # inputs of one element that reach a device by value


def plan(program: Program, call: Call, sizes: Sizes, target: Target) -> Plan:
    """An output that cannot be written over its input in step is made elsewhere, and copied there last."""
    postponed: set[int] = set()
    while True:
        planned = _Planner(program, call, sizes, target).plan(postponed)
        kernels = [kernel for kernel, _ in planned.kernels]
        slots = {k: (j, planned.outputs[k].buffer.slot) for k, j in enumerate(call.into) if j is not None}
        unsafe = {position for position, pair in slots.items() if not can_overwrite(kernels, *pair)}
        if not unsafe:
            return _with_slots(planned, {new: old for old, new in slots.values()}) if slots else planned
        postponed |= unsafe


def _with_slots(planned: Plan, slots: dict[int, int]) -> Plan:
    def moved(buffer: Buffer) -> Buffer:
        return Buffer(slots.get(buffer.slot, buffer.slot), buffer.dtype, buffer.layout)

    kernels = []
    for kernel, count in planned.kernels:
        read = {buffer.slot: buffer for buffer in kernel.sources}
        buffers = [*read.values(), *(write.buffer for write in kernel.writes)]
        kernel = kernel.rewritten({b: read.get(slots[b.slot]) or moved(b) for b in buffers if b.slot in slots})
        writes = tuple(w for w in kernel.writes if w.reducer or w.value is not w.buffer.at([w.offset]))
        kernels += [(replace(kernel, writes=writes), count)] if writes else []
    outputs = tuple(replace(output, buffer=moved(output.buffer)) for output in planned.outputs)
    return Plan(outputs, planned.temporaries, tuple(kernels))


class _Planner:
    def __init__(self, program: Program, call: Call, sizes: Sizes, target: Target) -> None:
        self.program = program
        self.into = {position: slot for position, slot in enumerate(call.into) if slot is not None}
        self.sizes = sizes
        self.target = target
        self.orders = Orders(program, call.classes)
        self.fuser = Fuser(sizes, target)
        self.part_counts: dict[Group, Size] = {}
        self.memory: dict[Definition, Allocation] = {}
        for tensor in program.inputs:
            self._allocate(tensor, tensor.shape, input_strides(tensor, call.classes[tensor.slot]))

    def plan(self, postponed: set[int]) -> Plan:
        program = self.program
        never_read = summed_products(program, self.sizes)
        stored = choose_stored(program, never_read, self.sizes, self.target)
        inliner = Inliner(program.definitions, set(stored) - never_read, self.sizes, self.target)
        statements = []
        last = continued_scatters(program)
        for tensor in stored:
            target = last.get(tensor, tensor)
            if isinstance(tensor, Scatter) and tensor.initial not in last:
                statements.append(inliner.whole(target, tensor.initial))
            statements.append(replace(inliner.statement(tensor), target=target))
        results: list[Definition] = []
        copies = []
        for position, (output, strides) in enumerate(zip(program.outputs, self.orders.output_strides(), strict=True)):
            is_copied = output in self.memory or position in postponed
            results.append(_Copy(position, output.shape, output.dtype) if is_copied else output)
            if position in postponed:
                aside = _Copy(-1 - position, output.shape, output.dtype)
                statements.append(inliner.whole(aside, output))
                indices = indices_of(output.shape)
                copies.append(Statement(results[-1], indices, bound_axes(indices), aside.element))
            elif is_copied:
                statements.append(inliner.whole(results[-1], output))
            if position in self.into:
                strides = self.memory[program.inputs[self.into[position]]].strides
            self._allocate(results[-1], output.shape, strides)

        copies = _needed(copies, results)
        statements = _needed(statements, [*results, *(copy.loads[0].source for copy in copies)])
        spread = {load.source for s in statements for load in s.loads if load.axes < set(s.axes + s.over)}
        for statement in statements:
            self._fuse(statement, statement.target in spread)

        afterwards = Fuser(self.sizes, self.target)
        for copy in copies:
            afterwards.add(copy)

        groups = self.fuser.groups() + afterwards.groups()
        read = {load.source for group in groups for member, _ in group.members for load in member.loads}
        kernels = [(self._kernel(group, read).rewritten(inliner.fixed), self._part_count(group)) for group in groups]
        allocations = list(self.memory.values())[len(program.inputs) :]
        outputs, temporaries = allocations[: len(results)], allocations[len(results) :]
        return Plan(tuple(outputs), tuple(temporaries), tuple(entry for entry in kernels if entry[0].writes))

    def _fuse(self, statement: Statement, is_broadcast: bool) -> None:
        if statement.reducer is None or not statement.over:
            self.fuser.add(
                statement, Role.SCATTER if statement.reducer or isinstance(statement.target, Scan) else Role.PLAIN
            )
            return
        pairwise = self._is_pairwise(statement)
        if self.target.has_blas and factors_of(statement.reducer, statement.over, statement.value, self.sizes):
            self.fuser.add(statement, Role.APART, pairwise)
            return
        if pairwise and not self.target.groups:
            statement = self._with_turned_operand(statement)
        assert statement.reducer
        is_segmented = segment_of(statement.reducer, statement.over, statement.value) is not None
        if statement.reducer.finds_position or is_segmented or not self._wants_parts(statement, pairwise, is_broadcast):
            self.fuser.add(statement, pairwise=pairwise)
            return
        tensor = statement.target
        partials = _Partials(tensor, (index(PART), *tensor.shape), tensor.dtype)
        partial = replace(statement, target=partials, indices=(index(PART), *statement.indices))
        parts = index(self._part_count(self.fuser.add(partial, Role.PARTIAL, pairwise)))
        inner = self._strides(tensor)
        if not self.target.groups and any(map(is_tiny, statement.axes)):  # whole vectors, where a result interleaves
            order = sorted(self.orders.of(tensor), key=lambda dim: not is_tiny(axes_of(tensor.shape)[dim]))
            inner = dense_strides(tensor.shape, tuple(order))
        self._allocate(partials, (parts, *tensor.shape), (tensor.numel, *inner))
        part, indices = Axis("p", parts), indices_of(tensor.shape)
        value = partials.at((index(part), *indices))
        finish = Statement(tensor, indices, bound_axes(indices), value, statement.reducer, (part,))
        self.fuser.add(finish, Role.FINISH)

    def _with_turned_operand(self, statement: Statement) -> Statement:
        if (found := operand_to_turn(statement, self._offset, self.sizes)) is None:
            return statement
        load, order = found
        source = load.source
        turned, indices = _Turned(source, order, source.shape, source.dtype), indices_of(source.shape)
        if turned not in self.memory:
            self._allocate(turned, source.shape, dense_strides(source.shape, order))
            self.fuser.add(Statement(turned, indices, bound_axes(indices), source.element), Role.APART)
        return statement.substituted({load: turned.at(load.indices, load.mask)})

    def _is_pairwise(self, statement: Statement) -> bool:
        if not statement.axes or not statement.loads:
            return False
        domain = statement.axes + statement.over

        def is_reused(load: Load) -> bool:
            missing = volume(set(domain) - load.axes)
            if any(map(reads_data, load.indices)):  # the same rows of a table come up again and again
                return self.sizes.at_least(volume(domain), load.source.numel * REUSE)
            if missing is ONE:  # overlapping windows
                return self.sizes.at_least(volume(domain), load.source.numel * REUSE * 8)
            return bool(statement.nested) or self.sizes.at_least(missing, REUSE)

        return all(map(is_reused, statement.loads))

    def _wants_parts(self, statement: Statement, pairwise: bool, is_broadcast: bool) -> bool:
        """Parts give threads work when results are few, and let a column sum read its rows in order."""
        at_least = self.sizes.at_least
        results, terms = volume(statement.axes), volume(statement.over)
        tasks = TASKS_PER_CORE * self.target.cores
        if not at_least(results * terms, 2 * PARALLEL_WORK) or not at_least(terms, SUM_BLOCK):
            return False
        if pairwise and self.target.groups:
            sides = sum(not at_least(TINY, axis.extent) for axis in statement.axes)
            return at_least(terms, 1024) and not at_least(results, self.target.cores * (4096 if sides > 1 else 1))
        if pairwise:
            long = [axis for axis in statement.axes if not at_least(TINY, axis.extent)]
            if not at_least(results, tasks * (16 if len(long) < 2 else 256)):
                return at_least(terms, _LONGEST_PANEL)
            packed = len(long) > 1 and not statement.nested and not at_least(_LONGEST_PANEL, terms)
            return packed and at_least(self.program.budget * (_LONGEST_PANEL // 4), results * terms)
        if self.target.groups:  # a whole work-group can share one result
            if at_least(terms, _LONGEST_TEAM_ROW) and not at_least(results, tasks):
                return True
        elif not at_least(results, tasks):
            return True
        widest = max(statement.loads, key=lambda load: sum(not is_tiny(axis) for axis in load.axes), default=None)
        if widest is None:
            return False
        offset = self._offset(widest.source, widest.indices)
        across = [axis for axis in statement.axes if offset.stride(axis) is ONE]
        if any(offset.stride(axis) is ONE for axis in statement.over) or not across:
            return False
        if not self.target.groups and at_least(TINY, volume(across)):  # it is unrolled, and the rows are read in order
            return False
        if self.target.groups and (at_least(results, tasks * 256) or not at_least(terms, 4 * SUM_BLOCK)):
            return False
        return not is_broadcast or not at_least(_LONGEST_STRIP, terms)

    def _kernel(self, group: Group, read: set[Definition]) -> Kernel:
        writes = []
        for statement, role in group.members:
            tensor = statement.target
            if tensor not in self.memory and tensor in read:
                self._allocate(tensor, tensor.shape, self._strides(tensor))
            if tensor in self.memory:
                place = self.memory[tensor].buffer, self._offset(tensor, statement.indices)
                if role in (Role.PARTIAL, Role.SCATTER):
                    loops = statement.axes + statement.over
                    writes.append(Write(*place, loops, statement.value, statement.mask, statement.reducer, FALSE))
                else:
                    writes.append(Write(*place, statement.axes, statement.result, TRUE, None, FALSE))

        def flatten(original: Node, node: Node) -> Node:
            if not isinstance(node, Load) or isinstance(node.source, Buffer):
                return node
            return self.memory[node.source].buffer.at([self._offset(node.source, node.indices)], node.mask)

        flat = rewrite(writes, flatten, enter=is_local)
        scatters = group.role is Role.SCATTER
        return Kernel(tuple(flat[write] for write in writes), group.rows, group.summed, group.pairwise, scatters)

    def _part_count(self, group: Group) -> Size:
        return self.part_counts.setdefault(group, Size(f"parts{len(self.part_counts)}"))

    def _allocate(self, tensor: Definition, shape: Shape, strides: Shape) -> None:
        layout = tuple(pair for pair in zip(shape, strides, strict=True) if pair[0] is not ONE)
        self.memory[tensor] = Allocation(Buffer(len(self.memory), tensor.dtype, layout), shape, strides)

    def _strides(self, tensor: Definition) -> Shape:
        if tensor in self.memory:
            return self.memory[tensor].strides
        return dense_strides(tensor.shape, self.orders.of(tensor))

    def _offset(self, tensor: Definition, indices: Shape) -> Index:
        return total(position * stride for position, stride in zip(indices, self._strides(tensor), strict=True))


def _needed(statements: list[Statement], results: Sequence[Definition]) -> list[Statement]:
    """Without those that are empty, and those that only a gradient would have read."""
    wanted = set(results)
    kept = []
    for statement in reversed(statements):
        if statement.target in wanted and volume(statement.axes) is not ZERO and statement.target.numel is not ZERO:
            kept.append(statement)
            wanted.update(load.source for load in statement.loads if not isinstance(load.source, Input))
    return kept[::-1]
