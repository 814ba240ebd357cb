"""Laying out a whole run: every call is opened, and each of its steps is given buffers. Only loops stay rolled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opwright.graph.core.graphs import Graph, GraphNode, Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.nodes import Call, Collective, Conditional, RemoteAccess, Transfer
from opwright.graph.core.tensors import Stored
from opwright.graph.running.host import Host
from opwright.graph.running.memory import PlannedTensor
from opwright.graph.running.remote_memory import RemoteMemory
from opwright.graph.running.replicas import exchange
from opwright.graph.running.routines import Kernels, Routines

Places = dict[Tensor, PlannedTensor]


@dataclass(frozen=True)
class Step:
    """`function` takes each of the `bodies` as something to call, and then the tensors of the buffers."""

    function: Callable[..., Any]
    buffers: Sequence[PlannedTensor]
    bodies: "Sequence[list[Step]]" = ()
    is_loop: bool = False
    writes: Sequence[PlannedTensor] = ()  # those of `buffers` that it changes
    access: RemoteAccess | None = None


def uses(steps: Sequence[Step], before: set[PlannedTensor]) -> Iterator[list[PlannedTensor]]:
    """The shared buffers that each step needs. What a loop takes from outside is needed until the loop ends."""
    for step in steps:
        yield (own := [buffer for buffer in step.buffers if buffer.is_shared])
        before.update(own)
        for body in step.bodies:
            outside = set(before)
            yield from (inner := list(uses(body, before)))
            if step.is_loop:
                yield [buffer for buffers in inner for buffer in buffers if buffer in outside]


def runner(steps: Sequence[Step]) -> Callable[[], None]:
    """For steps whose buffers have been allocated."""
    calls = [partial(step.function, *map(runner, step.bodies), *(b.tensor for b in step.buffers)) for step in steps]

    def run() -> None:
        for call in calls:
            call()

    return run


class Linker:
    def __init__(self, routines: Routines, host: Host, remote: RemoteMemory) -> None:
        self._routines = routines
        self._host = host
        self._remote = remote
        self._written = {graph: {t for node in nodes for t in node.writes} for graph, nodes in routines.of.items()}
        self.stored: dict[Stored, PlannedTensor] = {}
        self.groupings: list[ReplicaGrouping] = []  # those of the collectives

    def link(self, graph: Graph, places: Places) -> list[Step]:
        steps: list[Step] = []
        for node in self._routines.of[graph]:
            match node:
                case Kernels():
                    steps.append(self._step(partial(node.launch, node.floats), node.tensors, node, places))
                case Transfer():
                    steps.append(self._step(self._host.action(node), node.reads + node.writes, node, places))
                case RemoteAccess():
                    steps.append(self._step(self._remote.action(node), node.reads + node.writes, node, places))
                case Collective():
                    self.groupings.append(node.grouping)
                    steps.append(self._step(partial(exchange, node), node.writes + node.reads, node, places))
                case Conditional():
                    condition = self._buffers([node.condition], places)
                    steps.append(Step(_choose, condition, [self._call(branch, places) for branch in node.branches]))
                case Call():
                    steps += self._call(node, places) if node.count is None else self._loop(node, node.count, places)
        return steps

    def buffer(self, tensor: Tensor, places: Places) -> PlannedTensor:
        if isinstance(tensor, Stored):
            return self.stored.setdefault(
                tensor, PlannedTensor(tensor.shape, tensor.dtype.as_pytorch(), is_shared=False)
            )
        return places.setdefault(tensor, PlannedTensor(tensor.shape, tensor.dtype.as_pytorch()))

    def _buffers(self, tensors: Sequence[Tensor], places: Places) -> list[PlannedTensor]:
        return [self.buffer(tensor, places) for tensor in tensors]

    def _step(
        self, function: Callable[..., Any], tensors: Sequence[Tensor], node: Kernels | GraphNode, places: Places
    ) -> Step:
        access = node if isinstance(node, RemoteAccess) else None
        return Step(function, self._buffers(tensors, places), writes=self._buffers(node.writes, places), access=access)

    def _arguments(self, node: Call, places: Places, carried: int = 0) -> tuple[Places, dict[int, Step]]:
        """An input is copied only if the caller must not see it change, or it must not see another change."""
        given, written = self._buffers(node.reads, places), self._written[node.graph]
        shared = {given[position]: position for position in node.modified}
        inside: Places = {}
        copies = {}
        for position, (inner, buffer) in enumerate(zip(node.graph.inputs, given, strict=True)):
            if shared.get(buffer) != position and (inner in written or buffer in shared or position < carried):
                copies[position] = _copy(self.buffer(inner, inside), buffer)
            else:
                inside[inner] = buffer
        return inside, copies

    def _body(self, graph: Graph, inside: Places, results: Sequence[tuple[Tensor, PlannedTensor]]) -> list[Step]:
        """Results are computed in the buffers given, but for those that already have a place."""
        for inner, buffer in results:
            inside.setdefault(inner, buffer)
        steps = self.link(graph, inside)
        sources = self._buffers([inner for inner, _ in results], inside)
        return steps + [_copy(to, source) for (_, to), source in zip(results, sources, strict=True) if to is not source]

    def _call(self, node: Call, places: Places) -> list[Step]:
        inside, copies = self._arguments(node, places)
        results = [(inner, self.buffer(outer, places)) for inner, outer in node.results]
        return [*copies.values(), *self._body(node.graph, inside, results)]

    def _loop(self, node: Call, count: int, places: Places) -> list[Step]:
        graph, width = node.graph, len(node.results)
        inside, copies = self._arguments(node, places, width)
        carried = [inside[inner] for inner in graph.inputs[:width]]
        moved = [pair for pair in zip(graph.outputs, carried, strict=True) if inside.get(pair[0]) is not pair[1]]
        results = [(inner, PlannedTensor(buffer.shape, buffer.dtype)) for inner, buffer in moved]
        body = [step for position, step in copies.items() if position >= width] + self._body(graph, inside, results)
        body += [_copy(buffer, result) for (_, buffer), (_, result) in zip(moved, results, strict=True)]
        outputs = self._buffers([outer for _, outer in node.results], places)
        return [
            *(step for position, step in copies.items() if position < width),
            Step(partial(_repeat, count), (), [body], is_loop=True),
            *(_copy(*pair) for pair in zip(outputs, carried, strict=True)),
        ]


def _copy(target: PlannedTensor, source: PlannedTensor) -> Step:
    return Step(torch.Tensor.copy_, (target, source), writes=(target,))


def _repeat(count: int, body: Callable[[], None]) -> None:
    for _ in range(count):
        body()


def _choose(then: Callable[[], None], otherwise: Callable[[], None], condition: torch.Tensor) -> None:
    (then if condition.item() else otherwise)()
