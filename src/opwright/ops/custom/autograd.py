"""Hand-written kernels under autograd."""

from typing import Any

import torch

from opwright.errors import OpwrightError
from opwright.ops.calls.autograd import Gradients
from opwright.ops.calls.instance import Flags, Tensors
from opwright.ops.custom.invocation import Invocation, new_site
from opwright.ops.tensor_kinds import is_plain
from opwright.torch_internals import bare_apply, hide_from_dynamo, private
from opwright.trace.trees import tensors_of, tree_map, unflatten

_PLACE: Any = object()  # of a tensor among the extras


def invoke(invocation: Invocation, tensors: Tensors) -> Tensors:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _train(invocation, *tensors)
    if all(map(is_plain, tensors)):
        return invocation.forward(tensors)[0]
    return torch.ops.opwright.handwritten(new_site(invocation), list(tensors))[:-1]


class HandWrittenKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, invocation: Invocation, *tensors: torch.Tensor) -> Tensors:
        if all(map(is_plain, tensors)):
            ctx.site = None
            outputs, extras = invocation.forward(tensors)
        else:
            ctx.site = new_site(invocation)
            *outputs, token = torch.ops.opwright.handwritten(ctx.site, list(tensors))
            extras = (token,)
        ctx.invocation, ctx.count = invocation, len(tensors)
        ctx.extras = extras and tree_map(lambda item: _PLACE if isinstance(item, torch.Tensor) else item, extras)
        ctx.save_for_backward(*tensors, *(extras and tensors_of(extras)))
        # Autograd would forbid changing a result in place if it is a view, though only of a temporary.
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> Gradients:
        invocation, saved, wanted = ctx.invocation, ctx.saved_tensors, tuple(ctx.needs_input_grad[1:])
        tensors, kept = saved[: ctx.count], iter(saved[ctx.count :])
        is_batched = private("transforms_active")() or any(map(private("is_legacy_batched"), cotangents))
        if invocation.derive and (invocation.pair.backward is None or is_batched):
            return None, *invocation.derive(tensors, wanted, cotangents)
        extras = ctx.extras and tree_map(lambda item: next(kept) if item is _PLACE else item, ctx.extras)
        with torch.no_grad():
            found = _given_gradients(ctx.site, invocation, tensors, wanted, cotangents, extras)
        # The user's backward knows nothing of captured tensors, and autograd knows nothing of what it did.
        count, is_recorded = len(found), torch.is_grad_enabled()
        lacking = tuple([flag and (is_recorded or n >= count) for n, flag in enumerate(wanted)])
        if not any(lacking):
            return None, *found, *[None] * (len(tensors) - count)
        if invocation.derive is None:
            name = invocation.pair.name
            return None, *(g if g is None else _Final.apply(name, g, *tensors, *cotangents) for g in found)
        derived = invocation.derive(tensors, lacking, cotangents)
        pairs = zip(found, derived[:count], strict=True)
        grafted = [g if g is None or d is None else _Grafted.apply(g.sum_to_size(d.shape), d) for g, d in pairs]
        return None, *grafted, *derived[count:]


hide_from_dynamo(HandWrittenKernel.backward.__code__)
_train = bare_apply(HandWrittenKernel)


class _Grafted(torch.autograd.Function):
    """The value of one tensor, with the derivatives of another."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, derived: torch.Tensor) -> torch.Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Gradients:
        return None, cotangent


class _Final(torch.autograd.Function):
    """A gradient that raises if it is differentiated, where it would otherwise pass for a constant."""

    @staticmethod
    def forward(ctx: Any, name: str, value: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.subject = name
        return value.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Gradients:
        raise OpwrightError(f"{ctx.subject} has no second derivative, since its backward is hand-written. Use an @op.")


def _given_gradients(
    site: str | None, invocation: Invocation, tensors: Tensors, wanted: Flags, cotangents: Tensors, extras: Any
) -> list[torch.Tensor | None]:
    if site is None:
        given = invocation.backward(tensors, cotangents, extras)
        return [gradient if flag else None for gradient, flag in zip(given, wanted, strict=False)]
    wanted = wanted[: len(tensors_of(unflatten(invocation.structure, iter(tensors), iter(invocation.floats))))]
    found = iter(torch.ops.opwright.handwritten_backward(site, list(tensors), wanted, list(cotangents), *extras))
    return [next(found) if flag else None for flag in wanted]
