"""Cutting a graph into regions, each of which becomes one program.

A node joins the regions of its operands unless that would make a cycle. A product stays apart, or takes its activation
with it. So a network falls into small regions that repeat, and the planner makes kernels of each.
"""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from opwright.dynamo.nodes import is_part, is_random, is_tensor, owner_of, results_of, shape_of, value_of, written_by
from opwright.dynamo.roles import Role

_MOST_NODES = 96  # of a region
_LONGEST_EPILOGUE = 12  # a register tile has a copy of it for each of its vectors
_MOST_SHARERS = 8  # of scalars: a learning rate or a total norm must not tie all the parameters into one region


@dataclass(eq=False)
class Group:
    """A region, or one node that is left to PyTorch. Views belong to no group."""

    nodes: list[Node]
    is_region: bool
    product: Node | None = None
    updates: set[Node] = field(default_factory=set)  # those whose results it reads from memory
    before: "dict[Group, None]" = field(default_factory=dict)  # ordered sets, so that every process cuts alike
    after: "dict[Group, None]" = field(default_factory=dict)


def grouped(graph: Graph, roles: Mapping[Node, Role]) -> list[Group]:
    """In an order that they can run in, as near to the graph's own as may be."""
    grouper = _Grouper(graph, roles)
    for node in graph.nodes:
        if roles[node] is not Role.VIEW:
            grouper.add(node)
    for node in graph.nodes:
        if roles[node] is Role.PRODUCT and is_tensor(node):
            grouper.attach_epilogue(node)
    return grouper.ordered()


def sources_of(node: Node, roles: Mapping[Node, Role]) -> list[Node]:
    """The nodes that it reads, looking through views."""
    found: dict[Node, None] = {}
    pending = node.all_input_nodes
    while pending:
        source = pending.pop()
        if roles[source] is Role.VIEW:
            pending += source.all_input_nodes
        else:
            found[source] = None
    return list(found)


def base_of(node: Node, roles: Mapping[Node, Role]) -> Node:
    while roles[node] is Role.VIEW:
        node = node.all_input_nodes[0]
    return node


class _Grouper:
    def __init__(self, graph: Graph, roles: Mapping[Node, Role]) -> None:
        self._roles = roles
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._group: dict[Node, Group] = {}
        self._readers: dict[Node, list[Node]] = defaultdict(list)  # of the memory that a node owns
        self._writer: dict[Node, Node] = {}
        self._effects: list[Node] = []

    def add(self, node: Node) -> None:
        role, sources = self._roles[node], sources_of(node, self._roles)
        if is_part(node) and role is not Role.PYTORCH:
            self._group[node] = self._group[sources[0]]
            self._group[node].nodes.append(node)
            return
        group = self._group[node] = Group([node], role is not Role.PYTORCH, node if role is Role.PRODUCT else None)
        for earlier in [*sources, *self._must_follow(node, sources)]:
            _link(self._group[earlier], group)
        if group.is_region and not group.product:
            for source in sorted(sources, key=lambda source: -self._last(self._group[source])):
                producer, group = self._group[source], self._group[node]
                is_free = producer.is_region and not producer.product and producer is not group
                if is_free and not _is_shared_scalar(source, node) and _can_merge(producer, group):
                    self._merge(producer, group)

    def attach_epilogue(self, product: Node) -> None:
        """Only where the pair then moves no more memory than the product alone: tiles are poor at streaming."""
        first, users = self._group[product], list(product.users)
        second = self._group.get(users[0]) if users else None
        if second is None or not second.is_region or second.product or len(second.nodes) > _LONGEST_EPILOGUE:
            return
        inside = {product, *second.nodes}
        if any(self._roles[node] is not Role.POINTWISE or not _is_like(node, product) for node in second.nodes):
            return
        operands = [x for node in second.nodes for x in node.all_input_nodes if x not in inside and is_tensor(x)]
        if any(_is_like(x, product) or base_of(x, self._roles) in inside for x in operands):
            return
        results = [node for node in inside if not inside.issuperset(node.users)]
        if len(results) == 1 and product not in results and _can_merge(first, second):
            self._merge(first, second)

    def ordered(self) -> list[Group]:
        waiting = {group: len(group.before) for group in self._group.values()}
        ready = [(self._last(group), group) for group, count in waiting.items() if not count]
        heapq.heapify(ready)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            order[-1].nodes.sort(key=self._position.__getitem__)
            for later in order[-1].after:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, (self._last(later), later))
        assert len(order) == len(waiting), "the regions depend on each other"
        return order

    def _must_follow(self, node: Node, sources: list[Node]) -> list[Node]:
        """Reads and writes of the same memory keep their order, and so do effects that PyTorch carries out."""
        owners = [owner_of(source) for source in sources if is_tensor(source)]
        earlier = [self._writer[owner] for owner in owners if owner in self._writer]
        self._group[node].updates.update(earlier)
        for owner in map(owner_of, written_by(node)):
            earlier += self._readers[owner]
            self._writer[owner] = node
        for owner in owners:
            self._readers[owner].append(node)
        if node.op == "output":
            return list(self._group)[:-1]
        if node.op == "call_function" and self._roles[node] is Role.PYTORCH and (is_random(node) or node.is_impure()):
            earlier += self._effects[-1:]
            self._effects.append(node)
        return [other for other in earlier if other is not node]

    def _merge(self, kept: Group, gone: Group) -> None:
        kept.nodes += gone.nodes
        kept.updates |= gone.updates
        self._group.update(dict.fromkeys(gone.nodes, kept))
        for earlier in gone.before:
            del earlier.after[gone]
            _link(earlier, kept)
        for later in gone.after:
            del later.before[gone]
            _link(kept, later)

    def _last(self, group: Group) -> int:
        return max(map(self._position.__getitem__, group.nodes))


def device_of(group: Group) -> torch.device:
    return value_of(results_of(group.nodes[0])[0]).device


def _link(earlier: Group, later: Group) -> None:
    if earlier is not later:
        earlier.after[later] = later.before[earlier] = None


def _can_merge(first: Group, second: Group) -> bool:
    if len(first.nodes) + len(second.nodes) > _MOST_NODES or device_of(first) != device_of(second):
        return False
    if first.updates.intersection(second.nodes) or second.updates.intersection(first.nodes):
        return False
    return not _has_detour(first, second) and not _has_detour(second, first)


def _has_detour(start: Group, end: Group) -> bool:
    """Whether some third group must run after one and before the other."""
    pending = [group for group in start.after if group is not end]
    seen = set(pending)
    while pending:
        for group in pending.pop().after:
            if group is end:
                return True
            if group not in seen:
                seen.add(group)
                pending.append(group)
    return False


def _is_like(node: Node, other: Node) -> bool:
    return is_tensor(node) and shape_of(node) == shape_of(other)


def _is_shared_scalar(source: Node, user: Node) -> bool:
    return not shape_of(source) and max(len(source.users), len(user.all_input_nodes)) > _MOST_SHARERS
