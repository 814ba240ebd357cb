"""Changes to a graph that make it fall into better regions."""

import torch
from torch.fx import Graph, Node

from opwright.dynamo.nodes import (
    SymbolicLayout,
    aten,
    is_alias,
    is_random,
    is_tensor,
    name_of,
    owner_of,
    shape_of,
    value_of,
    written_by,
)
from opwright.dynamo.op_updates import unwrap_updates
from opwright.dynamo.roles import is_pointwise, is_product
from opwright.dynamo.updates import update_in_place

_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def prepare(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.true_divide.Tensor):  # by a symbolic float
        node.target = aten.div.Tensor
    unwrap_updates(graph)
    update_in_place(graph)
    _copy_constructors(graph)
    _sink_reshapes(graph)


def _copy_constructors(graph: Graph) -> None:
    """Each user gets its own `arange` or `zeros`, which then takes no memory and ties no regions together."""
    written = {owner_of(tensor) for node in graph.nodes for tensor in written_by(node)}
    for node in list(graph.nodes):
        is_constructor = name_of(node) and is_tensor(node) and not any(map(is_tensor, node.all_input_nodes))
        if is_constructor and node.target.namespace == "aten" and not is_random(node) and node not in written:
            for user in [user for user in node.users if name_of(user) and not is_alias(user)]:
                if len(node.users) > 1:
                    with graph.inserting_before(user):
                        user.replace_input_with(node, graph.node_copy(node))


def _sink_reshapes(graph: Graph) -> None:
    """`gelu(view(product))` becomes `view(gelu(product))`, so that the two can share their loops."""
    tails = {node for node in graph.nodes if is_product(node)}
    for node in list(graph.nodes):
        if not is_pointwise(node) or not is_tensor(node) or is_alias(node):
            continue
        views = [x for x in node.all_input_nodes if x.target in _RESHAPES and x.all_input_nodes[0] in tails]
        if not views or not all(_can_follow(x, node, views) for x in node.all_input_nodes if is_tensor(x)):
            continue
        with graph.inserting_before(node):
            flat = graph.node_copy(node, lambda x, views=views: x.all_input_nodes[0] if x in views else x)  # type: ignore[misc]
        flat.meta["val"] = torch.empty_like(value_of(views[0].all_input_nodes[0]), dtype=value_of(node).dtype)
        node.target, node.args, node.kwargs = aten.view.default, (flat, views[0].args[1]), {}
        tails.add(flat)
        for view in views:
            if not view.users:
                graph.erase_node(view)


def _can_follow(operand: Node, node: Node, views: list[Node]) -> bool:
    base = views[0].all_input_nodes[0]
    if operand not in views:  # a number, or a bias
        return not shape_of(operand) or shape_of(operand) == shape_of(node)[-1:] == shape_of(base)[-1:]
    pairs = (operand, node), (operand.all_input_nodes[0], base)
    return all(
        (shape_of(a), SymbolicLayout.of(a).strides) == (shape_of(b), SymbolicLayout.of(b).strides) for a, b in pairs
    )
