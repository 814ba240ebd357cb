"""Turning an update of part of an input, such as a key-value cache, back into one.

AOTAutograd writes it as a changed copy of the whole tensor, which replaces the input when the graph ends.
"""

from collections.abc import Iterator

from torch.fx import Graph, Node

from opwright.dynamo.nodes import Layout, aten, is_alias, name_of, value_of

_VIEWS = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_SCATTERS = frozenset("index_put index_copy index_add index_fill scatter scatter_add scatter_reduce".split())


def update_in_place(graph: Graph) -> None:
    position = {node: number for number, node in enumerate(graph.nodes)}
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, changed = update.args[:2]
        is_partial = changed.target in _VIEWS or name_of(changed) in _SCATTERS
        if not is_partial or changed.args[0] is not target or Layout.of(changed) != Layout.of(target):
            continue
        is_old_needed = any(position[x] > position[changed] for x in _readers(target) if x is not update)
        if is_old_needed or any(x.op == "output" or "as_strided" in name_of(x) for x in _readers(changed)):
            continue
        changed.replace_all_uses_with(target, lambda user, update=update: user is not update)
        changed.append(update)
        position[update] = position[changed]
        if changed.target in _VIEWS:
            source = changed.args[1]
            changed.target, changed.args = _VIEWS[changed.target], (target, *changed.args[2:])
            changed.meta["val"] = value_of(source)
            update.args = changed, source


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield user
        if is_alias(user) and user.target is not aten.copy_.default:
            yield from _readers(user)
