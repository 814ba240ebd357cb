"""Random operators that take more than one launch."""

from typing import Any

import torch
from torch import Tensor

from opwright.ocl.dispatch.registry import implements


@implements("randperm randperm.generator")
def randperm(n: int, *, generator: Any = None, dtype: Any = None, device: Any = None, **placement: Any) -> Tensor:
    """The order of random 63-bit keys. A tie is too unlikely to matter."""
    keys = torch.empty(n, dtype=torch.int64, device=device).random_(generator=generator)
    return keys.argsort().to(dtype or torch.int64)


@implements("rrelu_with_noise")
def rrelu(x: Tensor, noise: Tensor, *settings: Any) -> Tensor:
    result, slopes = torch.ops.aten.rrelu_with_noise_functional(x, noise, *settings)
    noise.copy_(slopes)
    return result


implements("rrelu_with_noise_")(lambda x, *rest: x.copy_(rrelu(x, *rest)))
