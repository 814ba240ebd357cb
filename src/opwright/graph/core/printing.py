"""Graphs as text and as Graphviz drawings."""

from collections.abc import Iterable, Sequence

from opwright.graph.core.graphs import Graph, GraphNode, Tensor
from opwright.graph.core.nodes import Compute, Transfer
from opwright.graph.core.tensors import Stored


def to_text(graph: Graph) -> str:
    inputs = (f"{'ref ' * (tensor in graph.by_ref)}{_typed(tensor)}" for tensor in graph.inputs)
    lines = [f"graph {graph.name}({', '.join(inputs)}):"]
    lines += [f"{type(tensor).__name__.lower()} {_typed(tensor)}" for tensor in _stored(graph)]
    for node in graph.nodes:
        results = ", ".join(map(_typed, node.writes))
        floats = node.floats if isinstance(node, Compute) else ()
        operands = ", ".join([*(tensor.name for tensor in node.reads), *map(repr, floats)])
        lines.append(f"{results}{' = ' * bool(results)}{_label(node)}({operands})")
    if graph.outputs:
        lines.append(f"return {_names(graph.outputs)}")
    return "\n    ".join(lines)


def to_dot(graphs: Sequence[Graph]) -> str:
    lines = ["digraph program {"]
    for number, graph in enumerate(graphs):
        lines += [f"  subgraph cluster_{number} {{", f"    label={_quoted(graph.name)};"]
        lines += [f"    {line};" for line in _drawing(graph, f"g{number}")]
        lines.append("  }")
    return "\n".join([*lines, "}\n"])


def _drawing(graph: Graph, prefix: str) -> Iterable[str]:
    source: dict[Tensor, str] = {}
    for number, tensor in enumerate([*graph.inputs, *_stored(graph)]):
        source[tensor] = f"{prefix}_in{number}"
        yield f"{source[tensor]} [label={_quoted(_typed(tensor))}]"
    for number, node in enumerate(graph.nodes):
        own = f"{prefix}_op{number}"
        yield f"{own} [shape=box, label={_quoted(_label(node))}]"
        yield from (f"{source[tensor]} -> {own} [label={_quoted(str(tensor.spec))}]" for tensor in node.reads)
        source.update(dict.fromkeys(node.writes, own))
    for number, tensor in enumerate(graph.outputs):
        yield f"{prefix}_out{number} [peripheries=2, label={_quoted(_typed(tensor))}]"
        yield f"{source[tensor]} -> {prefix}_out{number}"


def _stored(graph: Graph) -> list[Tensor]:
    used = [
        *graph.variables,
        *(tensor for node in graph.nodes for tensor in (*node.reads, *node.writes)),
        *graph.outputs,
    ]
    return [tensor for tensor in dict.fromkeys(used) if isinstance(tensor, Stored)]


def _label(node: GraphNode) -> str:
    return f"{node.name} {node.stream.name}" if isinstance(node, Transfer) and node.stream else node.name


def _typed(tensor: Tensor) -> str:
    return f"{tensor.name}: {tensor.spec}"


def _names(tensors: Iterable[Tensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
