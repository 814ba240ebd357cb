"""Random operators that take more than one launch."""

from typing import Any

import torch
from torch import Tensor

from opwright.ocl.compiled import Compiled
from opwright.ocl.dispatch.registry import implements


@implements("randperm randperm.generator")
def randperm(n: int, *, generator: Any = None, dtype: Any = None, device: Any = None, **placement: Any) -> Tensor:
    """The order of random 63-bit keys. A tie is too unlikely to matter."""
    keys = torch.empty(n, dtype=torch.int64, device=device).random_(generator=generator)
    return keys.argsort().to(dtype or torch.int64)


@Compiled
def _is_distribution(weights: Tensor) -> Tensor:
    return ((weights >= 0) & (weights < torch.inf)).all() & (weights.amax(-1) > 0).all()


@Compiled
def _categories(weights: Tensor, totals: Tensor, draws: Tensor) -> Tensor:
    """A sum that is taken in parts may creep up, by rounding, over a category of weight zero, which must not win."""
    ends = torch.where(weights > 0, totals, 0).cummax(-1).values
    return torch.searchsorted(ends, (1 - draws) * ends[..., -1:])


@implements("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    if weights.ndim not in (1, 2) or not weights.is_floating_point() or not weights.shape[-1]:
        raise RuntimeError("multinomial needs floating-point weights of 1 or 2 dimensions, for at least one category")
    if count <= 0 or (not replacement and count > weights.shape[-1]):
        raise RuntimeError(f"cannot draw {count} samples from {weights.shape[-1]} categories")
    if not _is_distribution(weights).item():
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0, or sums to zero")
    weights = weights.to(torch.promote_types(weights.dtype, torch.float32))
    if replacement and count > 1:
        draws = weights.new_empty(*weights.shape[:-1], count).uniform_(generator=generator)
        return _categories(weights, weights.cumsum(-1), draws)
    # Clocks that ring after exponential times, at these rates, ring in the order of draws without replacement.
    return (weights / torch.empty_like(weights).exponential_(generator=generator)).topk(count).indices


@implements("rrelu_with_noise")
def rrelu(x: Tensor, noise: Tensor, *settings: Any) -> Tensor:
    result, slopes = torch.ops.aten.rrelu_with_noise_functional(x, noise, *settings)
    noise.copy_(slopes)
    return result


implements("rrelu_with_noise_")(lambda x, *rest: x.copy_(rrelu(x, *rest)))
