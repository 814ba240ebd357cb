"""The gradient graph of a module that has a `build_grad`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opwright.graph.building.recording import graph_output, value_of
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.errors import mistake
from opwright.graph.gradients.connections import GradGraphInfo
from opwright.graph.ops.pointwise import identity
from opwright.graph.ops.shapes import init


class _Saved(dict[str, Any]):
    """`aux` as `build_grad` sees it. Reading a forward tensor makes it an input of the gradient graph."""

    def __init__(self, aux: Mapping[str, Any], info: GradGraphInfo) -> None:
        super().__init__(aux)
        self._info = info

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise mistake(f"build saved nothing as aux[{key!r}]. It saved {list(self)}.")
        return self._brought(super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _brought(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self._brought, item))
        if item not in self._info.forward_graph:
            return item
        with self._info.forward_graph as forward:
            is_updated = item in forward.inputs and item in forward.written()  # the caller has only its first value
            return self._info.forward_value(identity(item) if is_updated else value_of(item))


def hand_written_gradient(
    graph: Graph,
    variables: Mapping[str, Tensor],
    aux: Mapping[str, Any],
    build_grad: Callable[[Any, Sequence[Tensor]], tuple[Any, Mapping[str, Tensor]]],
    provided: Sequence[Tensor],
    required: Sequence[Tensor],
) -> GradGraphInfo:
    info = GradGraphInfo(graph, graph.ir.create_empty_graph(f"{graph.name}_grad"))
    info.outputs = tuple(required)
    with info.graph:
        returned, var_grad = build_grad(_Saved(aux, info), [info.add_gradient_input(output) for output in provided])
        if unknown := [name for name in var_grad if name not in variables]:
            raise mistake(f"build_grad set var_grad for {unknown}, but the variables are {list(variables)}.")
        if absent := [name for name, tensor in variables.items() if tensor in required and name not in var_grad]:
            raise mistake(f"build_grad of {graph.name} must set var_grad for {absent}.")
        gradients = _by_input(returned, graph, set(variables.values()), required)
        gradients |= {variables[name]: var_grad[name] for name in var_grad}
        for tensor in required:
            gradient = init(*tensor.spec) if gradients[tensor] is None else gradients[tensor]
            if value_of(gradient).spec != tensor.spec:
                raise mistake(f"build_grad gave {gradient.spec} as the gradient of {tensor.name}, a {tensor.spec}.")
            graph_output(gradient)
    return info


def _by_input(returned: Any, graph: Graph, variables: set[Tensor], required: Sequence[Tensor]) -> dict[Tensor, Any]:
    """It may return gradients for the required inputs, the floating-point ones or all. None stands for zero."""
    gradients = [] if returned is None else [returned] if isinstance(returned, Tensor) else list(returned)
    inputs = [tensor for tensor in graph.inputs if tensor not in variables]
    choices = inputs, [t for t in inputs if t.dtype.is_floating_point], [t for t in required if t in inputs]
    for tensors in choices:
        if len(tensors) == len(gradients):
            return dict(zip(tensors, gradients, strict=True))
    raise mistake(
        f"build_grad of {graph.name} returned {len(gradients)} gradients. "
        f"Return one for each of {[tensor.name for tensor in choices[1]]}, and put those of variables in var_grad."
    )
