"""Graphs some of whose inputs have names, and graphs with tensors bound to those."""

from collections.abc import Mapping
from typing import Any, Self

from opwright.graph.building.arguments import InputsDict
from opwright.graph.building.call_sites import CallSiteInfo
from opwright.graph.building.calls import call_with_info
from opwright.graph.core import printing
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.names import NamedTensors, differences, named_tensors
from opwright.graph.errors import mistake
from opwright.graph.gradients.connections import GradGraphInfo
from opwright.graph.gradients.requests import gradient_of


class BoundGraph:
    """A graph, and what is passed for some of its inputs at every call."""

    def __init__(self, graph: Graph, args: InputsDict = None) -> None:
        self.graph = graph
        self.args = dict(args or {})

    def call(self, *targs: Any, args: InputsDict = None) -> tuple[Tensor, ...]:
        """`args` maps more of the graph's inputs to tensors."""
        return self.call_with_info(*targs, args=args).outputs

    def call_with_info(self, *targs: Any, args: InputsDict = None) -> CallSiteInfo:
        return call_with_info(self.graph, *targs, inputs_dict={**self.args, **(args or {})})

    def bind(self, args: Mapping[Tensor, Tensor]) -> "BoundGraph":
        return BoundGraph(self.graph, {**self.args, **args})


class GraphWithNamedArgs:
    """`args` names some of the inputs of `graph`."""

    _needs_exact_names = True

    def __init__(
        self, graph: Graph, args: NamedTensors | None = None, grad_graph_info: GradGraphInfo | None = None
    ) -> None:
        self.graph = graph
        self.args = args or NamedTensors()
        self._grad_graph_info = grad_graph_info

    @property
    def grad_graph_info(self) -> GradGraphInfo:
        if self._grad_graph_info is None:
            raise AttributeError(f"{self.graph.name} is not a gradient graph. Make one with autodiff.")
        return self._grad_graph_info

    @grad_graph_info.setter
    def grad_graph_info(self, info: GradGraphInfo) -> None:
        self._grad_graph_info = info

    @classmethod
    def from_grad_graph(cls, grad_graph_info: GradGraphInfo, args: NamedTensors | None = None) -> Self:
        return cls(grad_graph_info.graph, args, grad_graph_info)

    def bind(self, args: NamedTensors | Mapping[str, Any] | None = None) -> BoundGraph:
        """`args` has exactly the names of `self.args`, with their shapes and dtypes."""
        if args is None:
            return BoundGraph(self.graph)
        named = named_tensors(args, "bind")
        if foreign := [name for name, tensor in named.to_dict().items() if tensor.graph.ir is not self.graph.ir]:
            raise mistake(f"{foreign} belong to another graph's Ir. Make variables for this one with `args.init()`.")
        expected, given = ({name: t.spec for name, t in tree.to_dict().items()} for tree in (self.args, named))
        if not self._needs_exact_names:
            common = [name for name in expected if name in given]
            expected, given = ({name: specs[name] for name in common} for specs in (expected, given))
        if problems := differences(expected, given):
            raise mistake(f"these tensors cannot be bound to {self.graph.name}. {problems}.")
        return BoundGraph(self.graph, self.args.to_mapping(named))

    def call(self, *targs: Any, args: InputsDict = None) -> tuple[Tensor, ...]:
        return self.bind().call(*targs, args=args)

    def call_with_info(self, *targs: Any, args: InputsDict = None) -> CallSiteInfo:
        return self.bind().call_with_info(*targs, args=args)

    def autodiff(self, *args: Any, **kwargs: Any) -> "GraphWithNamedArgs":
        """The same as `autodiff(self, ...)`."""
        info = gradient_of(self.graph, *args, **kwargs)
        return GraphWithNamedArgs(info.graph, None, info)

    def print_schedule(self) -> str:
        return printing.to_text(self.graph)


class PhaseGraph(GraphWithNamedArgs):
    """A graph that loads, stores, exchanges, serialises or accumulates, as one phase of a step.

    Several take their inputs from one tree, so `bind` takes the names that it knows and leaves the rest. A call still
    needs every input.
    """

    _needs_exact_names = False
