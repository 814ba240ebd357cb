"""Calling a graph: once, in a loop, or on a condition."""

from collections.abc import Iterable
from typing import Any

import torch

from opwright.graph.building.arguments import InputsDict, arguments_for, require_writable
from opwright.graph.building.call_sites import CallSiteInfo
from opwright.graph.building.recording import assign, compute, value_of
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.nodes import Call, Conditional
from opwright.graph.errors import mistake


def call(graph: Graph, *inputs: Any, inputs_dict: InputsDict = None) -> tuple[Tensor, ...]:
    """The graph's outputs. `inputs_dict` maps the graph's own input tensors to what is passed for them."""
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(graph: Graph, *inputs: Any, inputs_dict: InputsDict = None) -> CallSiteInfo:
    """As `call`, but gives the call site, which a gradient graph is connected to."""
    return _add(graph, arguments_for(graph, inputs, inputs_dict), None)


def repeat(graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict = None) -> tuple[Tensor, ...]:
    """Calls the graph in a loop. Its N outputs become its first N inputs in the next round."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: InputsDict = None) -> CallSiteInfo:
    """As `repeat`, but gives the call site."""
    if not hasattr(repeat_count, "__index__") or repeat_count < 0:
        raise mistake(f"the repeat count must be an int, 0 or more, but got {repeat_count!r}.")
    arguments = arguments_for(graph, inputs, inputs_dict)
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
    arguments = [arguments_for(graph, inputs or (), named) for graph, inputs, named in sides]
    if [t.spec for t in then_branch.outputs] != [t.spec for t in else_branch.outputs]:
        raise mistake(f"the outputs of {then_branch.name} and {else_branch.name} differ in number, shape or dtype.")
    outputs = [Tensor(cond.graph, inner.spec, inner.name) for inner in then_branch.outputs]
    first, second = (_node(side[0], given, outputs, None) for side, given in zip(sides, arguments, strict=True))
    updates = [  # the condition is read now, since a branch may update it
        (compute("is_taken", lambda c, wanted: c.reshape(()).bool() == wanted, cond, branch is first), alias, copy)
        for branch, given in zip((first, second), arguments, strict=True)
        for alias, copy in _updated_aliases(branch, given)
    ]
    cond.graph.nodes.append(Conditional(cond, (first, second)))
    for is_taken, alias, copy in updates:
        assign(alias, compute("where", torch.where, is_taken, copy, alias))
    return outputs


def _add(graph: Graph, arguments: list[Tensor], count: int | None) -> CallSiteInfo:
    parent = get_current_graph()
    node = _node(graph, arguments, [Tensor(parent, inner.spec, inner.name) for inner in graph.outputs], count)
    parent.nodes.append(node)
    for alias, copy in _updated_aliases(node, arguments):
        assign(alias, copy)
    return CallSiteInfo(node, parent, arguments)


def _node(graph: Graph, arguments: list[Tensor], outputs: list[Tensor], count: int | None) -> Call:
    by_ref = {position for position, tensor in enumerate(graph.inputs) if tensor in graph.by_ref}
    node = Call(graph, tuple(map(value_of, arguments)), list(zip(graph.outputs, outputs, strict=True)), count, by_ref)
    require_writable(node, arguments)
    graph.is_called = True
    return node


def _updated_aliases(node: Call, arguments: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Each alias that is passed by reference, and the copy of it that the call updates."""
    return [(arguments[position], node.reads[position]) for position in node.modified if arguments[position].view]
