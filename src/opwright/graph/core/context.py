"""Which graph is being built, and the scopes that can be opened in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from opwright.graph.core.graphs import OPEN, Graph
from opwright.graph.errors import mistake


def get_current_graph() -> Graph:
    """The graph that ops are being added to."""
    if not OPEN.graphs:
        raise mistake("this is outside any graph. Put it inside `with ir.main_graph:` or in a graph's function.")
    return OPEN.graphs[-1]


def graphs_open() -> int:
    return len(OPEN.graphs)


def get_main_graph() -> Graph:
    """The main graph of the program that is being built."""
    return get_current_graph().main_graph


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
