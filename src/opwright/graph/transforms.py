"""Graphs made from graphs: gradients, accumulated gradients and recomputation."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from opwright.graph import dtypes
from opwright.graph.binding import GraphWithNamedArgs
from opwright.graph.connections import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from opwright.graph.errors import mistake
from opwright.graph.factories import NamedVariableFactories, VariableFactory
from opwright.graph.gradients import Gradients
from opwright.graph.graphs import Graph
from opwright.graph.names import NamedTensors
from opwright.graph.ops import var_updates
from opwright.graph.recomputation import with_recomputation
from opwright.graph.tensor import Tensor

__all__ = [
    "ExpectedConnection",
    "ExpectedConnectionType",
    "GradGraphInfo",
    "autodiff",
    "autodiff_with_accumulation",
    "recompute_graph",
]

Chosen = Iterable[Tensor] | NamedTensors | None


@overload
def autodiff(graph: Graph, *args: Any, **kwargs: Any) -> GradGraphInfo: ...
@overload
def autodiff(graph: GraphWithNamedArgs, *args: Any, **kwargs: Any) -> GraphWithNamedArgs: ...
def autodiff(
    graph: Any,
    grads_provided: Chosen = None,
    grads_required: Chosen = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
    method: str = "auto",
) -> Any:
    """The graph that takes the gradients of the outputs `grads_provided`, and gives those of `grads_required`.

    By default these are all the floating-point outputs and inputs. A plain `Graph` gives a `GradGraphInfo`. A module's
    `build_grad` is used unless `method` is "autodiff".
    """
    forward = graph.graph if isinstance(graph, GraphWithNamedArgs) else graph
    if not isinstance(forward, Graph) or forward is forward.main_graph:
        raise mistake(f"autodiff takes a graph from create_graph, before it is bound, but got {graph!r}.")
    if method not in ("auto", "autodiff", "build_grad") or (method == "build_grad" and not forward.own_gradient):
        raise mistake(f'method is "auto", "autodiff" or, for a module that has one, "build_grad". Got {method!r}.')
    provided = _chosen(grads_provided, forward.outputs, f"grads_provided takes outputs of {forward.name}")
    required = _chosen(grads_required, forward.inputs, f"grads_required takes inputs of {forward.name}")
    if forward.own_gradient and method != "autodiff":
        info = forward.own_gradient(provided, required)
    else:
        pairs = (called_graphs_grad_info or {}).items()
        given = {getattr(key, "graph", key): getattr(value, "grad_graph_info", value) for key, value in pairs}
        info = Gradients(given).derived(forward, provided, required)
    return info if graph is forward else GraphWithNamedArgs(info.graph, None, info)


def autodiff_with_accumulation(
    graph: GraphWithNamedArgs,
    tensors_to_accumulate_grads: Iterable[Tensor] | NamedTensors,
    grads_required: Chosen = None,
    *,
    grads_provided: Chosen = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """A gradient graph that keeps the running mean of some gradients, and returns only those of `grads_required`.

    Its variables are `accum.<name>` and `mean_accum_counter`. Zeroing the counter starts a new mean.
    """
    graph = GraphWithNamedArgs(graph) if isinstance(graph, Graph) else graph
    returned, accumulated = _listed(grads_required or ()), _listed(tensors_to_accumulate_grads)
    required = list(dict.fromkeys([*returned, *accumulated]))
    info = autodiff(graph, grads_provided, required, called_graphs_grad_info).grad_graph_info
    gradients = dict(zip(info.outputs, info.graph.outputs, strict=True))
    names = {tensor: name for name, tensor in graph.args.to_dict().items()}
    factories, args = NamedVariableFactories(), NamedTensors()

    def state(name: str, shape: tuple[int, ...], dtype: dtypes.dtype) -> Tensor:
        factories.insert(name, factory := VariableFactory(partial(np.zeros, shape), dtype, name, by_ref=True))
        args.insert(name, tensor := factory.create_input())
        return tensor

    with info.graph:
        counter = state("mean_accum_counter", (), dtypes.float32)
        for tensor in dict.fromkeys(accumulated):
            name = names.get(tensor) or re.sub(r"\W|^(?=\d)", "_", tensor.name)
            var_updates.accumulate_mean_(state(f"accum.{name}", *tensor.spec), gradients[tensor], counter)
        counter += 1
    info.outputs, info.graph.outputs = tuple(returned), tuple(gradients[tensor] for tensor in returned)
    return factories, GraphWithNamedArgs(info.graph, args, info)


def recompute_graph(grad_graph: GraphWithNamedArgs | GradGraphInfo) -> GraphWithNamedArgs:
    """The same gradients, from the forward graph's inputs alone. Its activations are computed again, and not kept."""
    if isinstance(grad_graph, GradGraphInfo):
        grad_graph = GraphWithNamedArgs(grad_graph.graph, None, grad_graph)
    if not hasattr(grad_graph, "grad_graph_info"):
        raise mistake("recompute_graph takes a gradient graph. Pass it what autodiff gave.")
    info, passed = with_recomputation(grad_graph.grad_graph_info)
    return GraphWithNamedArgs(info.graph, grad_graph.args.remap(passed), info)


def _listed(tensors: Iterable[Tensor] | NamedTensors) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return list(tensors.tensors if isinstance(tensors, NamedTensors) else tensors)


def _chosen(tensors: Chosen, among: Sequence[Tensor], rule: str) -> list[Tensor]:
    if tensors is None:
        return [tensor for tensor in among if tensor.dtype.is_floating_point]
    chosen = _listed(tensors)
    for tensor in chosen:
        if tensor not in among or not tensor.dtype.is_floating_point:
            raise mistake(f"{rule} that are floating-point, but got {tensor!r}. Use the graph's own tensors.")
    return chosen
