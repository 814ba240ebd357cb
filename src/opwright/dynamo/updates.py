"""Turning an update of part of an input, such as a key-value cache, back into one.

AOTAutograd writes it as a changed copy of the whole tensor, which replaces the input when the graph ends.
"""

import math
from collections.abc import Iterator

from torch.fx import Graph, Node

from opwright.dynamo.nodes import SymbolicLayout, aten, example_shape, is_alias, is_tensor, name_of, owner_of, value_of

_VIEWS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_IN_PLACE = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name, _, overload in (
        entry.partition(".")
        for entry in "index_put.default index_copy.default index_add.default index_fill.int_Scalar scatter.src "
        "scatter.value scatter_add.default scatter_reduce.two".split()
    )
}
_SMALL_PART = 4  # a scatter into a tensor this many times its operands' size is not worth a fused pass over it all


def update_in_place(graph: Graph) -> None:
    position = {node: number for number, node in enumerate(graph.nodes)}
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, changed = update.args[:2]
        if not _changes_part(changed, target) or update.users:
            continue
        is_old_needed = any(position[x] > position[changed] for x in readers_of(target) if x is not update)
        if is_old_needed or any(x.op == "output" or "as_strided" in name_of(x) for x in readers_of(changed)):
            continue
        changed.replace_all_uses_with(target)
        if changed.target in _VIEWS:
            source = changed.args[1]
            changed.target, changed.args = _VIEWS[changed.target], (target, *changed.args[2:])
            changed.meta["val"] = value_of(source)
            changed.append(update)
            update.args, position[update] = (changed, source), position[changed]
        else:
            changed.target = _IN_PLACE[changed.target]
            graph.erase_node(update)


def _changes_part(changed: Node, target: Node) -> bool:
    if not (changed.target in _VIEWS or changed.target in _IN_PLACE) or changed.args[0] is not target:
        return False
    operands = [x for x in changed.all_input_nodes[1:] if is_tensor(x)]
    if (
        SymbolicLayout.of(changed) != SymbolicLayout.of(target)
        or target in map(owner_of, operands)
        or target in changed.args[1:]
    ):
        return False
    whole, *parts = (example_shape(x) for x in (target, *operands))
    is_small = (None in part or math.prod(part) * _SMALL_PART <= math.prod(whole) for part in parts)
    return changed.target in _VIEWS or (None not in whole and all(is_small))


def readers_of(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield user
        if is_alias(user) and user.target is not aten.copy_.default:
            yield from readers_of(user)
