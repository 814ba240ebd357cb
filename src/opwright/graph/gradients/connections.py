"""How a gradient graph is connected to the graph that it is the gradient of."""

from dataclasses import dataclass
from enum import Enum

from opwright.graph.building.call_sites import CallSiteInfo
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.tensors import Constant, graph_input
from opwright.graph.errors import mistake


class ExpectedConnectionType(Enum):
    Fwd = "Fwd"  # a tensor of the forward graph
    FwdGrad = "FwdGrad"  # its gradient


@dataclass(frozen=True)
class ExpectedConnection:
    """A tensor of the forward graph, and whether a gradient graph takes or gives its value or its gradient."""

    connection_type: ExpectedConnectionType
    fwd_tensor: Tensor


class GradGraphInfo:
    """`graph` takes the provided gradients, then forward values, and returns the required gradients."""

    def __init__(self, forward_graph: Graph, graph: Graph) -> None:
        self.forward_graph = forward_graph
        self.graph, graph.gradient_of = graph, self
        self.outputs: tuple[Tensor, ...] = ()  # the forward inputs whose gradients it returns
        self.connections: dict[Tensor, ExpectedConnection] = {}  # by the gradient graph's input
        self._values: dict[Tensor, Tensor] = {}

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        return tuple(self.connections.values())

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        return tuple(ExpectedConnection(ExpectedConnectionType.FwdGrad, tensor) for tensor in self.outputs)

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(connection.fwd_tensor for connection in self.connections.values())

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The forward values that the gradient graph needs, from one forward call. Pass it as `args`."""
        if not isinstance(fwd_call_info, CallSiteInfo) or fwd_call_info.called_graph is not self.forward_graph:
            raise mistake(f"inputs_dict takes what call_with_info gave for a call of {self.forward_graph.name}.")
        return {own: fwd_call_info.activation(tensor) for tensor, own in self._values.items()}

    def fwd_graph_ins_to_grad_parent_outs(self, grad_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The gradients from one call, by the forward graph's inputs."""
        if not isinstance(grad_call_info, CallSiteInfo) or grad_call_info.called_graph is not self.graph:
            raise mistake(f"expected what call_with_info gave for a call of {self.graph.name}.")
        return dict(zip(self.outputs, grad_call_info.outputs, strict=True))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The gradients from one call, by what was passed to the forward call. A tensor passed twice gets the sum."""
        totals: dict[Tensor, Tensor] = {}
        for inner, gradient in self.fwd_graph_ins_to_grad_parent_outs(grad_call_info).items():
            outer = fwd_call_info.graph_to_parent(inner)
            totals[outer] = totals[outer] + gradient if outer in totals else gradient
        return totals

    def add_gradient_input(self, output: Tensor) -> Tensor:
        return self._add_input(ExpectedConnectionType.FwdGrad, output, f"grad_{output.name}")

    def forward_value(self, tensor: Tensor) -> Tensor:
        """The gradient graph's tensor for a forward one: an input as it was passed, or another as it ended."""
        if isinstance(tensor, Constant):
            return Constant(self.graph, tensor.data, tensor.name)
        if tensor not in self._values:
            self._values[tensor] = self._add_input(ExpectedConnectionType.Fwd, tensor, tensor.name)
        return self._values[tensor]

    def _add_input(self, kind: ExpectedConnectionType, tensor: Tensor, name: str) -> Tensor:
        with self.graph:
            own = graph_input(tensor.shape, tensor.dtype, name)
        self.connections[own] = ExpectedConnection(kind, tensor)
        return own
