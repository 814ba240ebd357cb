"""The tensors that no op makes: constants and inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.graph import dtypes
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.specs import TensorSpec, spec_of
from opwright.graph.errors import mistake


class TensorByRef(Tensor):
    """As the annotation of a graph's parameter, it makes updates in place reach the caller's tensor."""


class Stored(Tensor):
    """It has memory of its own, which starts as `data`."""

    def __init__(self, graph: Graph, data: np.ndarray, name: str, spec: TensorSpec | None = None) -> None:
        super().__init__(graph, spec or spec_of(data.shape, data.dtype), name)
        self.data = data


class Constant(Stored):
    """A tensor that never changes."""


def constant(data: Any, dtype: Any = None, name: str | None = None, downcast: bool = True) -> Constant:
    """A constant of the current graph. Its dtype is chosen as a variable's is."""
    return Constant(get_current_graph(), dtypes.initial_data(data, dtype, downcast, "a constant"), name or "constant")


def graph_input(
    shape: Sequence[int],
    dtype: Any,
    name: str | None = None,
    by_ref: bool = False,
    meta_shape: Sequence[int] | None = None,
) -> Tensor:
    """One more input of the current graph. With `by_ref`, updates in place reach the caller's tensor."""
    graph = get_current_graph()
    if graph is graph.main_graph:
        raise mistake("the main graph has no inputs. Use h2d_stream and ops.host_load, or create a graph.")
    if graph.is_called:
        raise mistake(f"{graph.name} has been called already. Add its inputs before the first call.")
    graph.inputs += (Tensor(graph, spec_of(shape, dtype, meta_shape), name or "input"),)
    if by_ref:
        graph.by_ref.add(graph.inputs[-1])
    return graph.inputs[-1]
