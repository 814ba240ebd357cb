"""Binding: from a call as it was spelled to flat tensors and floats, and the settings that hold around it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from opwright.ops.tensor_kinds import device_of, is_ordinary
from opwright.torch_internals import in_dual_level, private
from opwright.trace.body import Body
from opwright.trace.tracer import Settings
from opwright.trace.trees import Structure, flatten


@dataclass(frozen=True)
class Arguments:
    """A call's arguments, with defaults filled in."""

    structure: Structure
    tensors: list[torch.Tensor]
    floats: tuple[float, ...]
    twins: tuple[tuple[int, int], ...] = ()  # the items of the tracer's `Twins`

    @staticmethod
    def of(body: Body, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Arguments":
        bound = body.bind(args, kwargs)
        tensors: list[torch.Tensor] = []
        floats: list[float] = []
        return Arguments(flatten((bound.args, bound.kwargs), tensors, floats), tensors, tuple(floats))


def settings_for(tensors: Sequence[torch.Tensor]) -> Settings:
    device = device_of(tensors)
    return Settings(device, torch.get_default_dtype(), _autocast(device))


def exact_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It starts with the structure. None unless the call is on plain tensors, with no mode or transform around it."""
    tensors: list[torch.Tensor] = []
    if private("function_mode_enabled")() or private("dispatch_modes")() or private("transforms_active")():
        return None
    structure = flatten((args, kwargs), tensors, [])
    if in_dual_level() or torch.jit.is_tracing() or not all(map(is_ordinary, tensors)):
        return None
    layouts = [
        (type(t), t.dtype, t.device, t.shape, t.stride(), t.requires_grad, t.is_inference(), t.is_conj())
        for t in tensors
    ]
    return (
        structure,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        *(_autocast(device) for device in {t.device for t in tensors}),
        *layouts,
    )


def _autocast(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None
