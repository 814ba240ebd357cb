"""`torch.utils.checkpoint` in a body.

    y = f(detach(x)), with the gradient of f(x)

Forward computes only the first, and backward reads only the second, so nothing inside `f` can be a residual.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opwright.ir.definitions import Define, Definition, Program, RuleResult
from opwright.ir.node import postorder, rewrite
from opwright.trace.lowerings.elementwise.casts import detach
from opwright.trace.lowerings.rules import cotangent_for, with_gradients
from opwright.trace.symbolic import Cell, Symbolic
from opwright.trace.trees import tensors_of
from opwright.trace.value import Value

# The keywords of `checkpoint` itself. Random numbers are always the same again, and there is nothing to verify.
_SETTINGS = ("use_reentrant", "context_fn", "determinism_check", "debug", "early_stop", "preserve_rng_state")


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs = {name: value for name, value in kwargs.items() if name not in _SETTINGS}
    arguments = _floats_in((args, kwargs))
    cut = {value.definition: detach(value).definition for value in (tensor.cell.read() for tensor in arguments)}
    result = function(*args, **kwargs)
    if torch.is_grad_enabled():
        _recompute([tensor for tensor in _floats_in(result) if not _is_shared(tensor)], cut)
    return result


def _floats_in(tree: Any) -> list[Symbolic]:
    tensors = {id(tensor): tensor for tensor in tensors_of(tree) if isinstance(tensor, Symbolic)}
    return [tensor for tensor in tensors.values() if tensor.cell.read().dtype.is_float]


def _is_shared(tensor: Symbolic) -> bool:
    """Such a tensor is left as it is, since it would otherwise stop seeing the updates of the others."""
    others = (made() for made in tensor.cell.read().context.stand_ins)
    aliases = (other for other in others if type(other) is Symbolic and other.cell.shares_memory_with(tensor.cell))
    return tensor.cell.shares_argument or any(alias is not tensor for alias in aliases)


def _recompute(outputs: Sequence[Symbolic], cut: Mapping[Definition, Definition]) -> None:
    values = [output.cell.read() for output in outputs]
    twins = rewrite([value.definition for value in values], given=cut, enter=lambda node: not isinstance(node, Program))

    def is_inside(tensor: Definition) -> bool:
        return tensor not in cut and twins.get(tensor, tensor) is not tensor

    for output, value in zip(outputs, values, strict=True):
        inside = postorder(filter(is_inside, [value.definition]), lambda tensor: filter(is_inside, tensor.sources))
        if any(map(_may_be_saved, inside)):
            twin = detach(Value(value.context, twins[value.definition], value.dtype))
            cotangent = cotangent_for(value)
            output.cell = Cell(with_gradients([twin], [value], [cotangent], [cotangent])[0])


def _may_be_saved(tensor: Definition) -> bool:
    return tensor.is_reduction if isinstance(tensor, Define) else not isinstance(tensor, RuleResult)
