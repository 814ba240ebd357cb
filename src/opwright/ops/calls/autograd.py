"""Running an instance under autograd and `torch.func`. Every derivative is another instance, so any order works."""

from collections.abc import Sequence
from typing import Any

import torch

from opwright.ops.calls.execution import LIBRARY, as_operator, execute, instance_of
from opwright.ops.calls.instance import Flags, Instance, Tensors, Training
from opwright.torch_internals import bare_apply, hide_from_dynamo, in_dual_level, private

Gradients = Sequence[torch.Tensor | None]


def apply(instance: Instance, floats: Sequence[float], tensors: Tensors) -> Tensors:
    if private("transforms_active")() or in_dual_level():
        return _Transformable.apply(instance, floats, *tensors)
    tensors = list(map(private("unwrap_if_dead"), tensors))
    if torch.compiler.is_exporting() or any(map(private("is_legacy_batched"), tensors)):
        return as_operator(instance, floats, tensors)
    wanted = tuple([tensor.requires_grad for tensor in tensors])
    if torch.is_grad_enabled() and any(wanted) and any(instance.differentiable(wanted)):
        return train(instance.training(wanted), floats, *tensors)
    with torch.no_grad():
        return execute(instance, floats, tensors)


def derived_gradients(
    instance: Instance, wanted: Flags, floats: Sequence[float], inputs: Any, cotangents: Gradients
) -> Gradients:
    """From the inputs alone, so that the gradients can be differentiated in their turn."""
    given = tuple(g is not None and flag for g, flag in zip(cotangents, instance.differentiable(wanted), strict=True))
    derivative = instance.backward(wanted, given)
    tensors = [inputs[slot] for slot in derivative.kept] + [
        g for g, flag in zip(cotangents, given, strict=True) if flag
    ]
    return derivative.spread(apply(derivative.instance, floats, tensors) if any(derivative.present) else ())


def _mark(ctx: Any, outputs: Tensors, differentiable: Flags) -> None:
    ctx.set_materialize_grads(False)
    if not all(differentiable):
        ctx.mark_non_differentiable(*(out for out, flag in zip(outputs, differentiable, strict=True) if not flag))


def keep_for_backward(
    ctx: Any, training: Training, floats: Sequence[float], tensors: Tensors, results: Tensors
) -> Tensors:
    """The op's own outputs among forward's `results`."""
    count = len(training.differentiable)
    outputs = results[:count]
    ctx.call = training, floats
    ctx.save_for_backward(*[tensors[slot] for slot in training.kept], *results[count:])
    _mark(ctx, outputs, training.differentiable)
    return outputs


class OpwrightOp(torch.autograd.Function):
    """The usual case. Forward also keeps the reductions that backward needs."""

    @staticmethod
    def forward(ctx: Any, training: Training, floats: Sequence[float], *tensors: torch.Tensor) -> Tensors:
        return keep_for_backward(ctx, training, floats, tensors, execute(training.forward, floats, tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Gradients:
        training, floats = ctx.call
        saved = ctx.saved_tensors
        inputs = dict(zip(training.kept, saved, strict=False))
        if torch.is_grad_enabled() or _transforms_active() or in_dual_level():
            return None, None, *derived_gradients(training.instance, training.wanted, floats, inputs, cotangents)
        given = tuple([g is not None and flag for g, flag in zip(cotangents, training.differentiable, strict=True)])
        derivative = training.instance.backward(training.wanted, given, training.residuals)
        tensors = [inputs[slot] for slot in derivative.kept]
        tensors += saved[len(inputs) :]
        tensors += [g for g, flag in zip(cotangents, given, strict=True) if flag]
        instance = derivative.instance
        if training.residuals.scaling and not private("keeps_graph")():
            instance = instance.in_place  # what was saved is the gradients, and nobody will ask for them again
        return None, None, *derivative.spread(execute(instance, floats, tensors))


hide_from_dynamo(OpwrightOp.backward.__code__)
train = bare_apply(OpwrightOp)
_transforms_active = private("transforms_active")


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(instance: Instance, floats: Sequence[float], *tensors: torch.Tensor) -> Tensors:
        return execute(instance, floats, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        instance, floats, *tensors = inputs
        ctx.call = instance, floats
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.differentiable = instance.differentiable((True,) * len(tensors))
        _mark(ctx, output, ctx.differentiable)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Gradients:
        instance, floats = ctx.call
        return (
            None,
            None,
            *derived_gradients(instance, tuple(ctx.needs_input_grad[2:]), floats, ctx.saved_tensors, cotangents),
        )

    @staticmethod
    def jvp(ctx: Any, *directions: torch.Tensor | None) -> Gradients:
        (instance, floats), inputs, tangents = ctx.call, ctx.saved_tensors, directions[2:]
        derivative = instance.tangent(tuple(tangent is not None for tangent in tangents))
        # PyTorch turns forward mode off here, which would hide this step from an outer jvp.
        primals = [torch.autograd.forward_ad.unpack_dual(inputs[slot], level=0).primal for slot in derivative.kept]
        with private("set_forward_grad")(True):
            found = apply(derivative.instance, floats, primals + [t for t in tangents if t is not None])
        results = derivative.spread(found)
        for position, flag in enumerate(ctx.differentiable):
            if flag and results[position] is None:
                results[position] = instance.empty_outputs(inputs, inputs[0].device)[position].zero_()
        return tuple(results)

    @staticmethod
    def vmap(info: Any, dims: Any, instance: Instance, floats: Sequence[float], *tensors: torch.Tensor) -> Any:
        batched = instance.batched(tuple(dim is not None for dim in dims[2:]), info.batch_size)
        moved = [t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims[2:], strict=True)]
        outputs = tuple(apply(batched, floats, moved))
        return outputs, (0,) * len(outputs)


def _operator_setup(ctx: Any, inputs: Any, output: Tensors) -> None:
    text, sizes, floats, tensors = inputs
    instance, wanted = instance_of(text, sizes), tuple(tensor.requires_grad for tensor in tensors)
    ctx.call = instance, wanted, floats, [None if values else [] for values in (sizes, floats)]
    ctx.save_for_backward(*tensors)
    _mark(ctx, output, instance.differentiable(wanted))


def _operator_backward(ctx: Any, cotangents: Gradients) -> Any:
    instance, wanted, floats, nothing = ctx.call
    return None, *nothing, list(derived_gradients(instance, wanted, floats, ctx.saved_tensors, cotangents))


torch.library.register_autograd("opwright::run", _operator_backward, setup_context=_operator_setup, lib=LIBRARY)
