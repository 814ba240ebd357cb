"""Writing an output over an input.

A chain of scatters that starts from the input runs in its memory, and touches nothing else. Any other output is planned
in a slot of its own, which becomes the input's if `can_overwrite` finds that safe.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from graphlib import TopologicalSorter

from opwright.ir.definitions import Definition, Input, Load, Program, Scatter, loads_in, reads_data
from opwright.ir.dtypes import DType
from opwright.ir.expressions import TRUE
from opwright.ir.index import Index, Shape, in_order, index, indices_of, substitute, volume
from opwright.ir.inversion import invert
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.patches import LAST
from opwright.ir.reductions import bound_axes
from opwright.ir.sizes import Sizes
from opwright.plan.record import Plan
from opwright.plan.record import Step as PlannedStep
from opwright.plan.statements import OpaqueStatement, Statement

Step = Statement | OpaqueStatement


@dataclass(frozen=True)
class Overwrite(Statement):
    """A scatter into the memory of an earlier version of its target."""

    after: tuple[Definition, ...] = ()  # that version, and then what is computed from it

    @staticmethod
    def of(statement: Statement, version: Definition) -> "Overwrite":
        return Overwrite(
            **{field.name: getattr(statement, field.name) for field in fields(statement)}, after=(version,)
        )

    @cached_property
    def loads(self) -> list[Load]:
        """It waits for those as it does for what it reads."""
        return loads_in([self.value, self.mask, *self.indices, *(tensor.element for tensor in self.after)])


class _Snapshot(Definition):
    """What is still needed of a version that is about to be overwritten."""

    version: Definition
    number: int
    shape: Shape
    dtype: DType


def scattered_inputs(program: Program, into: Sequence[int | None]) -> dict[Definition, Input]:
    """The scatters that lead from an input to the output which is written over it, and that input."""
    found: dict[Definition, Input] = {}
    for tensor, slot in zip(program.outputs, into, strict=False):
        chain = []
        while isinstance(tensor, Scatter):
            chain.append(tensor)
            tensor = tensor.initial
        if slot is not None and tensor is program.inputs[slot]:
            found.update(dict.fromkeys(chain, program.inputs[slot]))
    return found


def in_safe_order(statements: list[Step], sizes: Sizes) -> list[Step]:
    """Each overwrite comes as late as it can. What must read the old version later still is given a snapshot."""
    if not any(isinstance(statement, Overwrite) for statement in statements):
        return statements
    writers: dict[Definition, list[int]] = defaultdict(list)
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for number, statement in enumerate(statements):
        waits = statement.after if isinstance(statement, Overwrite) else ()
        sorter.add(number, *(n for t in (*_sources(statement), *waits, *_targets(statement)) for n in writers[t]))
        for target in _targets(statement):
            writers[target].append(number)
    sorter.prepare()
    pending, ordered, ready = dict(enumerate(statements)), list[Step](), set[int]()
    while sorter.is_active():
        ready.update(sorter.get_ready())
        number = min(ready, key=lambda n: (isinstance(pending[n], Overwrite), n))
        if isinstance(overwrite := pending[number], Overwrite):
            (version,) = overwrite.after
            ordered += _snapshots(version, pending, sizes)
            readers = [target for earlier in ordered if version in _sources(earlier) for target in _targets(earlier)]
            pending[number] = replace(pending[number], after=(version, *readers))  # type: ignore[call-arg]
        ordered.append(pending.pop(number))
        ready.remove(number)
        sorter.done(number)
    return ordered


def _snapshots(version: Definition, pending: dict[int, Step], sizes: Sizes) -> Iterator[Statement]:
    """Their statements. Those that are `pending` are made to read them in place of `version`."""
    unwritten = {target for statement in pending.values() for target in _targets(statement)}
    whole, is_wholly_read = _Snapshot(version, 0, version.shape, version.dtype), False
    parts: dict[Load, Load] = {}
    for number, statement in pending.items():
        if version not in _sources(statement) or _updates_in_step(statement, version):
            continue
        if isinstance(statement, OpaqueStatement):
            operands = tuple(whole if operand is version else operand for operand in statement.operands)
            pending[number], is_wholly_read = replace(statement, operands=operands), True
            continue
        while loads := [node for node in statement.nodes if isinstance(node, Load) and node.source is version]:
            load = loads[-1]  # one that is in no other's indices
            axes = in_order(load.axes)
            is_known = not any(axis.extent.axes for axis in axes) and unwritten.isdisjoint(
                x.source for x in loads_in([load])
            )
            if load not in parts and is_known and sizes.at_least(version.numel, volume(axes)):
                part = _Snapshot(version, 1 + len(parts), tuple(axis.extent for axis in axes), version.dtype)
                own = indices_of(part.shape)
                yield Statement(part, own, bound_axes(own), substitute(load, dict(zip(axes, own, strict=True))))
                parts[load] = Load(part, tuple(map(index, axes)), TRUE)
            is_wholly_read |= load not in parts
            statement = statement.substituted({load: parts.get(load, Load(whole, load.indices, load.mask))})
        pending[number] = statement
    if is_wholly_read:
        yield Statement(whole, own := indices_of(whole.shape), bound_axes(own), version.element)


def _updates_in_step(statement: Step, version: Definition) -> bool:
    """Whether it overwrites `version`, and each point reads there only the place that it alone writes."""
    if not isinstance(statement, Overwrite) or statement.after != (version,) or statement.nested:
        return False
    loads = [node for node in statement.nodes if isinstance(node, Load) and node.source is version]
    if statement.reducer is not LAST or any(load.indices != statement.indices for load in loads):
        return False
    inverse = (
        None if any(map(reads_data, statement.indices)) else invert(statement.indices, version.shape, statement.axes)
    )
    return inverse is not None and not inverse.over


def _sources(statement: Step) -> Sequence[Definition]:
    if isinstance(statement, OpaqueStatement):
        return statement.operands
    return [node.source for node in statement.nodes if isinstance(node, Load)]


def _targets(statement: Step) -> Sequence[Definition]:
    return statement.targets if isinstance(statement, OpaqueStatement) else (statement.target,)


def can_overwrite(steps: Sequence[PlannedStep], old: int, new: int) -> bool:
    """Whether every element in slot `old` is read for the last time by whoever then writes it in slot `new`."""
    is_written = False
    for kernel in steps:
        if not isinstance(kernel, Kernel):
            if new in kernel.slots or (is_written and old in kernel.slots):
                return False
            continue
        sources = [buffer for buffer in kernel.sources if buffer.slot == old]
        loads = [node for node in kernel.nodes if isinstance(node, Load) and node.source in sources] if sources else []
        offsets = {write.offset for write in kernel.writes if write.buffer.slot == new}
        if loads and (is_written or (offsets and not _reads_in_step(kernel, loads, offsets))):
            return False
        is_written |= bool(offsets)
    return True


def with_slots(planned: Plan, slots: dict[int, int]) -> Plan:
    """With some buffers moved to other slots, and without the copies that this makes idle."""

    def moved(buffer: Buffer) -> Buffer:
        return Buffer(slots.get(buffer.slot, buffer.slot), buffer.dtype, buffer.layout)

    steps: list[PlannedStep] = []
    for kernel in planned.steps:
        if not isinstance(kernel, Kernel):
            steps.append(kernel)
            continue
        read = {buffer.slot: buffer for buffer in kernel.sources}
        kernel = kernel.rewritten({b: read.get(slots[b.slot]) or moved(b) for b in kernel.buffers if b.slot in slots})
        writes = tuple(w for w in kernel.writes if w.reducer or w.value is not w.buffer.at([w.offset]))
        writes = tuple(w.changed(reducer=None) if w.reducer is LAST else w for w in writes)  # they are made in order
        steps += [replace(kernel, writes=writes)] if writes else []
    outputs = tuple(replace(output, slot=slots.get(output.slot, output.slot)) for output in planned.outputs)
    homes = {tensor: slots.get(slot, slot) for tensor, slot in planned.slots.items()}
    return replace(planned, outputs=outputs, steps=tuple(steps), slots=homes)


def _reads_in_step(kernel: Kernel, loads: list[Load], offsets: set[Index]) -> bool:
    if kernel.scatters or kernel.summed or len({frozenset(write.loops) for write in kernel.writes}) > 1:
        return False
    return {load.indices[0] for load in loads} == offsets and set(loads).isdisjoint(loads_in(kernel.reductions))
