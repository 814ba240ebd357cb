"""A graph, and which one is being built."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from opwright.graph.errors import mistake
from opwright.graph.nodes import Node, calls_of
from opwright.ir.node import postorder

if TYPE_CHECKING:
    from opwright.graph.connections import GradGraphInfo
    from opwright.graph.ir import Ir
    from opwright.graph.tensor import Tensor


class _Building(threading.local):
    def __init__(self) -> None:
        self.graphs: list[Graph] = []


_BUILDING = _Building()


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


class Graph:
    """A function of tensors, built once and called any number of times. Ops are added to it inside `with graph:`."""

    def __init__(self, ir: "Ir", name: str) -> None:
        self.ir = ir
        self.name = self.id = name
        self.inputs: tuple[Tensor, ...] = ()
        self.outputs: tuple[Tensor, ...] = ()
        self.by_ref: set[Tensor] = set()
        self.nodes: list[Node] = []
        self.is_called = False
        # Makes the gradient graph from the outputs whose gradients are provided and the inputs that require them.
        self.own_gradient: Callable[[Sequence[Tensor], Sequence[Tensor]], GradGraphInfo] | None = None
        self.gradient_of: GradGraphInfo | None = None  # given if this is a gradient graph
        self.names = UniqueNames()
        self.scopes: list[str] = []

    @property
    def main_graph(self) -> "Graph":
        return self.ir.main_graph

    def __enter__(self) -> Self:
        _BUILDING.graphs.append(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _BUILDING.graphs.pop()

    def __contains__(self, tensor: Any) -> bool:
        return getattr(tensor, "graph", None) is self

    def __repr__(self) -> str:
        return f"<graph {self.name}>"

    def written(self) -> "set[Tensor]":
        return {tensor for node in self.nodes for tensor in node.writes}

    def reachable(self) -> "list[Graph]":
        """This graph and those that it calls, each after all that it calls."""
        return postorder([self], lambda graph: [call.graph for node in graph.nodes for call in calls_of(node)])


def get_current_graph() -> Graph:
    """The graph that ops are being added to."""
    if not _BUILDING.graphs:
        raise mistake("this is outside any graph. Put it inside `with ir.main_graph:` or in a graph's function.")
    return _BUILDING.graphs[-1]


def graphs_open() -> int:
    return len(_BUILDING.graphs)


def get_main_graph() -> Graph:
    """The main graph of the program that is being built."""
    return get_current_graph().main_graph


def get_ir() -> "Ir":
    """The program that is being built."""
    return get_current_graph().ir


@contextmanager
def name_scope(name: str) -> Iterator[None]:
    """Prefixes the names of the tensors that are made inside it."""
    scopes = get_current_graph().scopes
    scopes.append(name)
    try:
        yield
    finally:
        scopes.pop()


@contextmanager
def in_sequence(enabled: bool | str = True) -> Iterator[None]:
    """Does nothing, because ops always take effect in the order that they are written."""
    yield


@contextmanager
def ipu(ipu: int) -> Iterator[None]:
    """Does nothing, because a session has one device."""
    yield
