"""Checking what is asked of autodiff, and choosing between a derived gradient and a module's own."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.names import NamedTensors
from opwright.graph.errors import mistake
from opwright.graph.gradients.connections import GradGraphInfo
from opwright.graph.gradients.reverse import Gradients

Chosen = Iterable[Tensor] | NamedTensors | None


def gradient_of(
    forward: Any,
    grads_provided: Chosen = None,
    grads_required: Chosen = None,
    called_graphs_grad_info: Mapping[Any, Any] | None = None,
    method: str = "auto",
) -> GradGraphInfo:
    if not isinstance(forward, Graph) or forward is forward.main_graph:
        raise mistake(f"autodiff takes a graph from create_graph, before it is bound, but got {forward!r}.")
    if method not in ("auto", "autodiff", "build_grad") or (method == "build_grad" and not forward.own_gradient):
        raise mistake(f'method is "auto", "autodiff" or, for a module that has one, "build_grad". Got {method!r}.')
    provided = _chosen(grads_provided, forward.outputs, f"grads_provided takes outputs of {forward.name}")
    required = _chosen(grads_required, forward.inputs, f"grads_required takes inputs of {forward.name}")
    if forward.own_gradient and method != "autodiff":
        return forward.own_gradient(provided, required)
    pairs = (called_graphs_grad_info or {}).items()
    given = {getattr(key, "graph", key): getattr(value, "grad_graph_info", value) for key, value in pairs}
    return Gradients(given).derived(forward, provided, required)


def listed(tensors: Iterable[Tensor] | NamedTensors) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return list(tensors.tensors if isinstance(tensors, NamedTensors) else tensors)


def _chosen(tensors: Chosen, among: Sequence[Tensor], rule: str) -> list[Tensor]:
    if tensors is None:
        return [tensor for tensor in among if tensor.dtype.is_floating_point]
    chosen = listed(tensors)
    for tensor in chosen:
        if tensor not in among or not tensor.dtype.is_floating_point:
            raise mistake(f"{rule} that are floating-point, but got {tensor!r}. Use the graph's own tensors.")
    return chosen
