"""The updates in place that optimisers are made of. Each returns the tensor that it updates."""

import math
from collections.abc import Callable
from typing import Any

import torch

from opwright.graph.building.recording import assign, compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.errors import mistake
from opwright.graph.ops.pointwise import factor
from opwright.graph.ops.unsigned import widened

__all__ = """accumulate_ accumulate_mean_ accumulate_moving_average_ accumulate_moving_average_square_
accumulate_square_ accumulator_scale_ accumulator_zero_ adam_updater copy_var_update_""".split()

Factor = float | Tensor


def _update(name: str, function: Callable[..., torch.Tensor], t: Tensor, X: Tensor, *factors: Factor) -> Tensor:
    if value_of(t).shape != value_of(X).shape:
        raise mistake(f"{name} takes tensors of one shape, but {t.name} is {t.shape} and {X.name} is {X.shape}.")

    def traced(old: torch.Tensor, new: torch.Tensor, *factors: Any) -> torch.Tensor:
        return widened(function)(old, new.float() if new.dtype is torch.float16 else new, *factors)

    return assign(t, compute(name, traced, t, X, *(factor(f, t) for f in factors)))


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """`t = X`."""
    return assign(t, value_of(X))


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    """`t += f * X`."""
    return _update("accumulate", lambda t, x, f: t + f * x, t, X, 1 if f is None else f)


def accumulate_square_(t: Tensor, X: Tensor, f: Factor = 1.0) -> Tensor:
    """`t += f * X**2`."""
    return _update("accumulate_square", lambda t, x, f: t + f * x * x, t, X, f)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    """Adds `X` to a mean of `step` values. At step 0 the old value is forgotten, even if it is NaN."""

    def mean(t: torch.Tensor, x: torch.Tensor, step: Any) -> torch.Tensor:
        x = x if x.is_floating_point() else x.float()
        step = step.to(x.dtype) if isinstance(step, torch.Tensor) else x.new_full((), step)
        return torch.where(step == 0, x, t.to(x.dtype) * (step / (step + 1)) + x * (1 / (step + 1)))

    return _update("accumulate_mean", mean, t, X, step)


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """`t = f * t + (1 - f) * X`."""
    return _update("moving_average", lambda t, x, f: f * t + (1 - f) * x, t, X, f)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """`t = f * t + (1 - f) * X**2`."""
    return _update("moving_average_square", lambda t, x, f: f * t + (1 - f) * x * x, t, X, f)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    """`t *= f`. The number 0 clears it, even if it is NaN."""
    if not isinstance(f, Tensor) and f == 0:
        return accumulator_zero_(t)
    return assign(t, compute("scale", widened(torch.mul), value_of(t), factor(f, t)))


def accumulator_zero_(t: Tensor) -> Tensor:
    return assign(t, compute("zero", torch.zeros_like, value_of(t)))


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-7,
) -> Tensor:
    """`m / (sqrt(v) + epsilon) + weight_decay * weight`. A `time_step` is advanced, and corrects the bias of both."""
    decays = isinstance(weight_decay, Tensor) or bool(weight_decay)
    if (decays and weight is None) or (time_step is not None and None in (beta1, beta2)):
        raise mistake("adam_updater needs `weight` for weight decay, and both betas for a time step.")
    logs = []
    if time_step is not None:
        time_step += 1
        logs = [_logarithm(beta) for beta in (beta1, beta2)]

    def traced(m: torch.Tensor, v: torch.Tensor, step: Any, logs: list[Any], epsilon: Any, decay: Any) -> torch.Tensor:
        m, v = (x.float() if x.dtype is torch.float16 else x for x in (m, v))
        # 1 - beta**step would lose half its digits while beta is near 1.
        first, second = [-1 / torch.expm1(step.to(v.dtype) * log) for log in logs] or (1, 1)
        update = m * first / ((v * second).sqrt() + epsilon)
        return update + decay[0] * decay[1] if decay else update

    moments, decay = (value_of(acc_first_order), value_of(acc_second_order)), (weight_decay, weight) if decays else ()
    return compute("adam_updater", traced, *moments, time_step, logs, epsilon, decay)


def _logarithm(beta: Any) -> Factor:
    return compute("log", torch.log, beta) if isinstance(beta, Tensor) else math.log(beta) if beta else -math.inf
