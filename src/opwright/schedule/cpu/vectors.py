"""How many lanes a kernel's vectors have."""

from opwright.ir.definitions import Load
from opwright.ir.dtypes import BOOL
from opwright.ir.expressions import Apply
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.primitives import CAST
from opwright.target import Target


def lanes(kernel: Kernel, target: Target) -> int:
    """Enough to fill a register with the narrowest arithmetic, if the widest then takes no more than two."""
    widths = [
        node.dtype.compute.size
        for node in kernel.nodes
        if isinstance(node, Apply | Load) and node.axes and node.dtype is not BOOL
        if not (isinstance(node, Apply) and node.primitive is CAST and node.dtype.is_integer)
    ] or [4]
    return min(target.most_lanes, target.vector_bytes // max(min(widths), max(widths) // 2))
