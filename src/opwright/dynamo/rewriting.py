"""The graph that runs: a call for each region, and the nodes that are left to PyTorch."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from opwright.dynamo.borders import border_of
from opwright.dynamo.grouping import Group
from opwright.dynamo.nodes import symbol_nodes
from opwright.dynamo.region import Region
from opwright.dynamo.roles import Role


def rewritten(module: GraphModule, groups: Sequence[Group], roles: Mapping[Node, Role]) -> Callable[[list[Any]], Any]:
    """It takes its arguments in a list, which it empties."""
    graph, symbols = Graph(), symbol_nodes(module.graph)
    arguments = graph.placeholder("arguments")
    inputs = module.graph.find_nodes(op="placeholder")
    copies = {node: graph.call_function(operator.getitem, (arguments, n)) for n, node in enumerate(inputs)}
    graph.call_method("clear", (arguments,))

    def copy_of(node: Node) -> Node:
        """A view is taken only when something besides a region asks for it."""
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for group in groups:
        if not group.is_region:
            copy_of(group.nodes[0])
            continue
        border = border_of(group, roles, symbols)
        numbers = (tuple(map(copy_of, nodes)) for nodes in (border.integers, border.floats))
        call = graph.call_function(Region(border.description), (*numbers, *map(copy_of, border.bases)))
        copies |= {node: graph.call_function(operator.getitem, (call, n)) for n, node in enumerate(border.results)}
        copies |= {node: copy_of(node.all_input_nodes[0]) for node in border.updates}
    return GraphModule(module, graph).forward
