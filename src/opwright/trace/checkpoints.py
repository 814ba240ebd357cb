"""`torch.utils.checkpoint` in a body.

    y = f(detach(x)), with the gradient of f(x)

Forward computes only the first, and backward reads only the second, so nothing inside `f` can be a residual.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.ir.definitions import Define, Definition, Program, RuleResult
from opwright.ir.node import postorder, rewrite
from opwright.trace.lowerings.elementwise.casts import clone, detach
from opwright.trace.lowerings.rules import cotangent_for, with_gradients
from opwright.trace.recording import recorded
from opwright.trace.symbolic import Symbolic
from opwright.trace.trees import tensors_of
from opwright.trace.value import Value

# The keywords of `checkpoint` itself. Random numbers are always the same again, and there is nothing to verify.
_SETTINGS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state")


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs = {name: value for name, value in kwargs.items() if name not in _SETTINGS}
    arguments = _floats_in((args, kwargs))
    values = [tensor.cell.read() for tensor in arguments]
    result = function(*args, **kwargs)
    outputs = [tensor for tensor in _floats_in(result) if not tensor.cell.shares_argument]
    if torch.is_grad_enabled() and outputs:
        for output, value in zip(outputs, _recomputed([out.cell.read() for out in outputs], values), strict=True):
            output.cell.restate(value)
    return result


def _floats_in(tree: Any) -> list[Symbolic]:
    tensors = {id(tensor): tensor for tensor in tensors_of(tree) if isinstance(tensor, Symbolic)}
    return [tensor for tensor in tensors.values() if tensor.cell.read().dtype.is_float]


@recorded
def _recomputed(values: Sequence[Value], arguments: Sequence[Value]) -> list[Value]:
    cut = {value.definition: detach(value).definition for value in arguments}
    twins = rewrite([value.definition for value in values], given=cut, enter=lambda node: not isinstance(node, Program))

    def is_inside(tensor: Definition) -> bool:
        return tensor not in cut and twins.get(tensor, tensor) is not tensor

    def recomputed(value: Value) -> Value:
        inside = postorder(filter(is_inside, [value.definition]), lambda tensor: filter(is_inside, tensor.sources))
        if not any(map(_may_be_saved, inside)):
            return clone(value)  # the tape takes a call that returns its operand to do so for any operand
        twin = detach(Value(value.context, twins[value.definition], value.dtype))
        cotangent = cotangent_for(value)
        return with_gradients([twin], [value], [cotangent], [cotangent])[0]

    return list(map(recomputed, values))


def _may_be_saved(tensor: Definition) -> bool:
    return tensor.is_reduction if isinstance(tensor, Define) else not isinstance(tensor, RuleResult)
