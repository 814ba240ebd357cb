"""Bufferisation: each fusion group becomes a kernel, whose loads and writes are offsets into flat buffers."""

from dataclasses import replace

from opwright.ir.convolutions import Convolution, Side
from opwright.ir.definitions import Definition, Load, is_local
from opwright.ir.expressions import FALSE, TRUE
from opwright.ir.kernel.nodes import Buffer, Kernel, Write
from opwright.ir.kernel.steps import Convolve, OpaqueStep, Repeat, RunSweep
from opwright.ir.loops import Sweep
from opwright.ir.node import Node, rewrite
from opwright.plan.buffers import Buffers
from opwright.plan.draft import Draft
from opwright.plan.fusion import Fusibility, FusionGroup
from opwright.plan.statements import OpaqueStatement


def bufferise(draft: Draft) -> None:
    read = {load.source for group in draft.groups for member, _ in group.members for load in member.loads}
    read.update(
        tensor for group in draft.groups if group.opaque for tensor in (*group.opaque.operands, *group.opaque.targets)
    )
    for group in draft.groups:
        if group.opaque:
            draft.steps.append(_opaque_step(group.opaque, draft))
            continue
        kernel, count = _kernel(group, read, draft.buffers).rewritten(draft.fixed_sizes), draft.split_count(group)
        if kernel.writes:
            draft.steps.append(replace(kernel, split_count=count))


def _opaque_step(statement: OpaqueStatement, draft: Draft) -> OpaqueStep:
    work = statement.work
    operands, results = (tuple(map(draft.buffers.place, side)) for side in (statement.operands, statement.targets))
    if isinstance(work, Convolution):
        return Convolve(operands, results, Side(work.side), work.window)
    if isinstance(work, Sweep):
        return RunSweep(operands, results, work.nest)
    on_host = frozenset(n for n, tensor in enumerate(operands, len(results)) if tensor.slot in draft.layout.on_host)
    return Repeat(operands, results, work.body, work.rows, work.step, work.stacked, on_host)


def _kernel(group: FusionGroup, read: set[Definition], buffers: Buffers) -> Kernel:
    writes = []
    for statement, fusibility in group.members:
        tensor = statement.target
        if tensor in read:
            buffers.place(tensor)
        if tensor in buffers:
            place = buffers[tensor], buffers.offset(tensor, statement.indices)
            if fusibility in (Fusibility.PARTIAL, Fusibility.SCATTER):
                loops = statement.axes + statement.over
                writes.append(Write(*place, loops, statement.value, statement.mask, statement.reducer, FALSE))
            else:
                writes.append(Write(*place, statement.axes, statement.result, TRUE, None, FALSE))

    def flatten(original: Node, node: Node) -> Node:
        if not isinstance(node, Load) or isinstance(node.source, Buffer):
            return node
        return buffers[node.source].at([buffers.offset(node.source, node.indices)], node.mask)

    flat = rewrite(writes, flatten, enter=is_local)
    scatters = group.fusibility is Fusibility.SCATTER
    return Kernel(tuple(flat[write] for write in writes), group.rows, group.summed, group.pairwise, scatters)
