"""The steps that a graph is made of. They run in order, and each assigns whole tensors: new ones, or old in place."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from opwright.ir.definitions import Program

if TYPE_CHECKING:
    from opwright.graph.graphs import Graph
    from opwright.graph.streams import Stream
    from opwright.graph.tensor import Tensor


@dataclass(eq=False)
class Compute:
    """A program in the index IR, all of whose sizes are constants."""

    name: str
    reads: "tuple[Tensor, ...]"
    writes: "tuple[Tensor, ...]"
    program: Program
    floats: tuple[float, ...] = ()


@dataclass(eq=False)
class Transfer:
    """An exchange with the host, which is never repeated or left out."""

    name: Literal["host_load", "host_store", "random_seed", "print_tensor"]
    reads: "tuple[Tensor, ...]"
    writes: "tuple[Tensor, ...]"
    stream: "Stream | None" = None
    title: str = ""


@dataclass(eq=False)
class Collective:
    """An exchange with the other replicas. A gather adds a first axis, and a reduce-scatter takes it away."""

    name: Literal["all_reduce", "all_gather", "reduce_scatter"]
    reads: "tuple[Tensor, ...]"
    writes: "tuple[Tensor, ...]"
    replicas: int


@dataclass(eq=False)
class Call:
    """With a `count` it is a loop, in which the outputs become the first inputs."""

    graph: "Graph"
    reads: "tuple[Tensor, ...]"
    # The called graph's tensor and the caller's copy of it: the outputs, and then what gradient graphs asked for.
    results: "list[tuple[Tensor, Tensor]]"
    count: int | None = None
    by_ref: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        return f"call {self.graph.name}" if self.count is None else f"repeat {self.count} x {self.graph.name}"

    @property
    def modified(self) -> list[int]:
        """The positions of the inputs whose updates the caller sees."""
        written = self.graph.written() if self.by_ref else ()
        return [position for position in sorted(self.by_ref) if self.graph.inputs[position] in written]

    @property
    def writes(self) -> "tuple[Tensor, ...]":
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
    def reads(self) -> "tuple[Tensor, ...]":
        return (self.condition, *self.branches[0].reads, *self.branches[1].reads)

    @property
    def writes(self) -> "tuple[Tensor, ...]":
        return tuple(dict.fromkeys(tensor for branch in self.branches for tensor in branch.writes))


Node = Compute | Transfer | Collective | Call | Conditional


def calls_of(node: Node) -> tuple[Call, ...]:
    return node.branches if isinstance(node, Conditional) else (node,) if isinstance(node, Call) else ()


def has_effects(node: Node) -> bool:
    inner = (other for call in calls_of(node) for graph in call.graph.reachable() for other in graph.nodes)
    return any(isinstance(other, Transfer | Collective) for other in (node, *inner))
