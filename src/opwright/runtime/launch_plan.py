"""All that a launcher needs of a compiled program, as plain data. Sizes stay symbolic."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opwright.ir.dtypes import DType
from opwright.ir.expressions import Expr
from opwright.ir.index import Index
from opwright.ir.kernel.steps import OpaqueStep, Strided
from opwright.ir.loops import Trips, leaves
from opwright.ir.sizes import SizeValues

_THREAD_WORK = 1 << 18  # operations on single elements that repay waking a thread


@dataclass(frozen=True)
class BufferUse:
    dtype: DType
    span: Index  # elements, from the first to the last
    is_written: bool


@dataclass(frozen=True)
class CKernel:
    """A kernel in OpenCL C or CUDA C, without the prelude that a program needs once."""

    name: str
    text: str
    helpers: tuple[str, ...]
    buffers: tuple[int, ...]  # slots
    by_value: tuple[int, ...]
    has_status: bool
    packed: tuple[int, ...] = ()  # the slots that follow `buffers`
    has_numbers_in_buffer: bool = False


@dataclass(frozen=True)
class KernelLaunch:
    """A generated kernel and its arguments. The `abi.py` of its language says how they are passed."""

    code: str | CKernel  # LLVM IR, or C
    buffers: Mapping[int, BufferUse]  # by slot
    scalars: tuple[Expr, ...]  # in terms of the call's floats
    integers: tuple[Index, ...]
    tasks: Index
    work: Index  # roughly, in operations on one element
    items: int = 1  # of a work-group
    scratch_bytes: Index | None = None  # for each thread or work-group
    needs_alignment: bool = False  # of its buffers, to 16 bytes
    may_use_tf32: bool = False  # where PyTorch's setting allows

    @property
    def slots(self) -> list[int]:
        return list(self.buffers)

    def grain(self, values: SizeValues) -> int:
        """The fewest tasks that are worth a thread of a CPU."""
        tasks = self.tasks.evaluate(values)
        grain = min(tasks, -(-_THREAD_WORK * tasks // max(1, self.work.evaluate(values))))
        return tasks if tasks < 2 * grain else grain


Step = KernelLaunch | OpaqueStep | Trips[Any]


@dataclass(frozen=True)
class LaunchPlan:
    """Slots are numbered inputs first. An output that is written over an input has that input's slot."""

    inputs: int
    allocations: Mapping[int, Strided]  # of the other slots
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @property
    def kernels(self) -> list[KernelLaunch]:
        return [step for step in leaves(self.steps) if isinstance(step, KernelLaunch)]
