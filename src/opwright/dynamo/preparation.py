"""Changes to a graph that make it fall into better regions."""

from torch.fx import Graph

from opwright.dynamo.nodes import is_alias, is_random, is_tensor, name_of


def prepare(graph: Graph) -> None:
    _copy_constructors(graph)


def _copy_constructors(graph: Graph) -> None:
    """Each user gets its own `arange` or `zeros`, which then takes no memory and ties no regions together."""
    for node in list(graph.nodes):
        is_constructor = name_of(node) and is_tensor(node) and not any(map(is_tensor, node.all_input_nodes))
        if is_constructor and node.target.namespace == "aten" and not is_random(node):
            for user in [user for user in node.users if name_of(user) and not is_alias(user)]:
                if len(node.users) > 1:
                    with graph.inserting_before(user):
                        user.replace_input_with(node, graph.node_copy(node))
