"""Graphs and their tensors. Each refers to the other, so they are defined together."""

import math
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol, Self

import numpy as np

from opwright.graph import dtypes
from opwright.graph.core import groupings
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.operators import Operators
from opwright.graph.core.specs import TensorSpec
from opwright.graph.errors import mistake
from opwright.ir.node import postorder


class _Open(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Graph] = []


OPEN = _Open()


class UniqueNames:
    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def take(self, wanted: str) -> str:
        if not isinstance(wanted, str):
            raise mistake(f"a name must be a string, but got {wanted!r}.")
        name = wanted
        while name in self._uses:
            name = f"{wanted}_{self._uses[wanted]}"
            self._uses[wanted] += 1
        self._uses[name] += 1
        return name


class GraphNode(Protocol):
    """What a graph knows of its nodes, whose kinds are in `nodes.py`."""

    @property
    def name(self) -> str: ...
    @property
    def reads(self) -> "tuple[Tensor, ...]": ...
    @property
    def writes(self) -> "tuple[Tensor, ...]": ...
    @property
    def callees(self) -> "tuple[Graph, ...]": ...


class GraphSet(ABC):
    """What an `Ir` holds: a main graph, the graphs that it may call, and its variables."""

    def __init__(self, replication_factor: int) -> None:
        self.replication_factor = replication_factor
        self.num_host_transfers = 1
        self.graphs: list[Graph] = []
        self.variables: list[Tensor] = []
        self.remote_buffer_ids = count(1)
        self.vocabularies: dict[int, int] = {}  # each unpadded embedding's size, and what popxl_addons pads that to
        self.stream_names = UniqueNames()
        self._graph_names = UniqueNames()
        self.main_graph = self.create_empty_graph("main")

    def create_empty_graph(self, name: str | None = None) -> "Graph":
        """Fill it inside `with graph:`, using `graph_input` and `graph_output`."""
        self.graphs.append(Graph(self, self._graph_names.take(name or "graph")))
        return self.graphs[-1]

    @property
    def instance_replication_factor(self) -> int:
        """The same as `replication_factor`, because a variable's array on the host covers every replica."""
        return self.replication_factor

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        """Groups whose replicas are `stride` apart. By default they are as large as they can be."""
        return groupings.strided(self.replication_factor, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        """From the group of each replica."""
        return self.checked_grouping(groupings.assigned(assignment))

    def checked_grouping(self, grouping: Any) -> ReplicaGrouping:
        """None stands for one group of all the replicas."""
        if grouping is None:
            return self.replica_grouping()
        if not isinstance(grouping, ReplicaGrouping) or grouping.num_replicas != self.replication_factor:
            total = self.replication_factor
            raise mistake(f"expected a grouping of {total} replicas, from ir.replica_grouping, but got {grouping!r}.")
        return grouping

    @abstractmethod
    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> "Graph": ...


class Graph:
    """A function of tensors, built once and called any number of times. Ops are added to it inside `with graph:`."""

    def __init__(self, ir: GraphSet, name: str) -> None:
        self.ir = self._ir = ir  # the second is private in PopXL too, but its applications read it
        self.name = self.id = name
        self.inputs: tuple[Tensor, ...] = ()
        self.outputs: tuple[Tensor, ...] = ()
        self.by_ref: set[Tensor] = set()
        self.nodes: list[GraphNode] = []
        self.is_called = False
        # Makes a GradGraphInfo from the outputs whose gradients are provided and the inputs that require them.
        self.own_gradient: Callable[[Sequence[Tensor], Sequence[Tensor]], Any] | None = None
        self.gradient_of: Any = None  # the GradGraphInfo, if this is a gradient graph
        self.names = UniqueNames()
        self.scopes: list[str] = []

    @property
    def main_graph(self) -> "Graph":
        return self.ir.main_graph

    @property
    def called_graphs(self) -> "list[Graph]":
        return list(dict.fromkeys(callee for node in self.nodes for callee in node.callees))

    @property
    def variables(self) -> "tuple[Tensor, ...]":
        return tuple(self.ir.variables) if self is self.main_graph else ()

    def __enter__(self) -> Self:
        OPEN.graphs.append(self)
        return self

    def __exit__(self, *error: Any) -> None:
        OPEN.graphs.pop()

    def __contains__(self, tensor: Any) -> bool:
        return getattr(tensor, "graph", None) is self

    def __repr__(self) -> str:
        return f"<graph {self.name}>"

    def written(self) -> "set[Tensor]":
        return {tensor for node in self.nodes for tensor in node.writes}

    def reachable(self) -> "list[Graph]":
        """This graph and those that it calls, each after all that it calls."""
        return postorder([self], lambda graph: graph.called_graphs)


@dataclass(frozen=True)
class View:
    """How an alias is read from its bases, and from those and a new value for it, what they become."""

    bases: "tuple[Tensor, ...]"
    read: Callable[..., Any]
    write: Callable[..., Any]


class Tensor(Operators):
    """It has a fixed shape and dtype, and no values until a session runs.

    `==` is identity, so that tensors can be keys. `ops.equal` compares values.
    """

    def __init__(self, graph: Graph, spec: TensorSpec, name: str) -> None:
        self.graph = graph
        self.spec = spec
        self.shape, self.dtype = spec
        self.name = graph.names.take("/".join([*graph.scopes, name]) if isinstance(name, str) else name)
        self.view: View | None = None
        self.earlier: Callable[[], Tensor] | None = None  # given if it stands for an earlier value of another tensor

    @property
    def id(self) -> str:
        return self.name if self.graph is self.graph.main_graph else f"{self.graph.name}/{self.name}"

    @property
    def ir(self) -> GraphSet:
        return self.graph.ir

    @property
    def meta_shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor, if this is one replica's shard of it."""
        return self.spec.meta_shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def nelms(self) -> int:
        return math.prod(self.shape)

    ndim = rank

    def __len__(self) -> int:
        if not self.shape:
            raise mistake(f"{self!r} has no dimensions, and so no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> bool:
        if self.dtype == dtypes.bool:
            raise mistake("this branches on values that are not known until the run. Use ops.where or ops.conditional.")
        return True

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise mistake(f"{self!r} has no values until a session runs. Store it to a stream, or use get_tensor_data.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.id}: {self.spec}>"
