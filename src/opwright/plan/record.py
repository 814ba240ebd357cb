"""What the planner hands to the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass

from opwright.ir.definitions import Definition
from opwright.ir.index import Index
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.kernel.steps import OpaqueStep, Strided


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered inputs first, then outputs, then temporaries."""

    outputs: tuple[Strided, ...]
    temporaries: tuple[Strided, ...]
    steps: tuple[Kernel | OpaqueStep, ...]
    scratch_elements: Index  # the most that one of a kernel's stages may hold
    slots: Mapping[Definition, int]  # where each stored definition is
