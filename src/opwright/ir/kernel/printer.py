"""A kernel as text: a line for each stage and each write, with the loops that it runs in."""

from collections.abc import Sequence

from opwright.ir.expressions import TRUE
from opwright.ir.index import Axis
from opwright.ir.kernel.nodes import Accumulation, Kernel, MatrixProduct, SharedTile, Stage, StageLoad
from opwright.ir.node import Node
from opwright.ir.printer import format_node


def format_kernel(kernel: Kernel) -> str:
    """Buffers are named by their slots."""
    stages = {node: f"stage{n}" for n, node in enumerate(node for node in kernel.nodes if isinstance(node, Stage))}

    def text(root: Node) -> str:
        return format_node(root, lambda buffer: f"buffer{buffer.fields[0]}", own_text)

    def own_text(node: Node) -> str | None:
        if isinstance(node, MatrixProduct):
            return f"{node.instruction.name.lower()}_mma({', '.join(map(text, node.registers))} if {text(node.mask)})"
        return f"{stages[node.stage]}[{', '.join(map(text, node.indices))}]" if isinstance(node, StageLoad) else None

    def loops(axes: Sequence[Axis]) -> str:
        return f"for {', '.join(axis.name for axis in axes)}: " if axes else ""

    lines = [f"axes {', '.join(f'{axis.name} < {text(axis.extent)}' for axis in kernel.axes)}"] if kernel.axes else []
    for stage, name in stages.items():
        place = text(stage.place) if isinstance(stage, SharedTile) else ", ".join(axis.name for axis in stage.over)
        reducer = stage.reducer if isinstance(stage, Accumulation) else ""
        lines.append(f"{loops(stage.loops)}{name}[{place}] {reducer}= {text(stage.body)}")
    for write in kernel.writes:
        condition = "" if write.mask is TRUE else f"if {text(write.mask)}: "
        place = f"buffer{write.buffer.slot}[{text(write.offset)}]"
        lines.append(f"{loops(write.loops)}{condition}{place} {write.reducer or ''}= {text(write.value)}")
    return "\n".join(lines)
