"""Names for the definitions of a call, from the body's arguments and variables. They are only ever printed."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opwright.autodiff.reverse import intermediate_gradients
from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import Define, Definition, Load, Program, RuleResult, definitions_under
from opwright.ir.expressions import Apply
from opwright.ir.reductions import Reduce
from opwright.ops.calls.traces import ResolvedCall
from opwright.trace.body import Body
from opwright.trace.names import name_of
from opwright.trace.trees import is_container, unflatten

_TENSOR: Any = object()
_IN_MODULE = re.compile(r"\._(?:parameters|buffers|modules)\['(\w+)'\]")


@dataclass(frozen=True)
class Label:
    name: str  # of the tensor, or of the one that it goes into
    is_variable: bool = False
    part: str = ""  # says how it goes into that one

    def __str__(self) -> str:
        return f"{self.part} {self.name}" if self.part else self.name


Labels = dict[Definition, Label]


def input_names(body: Body, call: ResolvedCall) -> list[str]:
    args, kwargs = unflatten(call.structure, iter(lambda: _TENSOR, None), iter(call.floats))
    arguments = [path for name, value in body.bind(args, kwargs).arguments.items() for path in _paths(name, value)]
    captured = [_IN_MODULE.sub(_as_written, read.description) for read in call.snapshot.state.tensor_reads]
    return distinct(call.trace.inputs(arguments, captured, "random seed"))


def forward_labels(call: ResolvedCall, inputs: Sequence[str]) -> Labels:
    """A tensor keeps the first variable that it is assigned to. A variable that is assigned again gets a number."""
    program = call.trace.program
    labels: Labels = {tensor: Label(name, True) for tensor, name in zip(program.inputs, inputs, strict=True)}
    for tensor, origin in call.trace.origins:
        is_settled = tensor in labels and labels[tensor].is_variable
        if not is_settled and (name := name_of(origin)) and (name.is_variable or tensor not in labels):
            labels[tensor] = Label(name.text, name.is_variable, _part(tensor) if name.is_inside else "")
    results = list(_paths("result", unflatten(call.trace.result, iter(lambda: _TENSOR, None), iter(()))))
    ends = list(zip(program.outputs, results, strict=False))
    if updates := call.trace.updates:
        ends = [(program.outputs[n], result) for n, result in zip(updates.returned, results, strict=True)]
        for tensors in (updates.values, program.outputs):
            labels |= {
                tensor: Label(f"new {inputs[slot]}", True)
                for tensor, slot in zip(tensors, updates.slots, strict=False)
                if tensor not in program.inputs
            }
    for tensor, result in ends:
        is_settled = tensor in labels and labels[tensor].is_variable
        labels[tensor] = labels[tensor] if is_settled else Label(result, True)
    whole = [tensor for tensor, label in labels.items() if not label.part]
    names = distinct(labels[tensor].name for tensor in whole)
    labels |= {tensor: replace(labels[tensor], name=name) for tensor, name in zip(whole, names, strict=True)}
    return spread(program.outputs, labels)


def with_gradients(
    labels: Labels, outputs: Sequence[Definition], cotangents: Sequence[Definition | None], inputs: Sequence[Definition]
) -> Labels:
    """Several tensors may have one gradient, which is then named after a variable among them, the last if any."""
    found = intermediate_gradients(outputs, cotangents, inputs).items()
    named = sorted(((labels[t], gradient) for t, gradient in found if t in labels), key=lambda p: not p[0].is_variable)
    return {gradient: Label(f"grad({label})", label.is_variable) for label, gradient in reversed(named)} | labels


def spread(roots: Iterable[Definition], labels: Labels) -> Labels:
    """A tensor with no name takes that of a view or conversion of it, or is called a part of its first consumer."""
    found = dict(labels)
    for tensor in reversed(definitions_under(roots)):
        if (label := found.get(tensor)) is None:
            continue
        for source in tensor.sources:
            if not label.part and is_view(tensor) and len(tensor.sources) == 1 and source.numel is tensor.numel:
                if source not in labels or (label.is_variable and not labels[source].is_variable):
                    found[source] = label
            elif source not in labels and (source not in found or found[source].part):
                found[source] = Label(label.name, part=_part(source))
    return found


def variables(program: Program, labels: Labels) -> dict[Definition, str]:
    """Where a tensor and its views share a name, it goes to the last of them, or to an input."""
    tensors = [*program.definitions, *program.inputs]
    owners = {label.name: tensor for tensor in tensors if (label := labels.get(tensor)) and label.is_variable}
    return {tensor: name for name, tensor in owners.items()}


def is_view(tensor: Definition) -> bool:
    """Or a conversion: it computes nothing of its own."""
    body = tensor.body if isinstance(tensor, Define) else None
    while isinstance(body, Apply) and (body.primitive.name == "cast" or not body.primitive.cost):
        body = body.operands[0]
    return isinstance(body, Load) or isinstance(tensor, RuleResult)


def distinct(names: Iterable[str]) -> list[str]:
    uses, found = Counter[str](), []
    for name in names:
        uses[name] += 1
        found.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return found


def _part(tensor: Definition) -> str:
    if isinstance(tensor, Define) and isinstance(tensor.body, Reduce):
        return f"{tensor.body.reducer} in"
    return "convolution in" if isinstance(tensor, Convolution) else "part of"


def _as_written(member: re.Match[str]) -> str:
    return f"[{member[1]}]" if member[1].isdigit() else f".{member[1]}"


def _paths(name: str, tree: Any) -> list[str]:
    """Of the tensors in a tree, in order."""
    if not is_container(tree):
        return [name] if tree is _TENSOR else []
    items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    return [path for key, item in items for path in _paths(f"{name}[{key!r}]", item)]
