"""Batch normalisation, which updates its running statistics in the same launches that normalise."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opwright.ocl.compiled import Compiled, ResultOrder
from opwright.ocl.dispatch.fallback import on_host_because
from opwright.ocl.dispatch.operators import kernel_for
from opwright.ocl.dispatch.registry import implements

aten = torch.ops.aten

_WITHOUT_UPDATE = kernel_for(aten.native_batch_norm.default)
_WITH_UPDATE = Compiled(
    aten._native_batch_norm_legit_functional.default,
    ResultOrder.IMAGE,
    writes=[None, None, None, 3, 4],
    otherwise=partial(on_host_because, aten.native_batch_norm.default),
)


@implements("native_batch_norm _native_batch_norm_legit")
def batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rates: float) -> Any:
    is_updated = training and mean is not None and variance is not None
    kernel = _WITH_UPDATE.call if is_updated else _WITHOUT_UPDATE
    return kernel(x, weight, bias, mean, variance, training, *rates)[:3]


@implements("_batch_norm_with_update")
def _batch_norm_with_update(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rates: float) -> Any:
    return *batch_norm(x, weight, bias, mean, variance, True, *rates), x.new_empty(0, dtype=torch.uint8)
