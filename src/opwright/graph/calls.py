"""Calling a graph: once, in a loop, or on a condition."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from opwright.graph import dtypes
from opwright.graph.errors import mistake
from opwright.graph.graphs import Graph, get_current_graph
from opwright.graph.names import NamedTensors
from opwright.graph.nodes import Call, Compute, Conditional
from opwright.graph.recording import assign, copying, value_of
from opwright.graph.tensor import Constant, Tensor, constant
from opwright.trace.trees import is_container

InputsDict = Mapping[Tensor, Any] | None


class CallSiteInfo:
    """One call of a graph, which relates the tensors of that graph to those of its caller, the parent."""

    def __init__(self, node: Call, parent: Graph) -> None:
        self._node = node
        self._parent = parent
        self.called_graph = node.graph
        self.inputs = node.reads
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
        outer = self.graph_to_parent(graph_tensor)
        stand_in = Tensor(self._parent, outer.spec, f"saved_{outer.name}")
        stand_in.earlier = partial(self._as_it_was, outer, graph_tensor not in self.called_graph.inputs)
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
        self._node.by_ref.add(self._position(parent_tensor))
        _require_writable(self._node)

    def _position(self, parent_tensor: Tensor) -> int:
        if parent_tensor not in self.inputs:
            raise mistake(f"{parent_tensor!r} is not an input of this call.")
        return self.inputs.index(parent_tensor)


def call(graph: Graph, *inputs: Any, inputs_dict: InputsDict = None) -> tuple[Tensor, ...]:
    """The graph's outputs. `inputs_dict` maps the graph's own input tensors to what is passed for them."""
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(graph: Graph, *inputs: Any, inputs_dict: InputsDict = None) -> CallSiteInfo:
    """As `call`, but gives the call site, which a gradient graph is connected to."""
    return _add(graph, _arguments(graph, inputs, inputs_dict), None)


def repeat(graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict = None) -> tuple[Tensor, ...]:
    """Calls the graph in a loop. Its N outputs become its first N inputs in the next round."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict = None) -> CallSiteInfo:
    """As `repeat`, but gives the call site."""
    if not hasattr(repeat_count, "__index__") or repeat_count < 0:
        raise mistake(f"the repeat count must be an int, 0 or more, but got {repeat_count!r}.")
    arguments = _arguments(graph, inputs, inputs_dict)
    carried, outputs = ([str(t.spec) for t in tensors] for tensors in (graph.inputs, graph.outputs))
    if carried[: len(outputs)] != outputs:
        raise mistake(f"to repeat {graph.name}, its outputs {outputs} must match its first inputs {carried}.")
    return _add(graph, arguments, int(repeat_count))


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: InputsDict = None,
    else_inputs_dict: InputsDict = None,
) -> list[Tensor]:
    """Calls one of two graphs, whose outputs have the same shapes and dtypes."""
    cond = value_of(cond)
    if cond.nelms != 1:
        raise mistake(f"a condition has one element, but {cond.name} is {cond.spec}. Use ops.where.")
    sides = (then_branch, then_inputs, then_inputs_dict), (else_branch, else_inputs, else_inputs_dict)
    arguments = [_arguments(graph, inputs or (), named) for graph, inputs, named in sides]
    if [t.spec for t in then_branch.outputs] != [t.spec for t in else_branch.outputs]:
        raise mistake(f"the outputs of {then_branch.name} and {else_branch.name} differ in number, shape or dtype.")
    outputs = [Tensor(cond.graph, inner.spec, inner.name) for inner in then_branch.outputs]
    first, second = (_node(side[0], given, outputs, None) for side, given in zip(sides, arguments, strict=True))
    cond.graph.nodes.append(Conditional(cond, (first, second)))
    _update_aliases(first, arguments[0])
    _update_aliases(second, arguments[1])
    return outputs


def _add(graph: Graph, arguments: list[Tensor], count: int | None) -> CallSiteInfo:
    parent = get_current_graph()
    node = _node(graph, arguments, [Tensor(parent, inner.spec, inner.name) for inner in graph.outputs], count)
    parent.nodes.append(node)
    _update_aliases(node, arguments)
    return CallSiteInfo(node, parent)


def _node(graph: Graph, arguments: list[Tensor], outputs: list[Tensor], count: int | None) -> Call:
    by_ref = {position for position, tensor in enumerate(graph.inputs) if tensor in graph.by_ref}
    node = Call(graph, tuple(map(value_of, arguments)), list(zip(graph.outputs, outputs, strict=True)), count, by_ref)
    _require_writable(node)
    graph.is_called = True
    return node


def _update_aliases(node: Call, arguments: list[Tensor]) -> None:
    for position in node.modified:
        if arguments[position].view:
            assign(arguments[position], node.reads[position])


def _require_writable(node: Call) -> None:
    modified = [node.reads[position] for position in node.modified]
    for tensor in modified:
        if isinstance(tensor, Constant) or modified.count(tensor) > 1:
            problem = "is a constant. Pass a variable" if isinstance(tensor, Constant) else "is passed twice"
            raise mistake(f"{node.graph.name} updates {tensor.name} by reference, but it {problem}.")


def _arguments(graph: Graph, inputs: Iterable[Any], inputs_dict: InputsDict) -> list[Tensor]:
    """What is passed for each of the graph's inputs."""
    parent = get_current_graph()
    if not isinstance(graph, Graph):
        raise mistake(f"expected a graph, but got {type(graph).__name__}. Use ir.create_graph, or its own `call`.")
    if graph.ir is not parent.ir or graph is graph.main_graph or parent in graph.reachable():
        raise mistake(f"{parent.name} cannot call {graph.name}: it is of another Ir, or the main graph, or a caller.")
    positional = [item for entry in inputs for item in _flattened(entry)]
    if len(positional) > len(graph.inputs):
        raise mistake(f"{graph.name} takes {len(graph.inputs)} inputs, but got {len(positional)}.")
    given = dict(zip(graph.inputs, positional, strict=False))
    known = set(graph.inputs)
    for inner, outer in (inputs_dict or {}).items():
        if inner in given or inner not in known:
            raise mistake(f"{inner!r} is {'given twice as' if inner in given else 'not'} an input of {graph.name}.")
        given[inner] = outer
    if missing := [inner.name for inner in graph.inputs if inner not in given]:
        raise mistake(f"this call of {graph.name} is missing the inputs {missing}. Pass them, or bind its variables.")
    return [_argument(inner, given[inner]) for inner in graph.inputs]


def _flattened(entry: Any) -> list[Any]:
    if isinstance(entry, NamedTensors):
        return list(entry.tensors)
    if is_container(entry):
        return [item for part in (entry.values() if type(entry) is dict else entry) for item in _flattened(part)]
    return [entry]


def _argument(inner: Tensor, outer: Any) -> Tensor:
    what = f"the input {inner.name} of {inner.graph.name}"
    if not isinstance(outer, Tensor):
        outer = constant(dtypes.converted(dtypes.as_array(outer, what), inner.dtype, what), inner.dtype)
    if outer.spec != inner.spec:
        raise mistake(f"{what} is {inner.spec}, but got {outer.spec}. Create a graph for each shape and dtype.")
    return outer
