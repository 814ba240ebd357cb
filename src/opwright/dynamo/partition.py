"""Splitting the joint graph into forward and backward, so that what backward computes again is what forward had.

PyTorch's min-cut partitioner chooses what to save. It takes every operator for a function of its arguments, bit for
bit, and two kinds are not: a random operator, and a sum, whose order of addition depends on what it is fused with.
It also takes an input to last until backward, which one that the graph updates does not.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from opwright.dynamo.nodes import (
    aten,
    is_alias,
    is_part,
    is_random,
    is_tensor,
    name_of,
    owner_of,
    results_of,
    value_of,
)
from opwright.dynamo.roles import is_compiled, is_pointwise
from opwright.dynamo.seeding import give_seed
from opwright.dynamo.torch_internals import private, updated_afterwards
from opwright.ops import eager

_POLICY = "recompute"  # the key in a node's `meta` under which a checkpoint leaves its policy
_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
# How a gradient finds where an extreme came from. `run` is an op's backward.
_EXACT_TESTS = ("eq", "ne", "_cdist_backward", "_pdist_backward", "run")


def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    settings = private("settings")
    writes = joint.graph.find_nodes(op="call_function", target=aten.copy_.default)
    updated = {node.name for node in updated_afterwards(joint.graph) + [write.all_input_nodes[0] for write in writes]}
    if settings.cse:
        joint.graph = _without_repeats(joint.graph)
    for node in list(joint.graph.nodes):
        if is_random(node) and node.meta.get(_POLICY) in _RECOMPUTED:
            _make_repeatable(node)
    with settings.patch(cse=False):
        while True:
            forward, backward = private("min_cut")(joint, inputs, **options)
            unrepeatable = _unrepeatable(joint.graph, forward.graph, backward.graph, updated)
            unsaved = [node for node in unrepeatable if not _is_saved(node)]
            if not unsaved:
                return forward, backward
            for node in unsaved:
                _save(node)


def _without_repeats(graph: Graph) -> Graph:
    """Common subexpression elimination. Left to itself, PyTorch's takes two calls of `randn_like(x)` for one."""
    for number, node in enumerate(filter(is_random, graph.nodes)):
        node.update_kwarg("draw", number)
    graph = private("cse")(graph)
    for node in filter(is_random, graph.nodes):
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != "draw"}
    return graph


def _make_repeatable(node: Node) -> None:
    """PyTorch repeats a draw by restoring the default generator, which it can do on neither `ocl` nor another one."""
    results = [value_of(result) for result in results_of(node) if is_tensor(result)]
    if not results:
        return
    device = results[0].device
    has_generator = any(not isinstance(value_of(x), torch.Tensor | torch.SymInt) for x in node.all_input_nodes)
    if all(result.ndim == 0 for result in results):  # such as an op's seed
        _save(node)
    elif is_compiled(node) and not eager.is_requested():
        _save(give_seed(node))
    elif has_generator or device.type == "ocl":
        _save(node)


def _unrepeatable(joint: Graph, forward: Graph, backward: Graph, updated: set[str]) -> Iterator[Node]:
    """The joint graph's nodes that backward computes again, and must not. A node has one name in all three graphs."""
    nodes = {node.name: node for node in joint.nodes}
    in_forward = {node.name for node in forward.nodes if node.op == "call_function"}
    repeated = {node for node in backward.nodes if node.op == "call_function" and node.name in in_forward}
    for node in backward.nodes:
        if node in repeated and (is_random(node) or _reads(nodes[node.name], updated)):
            yield nodes[node.name]
        elif node not in repeated and name_of(node) in _EXACT_TESTS:
            # The gradient of `amax` tests `x == max`. If `x` is summed again and `max` was saved, none may be equal.
            saved = [nodes[x.name] for x in _sources([node]) if x.op == "placeholder" and x.name in in_forward]
            sums = [nodes[x.name] for x in _sources([node], _is_exact) if x in repeated and not _is_exact(x)]
            yield from filter(_sources(saved).__contains__, sums)


def _reads(node: Node, inputs: set[str]) -> bool:
    return not is_alias(node) and any(owner_of(x).name in inputs for x in node.all_input_nodes if is_tensor(x))


def _is_exact(node: Node) -> bool:
    """Whether every kernel computes the same bits for it."""
    has_floats = any(is_tensor(x) and value_of(x).is_floating_point() for x in node.all_input_nodes)
    return is_part(node) or is_alias(node) or is_pointwise(node) or not has_floats


def _sources(nodes: Iterable[Node], through: Callable[[Node], bool] = lambda node: True) -> dict[Node, None]:
    """What the nodes are computed from, directly or `through` other nodes."""
    found: dict[Node, None] = {}
    pending = list(nodes)
    while pending:
        new = [x for x in pending.pop().all_input_nodes if x not in found]
        found.update(dict.fromkeys(new))
        pending += filter(through, new)
    return found


def _is_saved(node: Node) -> bool:
    return node.meta.get(_POLICY) is CheckpointPolicy.MUST_SAVE


def _save(node: Node) -> None:
    for each in (node, *results_of(node)):
        each.meta[_POLICY] = CheckpointPolicy.MUST_SAVE
