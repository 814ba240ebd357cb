"""Recurrent layers and the CTC loss, each as one op. PyTorch would launch kernels at every step, or has none."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.ocl.arguments.schemas import overload
from opwright.ocl.dispatch.registry import implement_composite
from opwright.ops.op import Op
from opwright.trace.composites import ctc
from opwright.trace.composites.recurrent_layers import CELLS


def _packed(layers: Op[..., Any], data: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
    return layers(data, batch_sizes.to(data.device), *rest)


for _name in CELLS:
    _layers = Op(getattr(torch, _name))
    implement_composite(overload(f"{_name}.input"), _layers)
    implement_composite(overload(f"{_name}.data"), partial(_packed, _layers))

_CTC_LOSS = Op(ctc.ctc_loss)


def _ctc_loss(log_probs: Tensor, targets: Tensor, frames: Any, sizes: Any, blank: int = 0, *rest: Any) -> Tensor:
    """Lengths become tensors, so that new ones compile nothing. As in PyTorch, the host reads them first."""
    frames, sizes = (ctc.as_list(n.flatten().tolist() if _is_integral(n) else n) for n in (frames, sizes))
    ctc.check_arguments(log_probs[:, None] if log_probs.ndim == 2 else log_probs, targets, frames, sizes, blank)
    frames, sizes, device = torch.tensor(frames, device="cpu"), torch.tensor(sizes, device="cpu"), log_probs.device
    if targets.ndim == 1:  # the op could not know how long the longest is
        places = (sizes.cumsum(0) - sizes)[:, None] + torch.arange(int(sizes.max()), device="cpu")
        targets = targets[places.clamp(max=len(targets) - 1).to(targets.device)]
    return _CTC_LOSS(log_probs, targets.to(device), frames.to(device), sizes.to(device), blank, *rest)


def _is_integral(lengths: Any) -> bool:
    if isinstance(lengths, Tensor) and (lengths.is_floating_point() or lengths.dtype is torch.bool):
        raise RuntimeError("input_lengths and target_lengths must be integral")
    return isinstance(lengths, Tensor)


for _name in "ctc_loss.IntList", "ctc_loss.Tensor":
    implement_composite(overload(_name), _ctc_loss)
