"""Turning a graph into a loop over what it did."""

from opwright.graph.building.calls import repeat
from opwright.graph.core.graphs import Graph
from opwright.graph.core.nodes import renamed
from opwright.graph.core.tensors import Constant, Stored, graph_input
from opwright.graph.errors import mistake
from opwright.graph.ops.shapes import init


def repeat_graph(graph: Graph, repeat_count: int) -> Graph:
    """Makes `graph`, which may be the main one, do its work `repeat_count` times, and returns the loop's body.

    Each round sees the last one's updates of variables and inputs, and the outputs are the last round's. A count of 1
    or less changes nothing.
    """
    if not isinstance(graph, Graph) or not hasattr(repeat_count, "__index__"):
        raise mistake(f"repeat_graph takes a graph and an int, but got {graph!r} and {repeat_count!r}.")
    if repeat_count <= 1:
        return graph
    if graph.is_called:
        raise mistake(f"{graph.name} has been called already. Repeat it before the first call.")
    used = dict.fromkeys([*(t for node in graph.nodes for t in (*node.reads, *node.writes)), *graph.outputs])
    lasting = [tensor for tensor in used if isinstance(tensor, Stored) or tensor in graph.inputs]
    with graph.ir.create_empty_graph(f"{graph.name}_round") as body:
        for output in graph.outputs:
            graph_input(output.shape, output.dtype, "last_output")
        inner = {t: graph_input(t.shape, t.dtype, t.name, not isinstance(t, Constant), t.meta_shape) for t in lasting}
    for tensor in (tensor for tensor in used if tensor not in inner):
        tensor.graph, tensor.name = body, body.names.take(tensor.name)
    body.nodes, graph.nodes = [renamed(node, inner) for node in graph.nodes], []
    body.outputs = tuple(inner.get(output, output) for output in graph.outputs)
    with graph:
        unset = [init(output.shape, output.dtype) for output in body.outputs]
        graph.outputs = repeat(body, repeat_count, *unset, *lasting)
    return body
