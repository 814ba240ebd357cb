"""What crosses the border of a region: the values that it reads, and those that others read from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from opwright.dynamo.grouping import Group, base_of, device_of
from opwright.dynamo.nodes import SymbolicLayout, aten, by_kind, is_tensor
from opwright.dynamo.recipe import Recipe
from opwright.dynamo.region import Description
from opwright.dynamo.roles import Role

# A hook may hand a saved tensor back with other strides than the graph declares.
_FOR_ANY_STRIDES = dict.fromkeys([aten.view.default, aten._unsafe_view.default], aten.reshape.default)


@dataclass(frozen=True)
class Border:
    description: Description
    bases: list[Node]
    integers: list[Node]
    floats: list[Node]
    results: list[Node]
    updates: list[Node]


def border_of(group: Group, roles: Mapping[Node, Role], symbols: Mapping[Any, Node]) -> Border:
    updates = [node for node in group.nodes if roles[node] is Role.UPDATE]
    members = [node for node in group.nodes if roles[node] is not Role.UPDATE]
    targets, finals = ([node.all_input_nodes[position] for node in updates] for position in (0, -1))
    results = [node for node in members if is_tensor(node) and _is_read_outside(node, set(group.nodes), roles)]

    # Views of an updated input are taken inside, so that the planner sees every read of what it overwrites.
    inside = {*members, *targets}
    steps: dict[Node, None] = {}
    for node in group.nodes:
        chains = [_views_to(x, roles) for x in node.all_input_nodes if base_of(x, roles) in inside]
        steps |= dict.fromkeys([view for chain in chains for view in chain] + [node] * (node not in updates))
    read = [*(x for node in steps for x in node.all_input_nodes), *finals, *targets]
    operands, used, floats = by_kind(x for x in read if x not in steps)
    body = Recipe.of([*operands, *used, *floats], list(steps), [*results, *finals])

    bases = list(dict.fromkeys(base_of(operand, roles) for operand in operands))
    outside = list(dict.fromkeys(view for operand in operands for view in _views_to(operand, roles)))
    integers = by_kind([*used, *(x for node in outside for x in node.all_input_nodes)])[1]
    layouts = list(map(SymbolicLayout.of, results))
    needed = sorted(set().union(*(layout.symbols for layout in layouts)), key=str)
    description = Description(
        Recipe.of([*bases, *integers], outside, operands, _FOR_ANY_STRIDES),
        tuple(bases.index(base_of(operand, roles)) for operand in operands),
        body,
        tuple(map(integers.index, used)),
        (*layouts, *map(operands.index, targets)),
        tuple(needed),
        device_of(group),
        stores_anything=group.product is None,
    )
    return Border(description, bases, integers + [symbols[symbol] for symbol in needed], floats, results, updates)


def _is_read_outside(node: Node, inside: set[Node], roles: Mapping[Node, Role]) -> bool:
    pending = list(node.users)
    while pending:
        user = pending.pop()
        if roles[user] is Role.VIEW:
            pending += user.users
        elif user not in inside:
            return True
    return False


def _views_to(node: Node, roles: Mapping[Node, Role]) -> list[Node]:
    """From its base to the node."""
    chain = []
    while roles[node] is Role.VIEW:
        chain.append(node)
        node = node.all_input_nodes[0]
    return chain[::-1]
