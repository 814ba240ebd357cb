"""Writing an output over an input."""

from collections.abc import Sequence

from opwright.ir.definitions import Load, loads_in
from opwright.ir.index import Index
from opwright.schedule.kernel import Kernel


def can_overwrite(kernels: Sequence[Kernel], old: int, new: int) -> bool:
    """Whether every element in slot `old` is read for the last time by whoever then writes it in slot `new`."""
    is_written = False
    for kernel in kernels:
        sources = [buffer for buffer in kernel.sources if buffer.slot == old]
        loads = [node for node in kernel.nodes if isinstance(node, Load) and node.source in sources]
        offsets = {write.offset for write in kernel.writes if write.buffer.slot == new}
        if loads and (is_written or (offsets and not _reads_in_step(kernel, loads, offsets))):
            return False
        is_written |= bool(offsets)
    return True


def _reads_in_step(kernel: Kernel, loads: list[Load], offsets: set[Index]) -> bool:
    if kernel.scatters or kernel.summed or len({frozenset(write.loops) for write in kernel.writes}) > 1:
        return False
    return {load.indices[0] for load in loads} == offsets and set(loads).isdisjoint(loads_in(kernel.reductions))
