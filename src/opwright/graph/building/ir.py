"""A whole program: a main graph, the graphs that it may call, and its variables."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, cast, get_args

from opwright.graph.building.recording import graph_output
from opwright.graph.building.session_options import PopartIr
from opwright.graph.core import printing
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Graph, GraphSet, Tensor
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.replicas import launched_replicas
from opwright.graph.core.specs import TensorSpec
from opwright.graph.core.tensors import TensorByRef, graph_input
from opwright.graph.errors import mistake
from opwright.trace.trees import is_container, rebuild


class Ir(GraphSet):
    """`replication` is the number of replicas. It is by default the number of processes that torchrun started."""

    def __init__(self, replication: int | None = None) -> None:
        if replication is not None and not (hasattr(replication, "__index__") and replication > 0):
            raise mistake(f"replication is an int, 1 or more, but got {replication!r}. Under torchrun, leave it out.")
        super().__init__(launched_replicas() if replication is None else replication)
        self._pb_ir = PopartIr(self)

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        """Runs `fn` once. Its tensor and `TensorSpec` arguments become the inputs, and what it returns the outputs."""
        name = getattr(fn, "__name__", type(fn).__name__)
        function = getattr(fn, "build", fn)
        try:
            signature = inspect.signature(function)
        except ValueError:  # a builtin such as torch.relu
            signature = inspect.signature(lambda *args, **kwargs: None)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name} cannot be called with these arguments: {error}") from None
        graph = self.create_empty_graph(name)
        try:
            with graph:
                for key, value in bound.arguments.items():
                    bound.arguments[key] = _as_inputs(value, key, _is_by_ref(signature.parameters[key].annotation))
                for output in _outputs(function(*bound.args, **bound.kwargs), name):
                    graph_output(output)
        except BaseException:
            self.graphs.remove(graph)
            raise
        return graph

    def to_dot(self) -> str:
        """The program in Graphviz's language, with each graph drawn once."""
        return printing.to_dot(self.graphs)

    def __str__(self) -> str:
        return "\n\n".join(map(printing.to_text, self.graphs))


def get_ir() -> Ir:
    """The program that is being built."""
    return cast(Ir, get_current_graph().ir)


def _is_by_ref(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return TensorByRef.__name__ in annotation
    return annotation is TensorByRef or any(map(_is_by_ref, get_args(annotation)))


def _as_inputs(value: Any, name: str, by_ref: bool) -> Any:
    if isinstance(value, Tensor | TensorSpec):
        return graph_input(value.shape, value.dtype, name, by_ref, value.meta_shape)
    if isinstance(value, NamedTensors):
        return NamedTensors.from_dict(_as_inputs(dict(sorted(value.to_dict().items())), name, by_ref))
    if type(value) is dict:
        return {key: _as_inputs(item, str(key), by_ref) for key, item in value.items()}
    if is_container(value):
        return rebuild(type(value), [_as_inputs(item, name, by_ref) for item in value])
    return value


def _outputs(result: Any, name: str) -> list[Tensor]:
    is_many = isinstance(result, Iterable) and not isinstance(result, Tensor | dict)
    outputs = [] if result is None else list(result) if is_many else [result]
    for output in outputs:
        if not isinstance(output, Tensor):
            raise mistake(f"{name} returned an object of type {type(output).__name__}. Return tensors, or None.")
    return outputs
