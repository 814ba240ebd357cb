"""What the planner hands to the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opwright.ir.definitions import Definition
from opwright.ir.index import Index
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.kernel.steps import KernelNest, OpaqueStep, Strided
from opwright.ir.loops import Trips

Step = Kernel | OpaqueStep | KernelNest[Any] | Trips[Any]


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered inputs first, then outputs, then temporaries."""

    outputs: tuple[Strided, ...]
    temporaries: tuple[Strided, ...]
    steps: tuple[Step, ...]
    scratch_elements: Index  # the most that one of a kernel's stages may hold
    slots: Mapping[Definition, int]  # where each stored definition is
    needs_same_bits: bool  # the sums of its kernels may be compared with those that a nest has computed
