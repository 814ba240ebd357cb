"""The steps that a graph is made of. They run in order, and each assigns whole tensors: new ones, or old in place."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

from opwright.graph.core.graphs import Graph, GraphNode, Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.remote_buffers import RemoteBuffer
from opwright.graph.core.streams import Stream
from opwright.ir.definitions import Program


class _Leaf:
    """A node that calls no graph."""

    callees: tuple[Graph, ...] = ()


@dataclass(eq=False)
class Compute(_Leaf):
    """A program in the index IR, all of whose sizes are constants."""

    name: str
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    program: Program
    floats: tuple[float, ...] = ()


@dataclass(eq=False)
class Transfer(_Leaf):
    """An exchange with the host, which is never repeated or left out."""

    name: Literal["host_load", "host_store", "random_seed", "print_tensor"]
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    stream: Stream | None = None
    title: str = ""


@dataclass(eq=False)
class RemoteAccess(_Leaf):
    """It reads the number of an entry. A load writes the entry's value, and a store reads one."""

    name: Literal["remote_load", "remote_store"]
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    buffer: RemoteBuffer


class Exchange(Enum):
    """A linear map across a group. A gather adds a first axis, which a scatter or a slice takes away.

    The last four treat a value that every replica holds as one value, whose gradient each of them has in full.
    """

    ALL_REDUCE = "all_reduce"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    SUM_OF_PARTS = "sum_of_parts"
    COPY_TO_PARTS = "copy_to_parts"
    GATHER_OF_PARTS = "gather_of_parts"
    OWN_SLICE = "own_slice"

    @property
    def transpose(self) -> "Exchange":
        return next(pair[1 - pair.index(self)] for pair in _TRANSPOSES if self in pair)


_TRANSPOSES = (
    (Exchange.ALL_REDUCE, Exchange.ALL_REDUCE),
    (Exchange.ALL_GATHER, Exchange.REDUCE_SCATTER),
    (Exchange.SUM_OF_PARTS, Exchange.COPY_TO_PARTS),
    (Exchange.GATHER_OF_PARTS, Exchange.OWN_SLICE),
)


@dataclass(eq=False)
class Collective(_Leaf):
    """An exchange with the other replicas of a group."""

    exchange: Exchange
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    grouping: ReplicaGrouping

    @property
    def name(self) -> str:
        return self.exchange.value


@dataclass(eq=False)
class Call:
    """With a `count` it is a loop, in which the outputs become the first inputs."""

    graph: Graph
    reads: tuple[Tensor, ...]
    # The called graph's tensor and the caller's copy of it: the outputs, and then what gradient graphs asked for.
    results: list[tuple[Tensor, Tensor]]
    count: int | None = None
    by_ref: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        return f"call {self.graph.name}" if self.count is None else f"repeat {self.count} x {self.graph.name}"

    @property
    def callees(self) -> tuple[Graph, ...]:
        return (self.graph,)

    @property
    def modified(self) -> list[int]:
        """The positions of the inputs whose updates the caller sees."""
        written = self.graph.written() if self.by_ref else ()
        return [position for position in sorted(self.by_ref) if self.graph.inputs[position] in written]

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return (*(outer for _, outer in self.results), *(self.reads[position] for position in self.modified))


@dataclass(eq=False)
class Conditional:
    """Both branches give their results to the same tensors."""

    condition: "Tensor"
    branches: tuple[Call, Call]

    @property
    def name(self) -> str:
        return f"conditional {self.branches[0].graph.name} or {self.branches[1].graph.name}"

    @property
    def callees(self) -> tuple[Graph, ...]:
        return tuple(branch.graph for branch in self.branches)

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return (self.condition, *self.branches[0].reads, *self.branches[1].reads)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(tensor for branch in self.branches for tensor in branch.writes))


def has_effects(node: GraphNode) -> bool:
    inner = (other for callee in node.callees for graph in callee.reachable() for other in graph.nodes)
    return any(isinstance(other, Transfer | RemoteAccess | Collective) for other in (node, *inner))


def renamed(node: GraphNode, new: Mapping[Tensor, Tensor]) -> GraphNode:
    """The same step, on other tensors."""

    def each(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(new.get(tensor, tensor) for tensor in tensors)

    match node:
        case Conditional(condition, (first, second)):
            branches = replace(first, reads=each(first.reads)), replace(second, reads=each(second.reads))
            return Conditional(new.get(condition, condition), branches)
        case Call():
            return replace(node, reads=each(node.reads))
    assert isinstance(node, Compute | Transfer | RemoteAccess | Collective)
    return replace(node, reads=each(node.reads), writes=each(node.writes))
