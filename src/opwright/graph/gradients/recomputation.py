"""A gradient graph that computes the forward values again, so that they are not kept."""

from dataclasses import replace

from opwright.compiler.lock import COMPILING
from opwright.graph.building.calls import call
from opwright.graph.building.recording import graph_output
from opwright.graph.core.composition import compose
from opwright.graph.core.graphs import GraphNode, Tensor
from opwright.graph.core.nodes import Call, Collective, Compute, has_effects
from opwright.graph.core.tensors import graph_input
from opwright.graph.gradients.connections import ExpectedConnectionType, GradGraphInfo
from opwright.graph.gradients.tape import Tape


def with_recomputation(original: GradGraphInfo) -> tuple[GradGraphInfo, dict[Tensor, Tensor]]:
    """The new graph, and what it passes for each input of the original."""
    forward = original.forward_graph
    info = GradGraphInfo(forward, forward.ir.create_empty_graph(f"{original.graph.name}_recompute"))
    info.outputs = original.outputs
    passed: dict[Tensor, Tensor] = {}
    needed: dict[Tensor, Tensor] = {}
    for own, connection in original.connections.items():
        if connection.connection_type is ExpectedConnectionType.FwdGrad:
            passed[own] = info.add_gradient_input(connection.fwd_tensor)
        else:
            needed[own] = connection.fwd_tensor
    with info.graph, COMPILING:
        replayed = _replay(info, set(needed.values()) - set(forward.inputs))
        for own, tensor in needed.items():
            passed[own] = info.forward_value(tensor) if tensor in forward.inputs else replayed[tensor]
        for own in original.graph.inputs:
            if own not in passed:  # accumulators
                passed[own] = graph_input(own.shape, own.dtype, own.name, own in original.graph.by_ref)
        for output in call(original.graph, inputs_dict=passed):
            graph_output(output)
    return info, passed


def _replay(info: GradGraphInfo, needed: set[Tensor]) -> dict[Tensor, Tensor]:
    """Adds the forward steps that `needed` come from. What came from the host, or from an update, is kept instead."""
    tape = Tape(info.forward_graph)
    steps: list[tuple[int, GraphNode | None, list[Tensor]]] = []
    for position, stage in reversed(list(enumerate(tape.stages))):
        if needed.isdisjoint(tape.writes[position]):
            continue
        node = compose(stage, needed) if isinstance(stage[0], Compute) else stage[0]
        is_pure_call = isinstance(node, Call) and not (node.modified or has_effects(node))
        can_repeat = is_pure_call or isinstance(node, Compute | Collective)
        steps.append((position, node if can_repeat else None, [tensor for tensor in node.writes if tensor in needed]))
        needed = (needed - tape.writes[position]).union(node.reads if can_repeat else ())

    values: dict[Tensor, Tensor] = {}
    for position, step, writes in reversed(steps):
        if step is None:
            values |= {tensor: info.forward_value(tape.before(position + 1, tensor)) for tensor in writes}
            continue
        reads = tuple(values[t] if t in values else info.forward_value(tape.before(0, t)) for t in step.reads)
        values |= {tensor: Tensor(info.graph, tensor.spec, tensor.name) for tensor in step.writes}
        if isinstance(step, Call):
            results = [(inner, values[outer]) for inner, outer in step.results]
            info.graph.nodes.append(replace(step, reads=reads, results=results))
        elif isinstance(step, Collective):
            info.graph.nodes.append(replace(step, reads=reads, writes=(values[writes[0]],)))
        elif isinstance(step, Compute):
            info.graph.nodes.append(
                replace(step, name="recompute", reads=reads, writes=tuple(map(values.__getitem__, writes)))
            )
    tape.commit()
    return values
