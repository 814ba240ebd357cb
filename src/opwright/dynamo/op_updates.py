"""Letting an op that updates its arguments do so in their own memory.

AOTAutograd wraps `opwright::update` in `auto_functionalized_v2`, which gives it copies of the tensors that it writes.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from opwright.dynamo.nodes import aten, owner_of, value_of
from opwright.dynamo.updates import readers_of
from opwright.ops.calls import updates  # noqa: F401  (defines the operator)

_UPDATE = torch.ops.opwright.update.default


def unwrap_updates(graph: Graph) -> None:
    position = {node: number for number, node in enumerate(graph.nodes)}
    for wrapper in [node for node in graph.nodes if node.args[:1] == (_UPDATE,) and "_all_bases" in node.kwargs]:
        given: dict[str, Any] = dict(wrapper.kwargs)
        bases = given["_all_bases"]
        results = {user: bases[user.args[1] - 1] for user in wrapper.users if user.target is operator.getitem}
        later = (x for result, base in results.items() if base.op == "placeholder" for x in readers_of(result))
        if len(results) < len(wrapper.users) or len(set(bases)) < len(bases) or any(x.op == "output" for x in later):
            continue
        if not all(_may_overwrite(base, position[wrapper], position) for base in bases):
            continue
        with graph.inserting_before(wrapper):
            written = [_view(graph, given, f"_written_{n}_") for n in range(given["_written_length"])]
            settings = (given[name] for name in ("program", "sizes", "floats", "slots"))
            update = graph.call_function(_UPDATE, (*settings, written, given["others"]))
        position |= {node: position[wrapper] for node in (update, *written) if node not in position}
        for result, base in results.items():
            result.replace_all_uses_with(base)
            graph.erase_node(result)
        graph.erase_node(wrapper)
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if copy.args[0] is copy.args[1] and not copy.users:
            graph.erase_node(copy)


def _may_overwrite(base: Node, now: int, position: dict[Node, int]) -> bool:
    """Whether its old values are dead. Those of an input are if the graph replaces them when it ends."""
    replacements = [x for x in base.users if x.target is aten.copy_.default and x.args[0] is base]
    is_own = owner_of(base) is base and (base.op == "call_function" or (base.op == "placeholder" and replacements))
    return bool(is_own) and all(position[x] <= now or x in replacements for x in readers_of(base))


def _view(graph: Graph, given: dict[str, Any], prefix: str) -> Node:
    """The wrapper describes each written tensor by its place in one of the bases."""
    base = given["_all_bases"][given[f"{prefix}base_index"]]
    for view, names in (
        (aten.as_strided.default, ("size", "stride", "storage_offset")),
        (aten.slice.Tensor, ("slice_dim", "slice_start", "slice_end")),
    ):
        if prefix + names[-1] in given:
            node = graph.call_function(view, (base, *(given[prefix + name] for name in names)))
            node.meta["val"] = view(*map_arg(node.args, value_of))
            return node
    return base
