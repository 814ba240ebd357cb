"""Gradient graphs: plain, accumulating, and recomputing their activations."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, overload

import numpy as np

from opwright.graph import dtypes
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.names import NamedReplicaGrouping, NamedTensors, sanitise
from opwright.graph.errors import mistake
from opwright.graph.gradients.connections import GradGraphInfo
from opwright.graph.gradients.recomputation import with_recomputation
from opwright.graph.gradients.requests import Chosen, gradient_of, listed
from opwright.graph.modules.binding import GraphWithNamedArgs, PhaseGraph
from opwright.graph.modules.factories import NamedVariableFactories, add_variable_input
from opwright.graph.ops import var_updates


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
    info = gradient_of(forward, grads_provided, grads_required, called_graphs_grad_info, method)
    return info if graph is forward else GraphWithNamedArgs(info.graph, None, info)


def autodiff_with_accumulation(
    graph: GraphWithNamedArgs,
    tensors_to_accumulate_grads: Iterable[Tensor] | NamedTensors,
    grads_required: Chosen = None,
    *,
    grads_provided: Chosen = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
    replica_groupings: NamedReplicaGrouping | None = None,
) -> tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """A gradient graph that keeps the running mean of some gradients, and returns only those of `grads_required`.

    Its variables are `accum.<name>` and `mean_accum_counter`. Zeroing the counter starts a new mean.
    `replica_groupings` has the accumulators' groupings, under the names of their tensors.
    """
    graph = GraphWithNamedArgs(graph) if isinstance(graph, Graph) else graph
    returned, accumulated = listed(grads_required or ()), listed(tensors_to_accumulate_grads)
    required = list(dict.fromkeys([*returned, *accumulated]))
    info = autodiff(graph, grads_provided, required, called_graphs_grad_info).grad_graph_info
    gradients = dict(zip(info.outputs, info.graph.outputs, strict=True))
    names = {tensor: name for name, tensor in graph.args.to_dict().items()}
    factories, args = NamedVariableFactories(), NamedTensors()
    groupings = replica_groupings.to_dict() if replica_groupings else {}

    def state(name: str, shape: tuple[int, ...], dtype: dtypes.dtype, grouping: Any = None) -> Tensor:
        tensor, factory = add_variable_input(name, partial(np.zeros, shape), dtype, True, grouping)
        factories.insert(name, factory)
        args.insert(name, tensor)
        return tensor

    with info.graph:
        counter = state("mean_accum_counter", (), dtypes.float32)
        for tensor in dict.fromkeys(accumulated):
            name = names.get(tensor) or sanitise(tensor.name)
            mean = state(f"accum.{name}", tensor.shape, tensor.dtype, groupings.get(name))
            var_updates.accumulate_mean_(mean, gradients[tensor], counter)
        counter += 1
    info.outputs, info.graph.outputs = tuple(returned), tuple(gradients[tensor] for tensor in returned)
    return factories, PhaseGraph(info.graph, args, info)


def recompute_graph(grad_graph: GraphWithNamedArgs | GradGraphInfo) -> GraphWithNamedArgs:
    """The same gradients, from the forward graph's inputs alone. Its activations are computed again, and not kept."""
    if isinstance(grad_graph, GradGraphInfo):
        grad_graph = GraphWithNamedArgs(grad_graph.graph, None, grad_graph)
    if not hasattr(grad_graph, "grad_graph_info"):
        raise mistake("recompute_graph takes a gradient graph. Pass it what autodiff gave.")
    info, passed = with_recomputation(grad_graph.grad_graph_info)
    return PhaseGraph(info.graph, grad_graph.args.remap(passed), info)
