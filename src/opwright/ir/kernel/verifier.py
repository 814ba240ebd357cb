"""The rules that every kernel obeys, before and after each pass. A breach is a bug in the pass that made it."""

from collections.abc import Collection

from opwright.errors import OpwrightError
from opwright.ir.definitions import Carry, Load
from opwright.ir.dtypes import BOOL
from opwright.ir.index import Axis
from opwright.ir.kernel.nodes import Buffer, Kernel, MatrixSum, SharedTile, StageLoad
from opwright.ir.reductions import Reduce
from opwright.ir.verifier import type_error


def verify_kernel(kernel: Kernel, launched: Collection[Axis] = ()) -> None:
    """The `launched` axes number work-groups, work-items or registers, and need no loop to bind them."""
    _require(bool(kernel.writes), "it writes nothing")
    for write in kernel.writes:
        used = frozenset().union(*(part.axes for part in (write.offset, write.value, write.mask, write.fresh)))
        _require(used.issubset([*write.loops, *launched]), "an axis is unbound")
        _require(len(set(write.loops)) == len(write.loops), "a loop is opened twice")
        _require(write.value.dtype is write.buffer.dtype, "a value is written to a buffer of another type")
        _require(write.mask.dtype is BOOL and write.fresh.dtype is BOOL, "a mask is not boolean")
    for node in kernel.nodes:
        if isinstance(node, Load):
            _require(isinstance(node.source, Buffer) and len(node.indices) == 1, "a load is not at a buffer's offset")
        elif isinstance(node, StageLoad):
            rank = 1 if isinstance(node.stage, SharedTile) else len(node.stage.over)
            _require(len(node.indices) == rank, "a stage is read with the wrong number of indices")
        elif isinstance(node, Reduce):
            _require(bool(node.over) or isinstance(node, MatrixSum), "a reduction has no axis")
        _require(not isinstance(node, Carry), "a carry is left from a scan")
        if breach := type_error(node):
            _require(False, breach)


def _require(holds: bool, breach: str) -> None:
    if not holds:
        raise OpwrightError(f"invalid kernel: {breach}")
