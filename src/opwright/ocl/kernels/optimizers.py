"""Steps of Adam, AdamW and SGD in one launch for each parameter, whether or not `fused=True` was asked for."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from opwright.ocl.compiled import Compiled, ResultOrder
from opwright.ocl.dispatch.registry import implements
from opwright.ocl.torch_internals import private, replace

Tensors = Sequence[Tensor]

_FOREACH_ADAM, _FOREACH_SGD = private("foreach_adam"), private("foreach_sgd")


def _adam(
    param: Tensor,
    average: Tensor,
    square: Tensor,
    largest: Tensor | None,
    grad: Tensor,
    corrections: tuple[Any, Any],
    found_inf: Tensor | None,
    lr: Any,
    rates: tuple[float, ...],
    decay: float | None,
    is_decoupled: bool,
    maximize: bool,
) -> list[Tensor]:
    (rate1, beta2, rate2, eps), old = rates, (param, average, square, largest)
    grad = -grad if maximize else grad
    if decay is not None and is_decoupled:
        param = param - param * lr * decay
    elif decay is not None:
        grad = grad + param * decay
    average, square = average + (grad - average) * rate1, square * beta2 + grad * rate2 * grad
    spread = square if largest is None else torch.maximum(largest, square)
    param = param - average * lr * corrections[0] / (spread.sqrt() * corrections[1] + eps)
    return _unless(found_inf, old, (param, average, square, spread))


def _corrections(step: Any, *logarithms: float, expm1: Any = torch.expm1) -> tuple[Any, Any]:
    """The factors that unbias the two averages. `expm1` gives `1 - beta ** step` without the cancellation."""
    return -1 / expm1(step * logarithms[0]), (-expm1(step * logarithms[1])) ** -0.5


def _sgd(
    param: Tensor,
    velocity: Tensor | None,
    grad: Tensor,
    found_inf: Tensor | None,
    lr: Any,
    momentum: float,
    share: float,
    decay: float | None,
    nesterov: bool,
    maximize: bool,
) -> list[Tensor]:
    old, grad = (param, velocity), -grad if maximize else grad
    grad = grad if decay is None else grad + param * decay
    if velocity is not None:
        velocity = velocity * momentum + grad * share
        grad = grad + velocity * momentum if nesterov else velocity
    return _unless(found_inf, old, (param - grad * lr, velocity))


def _unless(found_inf: Tensor | None, old: Sequence[Any], new: Sequence[Any]) -> list[Tensor]:
    pairs = [pair for pair in zip(old, new, strict=True) if pair[0] is not None]
    return [after if found_inf is None else torch.where(found_inf > 0, before, after) for before, after in pairs]


_CORRECTIONS = Compiled(lambda step, dtype, *logarithms: _corrections(step.to(dtype), *logarithms))
_ADAM = {amsgrad: Compiled(_adam, ResultOrder.ELEMENTWISE, writes=range(3 + amsgrad)) for amsgrad in (False, True)}
_SGD = {momentum: Compiled(_sgd, ResultOrder.ELEMENTWISE, writes=range(1 + momentum)) for momentum in (False, True)}


def _fused_adam(
    is_decoupled: bool,
    params: Tensors,
    grads: Tensors,
    averages: Tensors,
    squares: Tensors,
    largest: Tensors,
    steps: Tensors,
    **options: Any,
) -> None:
    found_inf, lr = _unscale(grads, options)
    betas = options["beta1"], options["beta2"]
    logarithms = [math.log(beta) if beta else -math.inf for beta in betas]
    rates = 1.0 - betas[0], betas[1], 1.0 - betas[1], options["eps"]
    settings = found_inf, lr, rates, options["weight_decay"] or None, is_decoupled, options["maximize"]
    update = _ADAM[options["amsgrad"]].call
    for step, *tensors in zip_longest(steps, params, averages, squares, largest if options["amsgrad"] else (), grads):
        if step.is_cpu:
            update(*tensors, _corrections(step.item(), *logarithms, expm1=math.expm1), *settings)
        else:
            dtype = torch.promote_types(tensors[0].dtype, torch.float32)
            update(*tensors, _CORRECTIONS.call(step, dtype, *logarithms), *settings)
    torch.autograd.graph.increment_version(params)


implements("_fused_adam_ _fused_adam_.tensor_lr")(partial(_fused_adam, False))
implements("_fused_adamw_ _fused_adamw_.tensor_lr")(partial(_fused_adam, True))


@implements("_fused_sgd_ _fused_sgd_.tensor_lr")
def _fused_sgd(params: Tensors, grads: Tensors, velocities: Tensors, **options: Any) -> None:
    found_inf, lr = _unscale(grads, options)
    share = 1.0 if options["is_first_step"] else 1.0 - options["dampening"]
    settings = options["momentum"], share, options["weight_decay"] or None, options["nesterov"], options["maximize"]
    for velocity in velocities if options["is_first_step"] else ():
        velocity.zero_()
    for tensors in zip_longest(params, velocities, grads):
        _SGD[bool(velocities)].call(*tensors, found_inf, lr, *settings)
    torch.autograd.graph.increment_version(params)


def _unscale(grads: Tensors, options: dict[str, Any]) -> tuple[Tensor | None, Any]:
    """Gives the overflow flag and the learning rate, as 0-d tensors where they are tensors."""
    scale, found_inf, lr = (options.get(name) for name in ("grad_scale", "found_inf", "lr"))
    if scale is not None:
        for grad in grads:
            grad.div_(scale)
    return None if found_inf is None else found_inf.view(()), lr.view(()) if isinstance(lr, Tensor) else lr


def _can_fuse(params: Tensors, grads: Tensors, options: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or not params or params[0].device.type != "ocl":
        return False
    if any(isinstance(value, Tensor) for value in options.values()) or options.get("differentiable"):
        return False
    return all(
        type(param) in (Tensor, torch.nn.Parameter) and param.is_floating_point() and not param.is_cpu
        for param in params
    ) and all(type(grad) is Tensor for grad in grads)


def _foreach_adam(params: Tensors, grads: Tensors, *state: Any, **options: Any) -> None:
    if not _can_fuse(params, grads, options):
        return _FOREACH_ADAM(params, grads, *state, **options)
    private("foreach_add")(state[3], 1)
    fused = torch.ops.aten._fused_adamw_ if options["decoupled_weight_decay"] else torch.ops.aten._fused_adam_
    names = ("lr", "beta1", "beta2", "weight_decay", "eps", "amsgrad", "maximize")
    return fused.default(params, grads, *state, **{name: options[name] for name in names})


def _foreach_sgd(params: Tensors, grads: Tensors, velocities: list[Any], **options: Any) -> None:
    is_new = {velocity is None for velocity in velocities} if options["momentum"] else {False}
    if not _can_fuse(params, grads, options) or len(is_new) > 1:
        return _FOREACH_SGD(params, grads, velocities, **options)
    if True in is_new:
        velocities[:] = map(torch.empty_like, grads)
    names = ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")
    settings = {name: options[name] for name in names} | {"is_first_step": True in is_new}
    return torch.ops.aten._fused_sgd_.default(params, grads, velocities if options["momentum"] else [], **settings)


replace("foreach_adam", _foreach_adam)
replace("foreach_sgd", _foreach_sgd)
