"""What the planner hands to the scheduler."""

from dataclasses import dataclass

from opwright.ir.index import Size
from opwright.ir.kernel.nodes import Kernel
from opwright.plan.buffers import Allocation


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered inputs first, then outputs, then temporaries."""

    outputs: tuple[Allocation, ...]
    temporaries: tuple[Allocation, ...]
    # Each kernel, and the size that stands for its number of splits in the shapes and the kernels after it.
    kernels: tuple[tuple[Kernel, Size], ...]
