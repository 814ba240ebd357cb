"""Graphs some of whose inputs have names, and graphs with tensors bound to those."""

from collections.abc import Mapping
from typing import Any

from opwright.graph import printing
from opwright.graph.calls import CallSiteInfo, InputsDict, call_with_info
from opwright.graph.connections import GradGraphInfo
from opwright.graph.errors import mistake
from opwright.graph.graphs import Graph
from opwright.graph.names import NamedTensors, differences
from opwright.graph.tensor import Tensor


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

    def bind(self, args: NamedTensors | Mapping[str, Any] | None = None) -> BoundGraph:
        """`args` has exactly the names of `self.args`, with their shapes and dtypes."""
        if args is None:
            return BoundGraph(self.graph)
        named = NamedTensors.from_dict(args) if isinstance(args, Mapping) else args
        if not isinstance(named, NamedTensors) or not all(isinstance(t, Tensor) for t in named.values_flat()):
            raise mistake(f"bind takes named tensors, such as `args.init()` gives, but got {args!r}.")
        expected, given = ({name: t.spec for name, t in tree.to_dict().items()} for tree in (self.args, named))
        if problems := differences(expected, given):
            raise mistake(f"these tensors cannot be bound to {self.graph.name}. {problems}.")
        return BoundGraph(self.graph, self.args.to_mapping(named))

    def call(self, *targs: Any, args: InputsDict = None) -> tuple[Tensor, ...]:
        return self.bind().call(*targs, args=args)

    def call_with_info(self, *targs: Any, args: InputsDict = None) -> CallSiteInfo:
        return self.bind().call_with_info(*targs, args=args)

    def autodiff(self, *args: Any, **kwargs: Any) -> "GraphWithNamedArgs":
        """The same as `autodiff(self, ...)`."""
        from opwright.graph.transforms import autodiff

        return autodiff(self, *args, **kwargs)

    def print_schedule(self) -> str:
        return printing.to_text(self.graph)
