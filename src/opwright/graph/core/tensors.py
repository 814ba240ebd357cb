"""The tensors that no op makes: variables, constants and inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.graph import dtypes
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.specs import spec_of
from opwright.graph.errors import mistake


class TensorByRef(Tensor):
    """As the annotation of a graph's parameter, it makes updates in place reach the caller's tensor."""


class Stored(Tensor):
    """It has memory of its own, which starts as `data`."""

    def __init__(self, graph: Graph, data: np.ndarray, name: str) -> None:
        super().__init__(graph, spec_of(data.shape, data.dtype), name)
        self.data = data
        self.is_from_initialiser = False


class Variable(Stored):
    """A tensor that keeps its value on the device between runs."""


class Constant(Stored):
    """A tensor that never changes."""


def variable(data: Any, dtype: Any = None, name: str | None = None, downcast: bool = True) -> Variable:
    """A variable of the main graph. Without a `dtype`, 64-bit data is narrowed to 32 bits unless `downcast` is off."""
    graph = get_current_graph()
    if graph is not graph.main_graph:
        raise mistake(
            f"variables belong to the main graph, but this is {graph.name}. "
            "Pass the variable in, or use a module's add_variable_input."
        )
    created = Variable(graph, dtypes.initial_data(data, dtype, downcast, "a variable"), name or "variable")
    graph.ir.variables.append(created)
    return created


def constant(data: Any, dtype: Any = None, name: str | None = None, downcast: bool = True) -> Constant:
    """A constant of the current graph. Its dtype is chosen as a variable's is."""
    return Constant(get_current_graph(), dtypes.initial_data(data, dtype, downcast, "a constant"), name or "constant")


def graph_input(shape: Sequence[int], dtype: Any, name: str | None = None, by_ref: bool = False) -> Tensor:
    """One more input of the current graph. With `by_ref`, updates in place reach the caller's tensor."""
    graph = get_current_graph()
    if graph is graph.main_graph:
        raise mistake("the main graph has no inputs. Use h2d_stream and ops.host_load, or create a graph.")
    if graph.is_called:
        raise mistake(f"{graph.name} has been called already. Add its inputs before the first call.")
    graph.inputs += (Tensor(graph, spec_of(shape, dtype), name or "input"),)
    if by_ref:
        graph.by_ref.add(graph.inputs[-1])
    return graph.inputs[-1]
