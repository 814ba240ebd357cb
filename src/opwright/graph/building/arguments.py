"""Matching what a call passes to the inputs of its graph."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from opwright.graph import dtypes
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.nodes import Call
from opwright.graph.core.tensors import Constant, constant
from opwright.graph.errors import mistake
from opwright.trace.trees import is_container

InputsDict = Mapping[Tensor, Any] | None


def arguments_for(graph: Graph, inputs: Iterable[Any], inputs_dict: InputsDict) -> list[Tensor]:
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


def require_writable(node: Call, arguments: Sequence[Tensor]) -> None:
    """What the call updates is no constant, and no other input by reference could tell a copy from the real thing."""
    for position in node.modified:
        tensor = arguments[position]
        start = f"{node.graph.name} updates {tensor.name} by reference"
        if any(isinstance(owner, Constant) or owner.earlier for owner in _owners(tensor)):
            raise mistake(f"{start}, but it is a constant or an activation. Pass a variable.")
        if any(_overlap(tensor, arguments[other]) for other in node.by_ref - {position}):
            raise mistake(f"{start}, but it is passed twice, or with an alias. Pass it once, or `t + 0` for the other.")


def _owners(tensor: Tensor) -> set[Tensor]:
    return {owner for base in tensor.view.bases for owner in _owners(base)} if tensor.view else {tensor}


def _overlap(a: Tensor, b: Tensor) -> bool:
    if a is b or _owners(a).isdisjoint(_owners(b)):
        return a is b
    owners = list(_owners(a) | _owners(b))
    return bool(torch.isin(_places(a, owners), _places(b, owners)).any())


def _places(tensor: Tensor, owners: list[Tensor]) -> torch.Tensor:
    """Where each element lies in the owners, laid end to end."""
    if tensor.view:
        return tensor.view.read(*(_places(base, owners) for base in tensor.view.bases))
    start = sum(owner.nelms for owner in owners[: owners.index(tensor)])
    return torch.arange(start, start + tensor.nelms, device="cpu").reshape(tensor.shape)
