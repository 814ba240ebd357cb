"""Which graph is being built, and the scopes that can be opened in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from opwright.graph.core.graphs import OPEN, Graph
from opwright.graph.errors import mistake


def get_current_graph() -> Graph:
    """The graph that ops are being added to."""
    if not OPEN.graphs:
        raise mistake("this is outside any graph. Put it inside `with ir.main_graph:` or in a graph's function.")
    return OPEN.graphs[-1]


class Context(NamedTuple):
    graph: Graph
    main_graph: Graph


def get_current_context() -> Context:
    return Context(get_current_graph(), get_main_graph())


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
