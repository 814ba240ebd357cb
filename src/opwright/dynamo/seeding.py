"""Giving each random operator a seed of its own.

Seeds are drawn in program order, so the numbers do not depend on how a graph is cut into regions. A checkpoint around
compiled code relies on that: it runs one graph without gradients and another with them.
"""

import torch
from torch.fx import Graph, Node

from opwright.dynamo.draws import Seeded
from opwright.dynamo.nodes import arguments_of, aten, is_random, is_tensor, results_of, value_of
from opwright.dynamo.roles import is_compiled
from opwright.ops.tensor_kinds import draw_seed


def give_seeds(graph: Graph) -> None:
    for node in list(graph.nodes):
        if is_random(node) and not _is_idle(node) and is_compiled(node):
            give_seed(node)


def give_seed(node: Node) -> Node:
    """Returns the node that draws the seed."""
    result = next(value_of(x) for x in results_of(node) if is_tensor(x))
    place = result.device if result.is_cuda else torch.device("cpu")  # as `draw_seed` has it
    with node.graph.inserting_before(node):
        if _is_idle(node):
            seed = node.graph.call_function(aten.zeros.default, ([],), {"dtype": torch.int64, "device": place})
        else:
            seed = node.graph.call_function(draw_seed, (result.device,))
    seed.meta = {**node.meta, "val": result.new_empty((), dtype=torch.int64, device=place)}
    seed.meta.pop("tensor_meta", None)
    node.target, node.kwargs = Seeded(node.target), {**node.kwargs, "seed": seed}
    return seed


def _is_idle(node: Node) -> bool:
    """Attention counts as random even without dropout, and must then leave the generator alone."""
    return arguments_of(node).get("dropout_p") == 0
