"""Writing an output over an input."""

from collections.abc import Sequence
from dataclasses import replace

from opwright.ir.definitions import Load, loads_in
from opwright.ir.index import Index
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.kernel.steps import OpaqueStep
from opwright.plan.record import Plan


def can_overwrite(steps: Sequence[Kernel | OpaqueStep], old: int, new: int) -> bool:
    """Whether every element in slot `old` is read for the last time by whoever then writes it in slot `new`."""
    is_written = False
    for kernel in steps:
        if isinstance(kernel, OpaqueStep):
            if new in kernel.slots or (is_written and old in kernel.slots):
                return False
            continue
        sources = [buffer for buffer in kernel.sources if buffer.slot == old]
        loads = [node for node in kernel.nodes if isinstance(node, Load) and node.source in sources]
        offsets = {write.offset for write in kernel.writes if write.buffer.slot == new}
        if loads and (is_written or (offsets and not _reads_in_step(kernel, loads, offsets))):
            return False
        is_written |= bool(offsets)
    return True


def with_slots(planned: Plan, slots: dict[int, int]) -> Plan:
    """With some buffers moved to other slots, and without the copies that this makes idle."""

    def moved(buffer: Buffer) -> Buffer:
        return Buffer(slots.get(buffer.slot, buffer.slot), buffer.dtype, buffer.layout)

    steps: list[Kernel | OpaqueStep] = []
    for kernel in planned.steps:
        if isinstance(kernel, OpaqueStep):
            steps.append(kernel)
            continue
        read = {buffer.slot: buffer for buffer in kernel.sources}
        kernel = kernel.rewritten({b: read.get(slots[b.slot]) or moved(b) for b in kernel.buffers if b.slot in slots})
        writes = tuple(w for w in kernel.writes if w.reducer or w.value is not w.buffer.at([w.offset]))
        steps += [replace(kernel, writes=writes)] if writes else []
    outputs = tuple(replace(output, slot=slots.get(output.slot, output.slot)) for output in planned.outputs)
    homes = {tensor: slots.get(slot, slot) for tensor, slot in planned.slots.items()}
    return replace(planned, outputs=outputs, steps=tuple(steps), slots=homes)


def _reads_in_step(kernel: Kernel, loads: list[Load], offsets: set[Index]) -> bool:
    if kernel.scatters or kernel.summed or len({frozenset(write.loops) for write in kernel.writes}) > 1:
        return False
    return {load.indices[0] for load in loads} == offsets and set(loads).isdisjoint(loads_in(kernel.reductions))
