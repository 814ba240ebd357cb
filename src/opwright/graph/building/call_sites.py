"""One call of a graph, as its caller sees it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from opwright.graph.building.arguments import require_writable
from opwright.graph.core.composition import copying
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.nodes import Call, Compute
from opwright.graph.errors import mistake


class CallSiteInfo:
    """One call of a graph, which relates the tensors of that graph to those of its caller, the parent."""

    def __init__(self, node: Call, parent: Graph, inputs: Sequence[Tensor] = ()) -> None:
        """`inputs` are what was passed, where that is not what the node reads: it reads a copy of an alias."""
        self._node = node
        self._parent = parent
        self.called_graph = node.graph
        self.inputs = tuple(inputs) or node.reads
        self.outputs = tuple(outer for _, outer in node.results[: len(node.graph.outputs)])

    def parent_input(self, idx: int) -> Tensor:
        return self.inputs[idx]

    def parent_output(self, idx: int) -> Tensor:
        return self.outputs[idx]

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """What was passed for an input, or else the value that the called graph's tensor had when this call ended."""
        graph, results = self.called_graph, self._node.results
        if graph_tensor not in graph:
            raise mistake(f"{graph_tensor!r} is not a tensor of the called graph, {graph.name}.")
        if graph_tensor in graph.inputs:
            return self.inputs[graph.inputs.index(graph_tensor)]
        if graph_tensor not in dict(results):
            if self._node.count is not None or graph_tensor.view:
                raise mistake(f"{graph_tensor.name} is not an input or an output of {graph.name}. Return it.")
            results.append((graph_tensor, Tensor(self._parent, graph_tensor.spec, graph_tensor.name)))
        return next(outer for inner, outer in results if inner is graph_tensor)

    def activation(self, graph_tensor: Tensor) -> Tensor:
        """As `graph_to_parent`, but it keeps its value whatever the parent updates in place before it is used."""
        if self._node.count is not None:
            raise mistake("a loop keeps no activations. Put it in a graph, and apply autodiff to that.")
        passed = dict(zip(self.called_graph.inputs, self._node.reads, strict=True))
        outer = passed[graph_tensor] if graph_tensor in passed else self.graph_to_parent(graph_tensor)
        stand_in = Tensor(self._parent, outer.spec, f"saved_{outer.name}")
        stand_in.earlier = partial(self._as_it_was, outer, graph_tensor not in passed)
        return stand_in

    def _as_it_was(self, outer: Tensor, is_result: bool) -> Tensor:
        nodes = self._parent.nodes
        start = nodes.index(self._node) + is_result
        if not any((isinstance(n, Compute) or outer in n.reads) and outer in n.writes for n in nodes[start:]):
            return outer
        kept = Tensor(self._parent, outer.spec, f"kept_{outer.name}")
        nodes.insert(start, copying(outer, kept))
        return kept

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        return self.called_graph.inputs[self._position(parent_tensor)]

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = True) -> None:
        """Passes this input by reference, as if it had been declared `TensorByRef`."""
        position = self._position(parent_tensor)
        if parent_tensor.view:
            raise mistake(f"{parent_tensor.name} is an alias, and was copied in. Annotate the parameter TensorByRef.")
        require_writable(replace(self._node, by_ref=self._node.by_ref | {position}), self.inputs)
        self._node.by_ref.add(position)

    def _position(self, parent_tensor: Tensor) -> int:
        if parent_tensor not in self.inputs:
            raise mistake(f"{parent_tensor!r} is not an input of this call.")
        return self.inputs.index(parent_tensor)
