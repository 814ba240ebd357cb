"""`EmbeddingBag`. What forward saves is only ever read by the backward here."""

from typing import Any

import torch
from torch import Tensor

from opwright.ocl.arguments.integers import AsSize
from opwright.ocl.compiled import Compiled
from opwright.ocl.dispatch.registry import implements

_SUM, _MEAN, _MAX = range(3)  # ATen's numbers


@Compiled
def _bags(
    weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, factors: Tensor | None, count: int, padding: int
) -> tuple[Tensor, ...]:
    """The results, each index's bag, the sizes of the bags, and the row that gave each maximum."""
    place = torch.arange(indices.shape[0])
    bag = torch.searchsorted(offsets[:count], place, right=True) - 1
    is_used = indices != padding
    sizes = torch.zeros(count, dtype=torch.int64).index_add(0, bag, is_used.long())
    rows, nothing = weight.index_select(0, indices), weight.new_zeros(count, weight.shape[1])
    if mode != _MAX:
        terms = torch.where(is_used[:, None], rows if factors is None else rows * factors[:, None], 0)
        sums = nothing.index_add(0, bag, terms)
        return sums / sizes.clamp(min=1)[:, None] if mode == _MEAN else sums, bag, sizes, sizes.new_zeros(count)
    rows = torch.where(is_used[:, None], rows, -torch.inf)
    best = (nothing - torch.inf).index_reduce(0, bag, rows, "amax")
    last = indices.shape[0] - 1
    hits = torch.where(is_used[:, None] & ((rows == best[bag]) | rows.isnan()), place[:, None], last)
    first = torch.full(best.shape, last).index_reduce(0, bag, hits, "amin")
    return torch.where(sizes[:, None] > 0, best, 0), bag, sizes, indices[first].long()


@implements("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    count = len(offsets) - has_last_offset
    if count > 0 and len(indices):
        return tuple(_bags(weight, indices, offsets, mode, factors, AsSize(count), padding))
    sizes = offsets.new_zeros(count, dtype=torch.int64)
    return weight.new_zeros(count, weight.shape[1]), sizes.new_zeros(len(indices)), sizes, sizes.clone()


@Compiled
def _spread(grad: Tensor, bag: Tensor, sizes: Tensor, mode: int, factors: Tensor | None) -> Tensor:
    """The gradient of each row that was looked up."""
    shares = (grad / sizes.clamp(min=1)[:, None] if mode == _MEAN else grad)[bag]
    return shares if factors is None else shares * factors[:, None]


@implements("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Tensor, indices: Tensor, offsets: Tensor, bag: Tensor, sizes: Tensor, winners: Tensor, rows: int, *rest: Any
) -> Tensor:
    by_frequency, mode, sparse, factors, padding = (*rest, -1)[:5]
    if sparse:
        raise NotImplementedError("the ocl device has no sparse tensors. Use EmbeddingBag(sparse=False).")
    if not grad.numel() or not len(indices):
        return grad.new_zeros(rows, grad.shape[1])
    if mode == _MAX:
        return grad.new_zeros(rows, grad.shape[1]).scatter_add_(0, winners, torch.where(sizes[:, None] > 0, grad, 0))
    shares = _spread(grad, bag, sizes, mode, factors)
    return torch.ops.aten.embedding_dense_backward(shares, indices, rows, padding, by_frequency)


@Compiled
def _factor_gradients(grad: Tensor, weight: Tensor, indices: Tensor, bag: Tensor, padding: int) -> Tensor:
    return torch.where(indices == padding, 0, (grad[bag] * weight[indices]).sum(1))


@implements("_embedding_bag_per_sample_weights_backward")
def factors_backward(
    grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bag: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return _factor_gradients(grad, weight, indices, bag, padding) if len(grad) else grad.new_zeros(len(indices))


@Compiled
def _shrunk(rows: Tensor, most: float, order: float) -> Tensor:
    return rows.renorm(order, 0, most)


@implements("embedding_renorm_")
def renormalise_rows(weight: Tensor, indices: Tensor, most: float, order: float) -> Tensor:
    used = indices.reshape(-1).long()
    return weight.index_put_([used], _shrunk(weight[used], most, order))
