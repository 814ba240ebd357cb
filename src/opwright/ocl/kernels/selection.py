"""Operators whose result is as large as a mask says. Each waits for the device once, to learn that size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opwright.ocl.arguments.integers import AsSize
from opwright.ocl.compiled import Compiled
from opwright.ocl.dispatch.operators import kernel_for
from opwright.ocl.dispatch.registry import implements

aten = torch.ops.aten
Indices = Sequence[Tensor | None]

_INDEX = kernel_for(aten.index.Tensor)
_PUT, _PUT_IN_PLACE = kernel_for(aten.index_put.default), kernel_for(aten.index_put_.default, aten.index_put.default)


def _running_count(x: Tensor) -> Tensor:
    return (x if x.dtype is torch.bool else x != 0).reshape(-1).cumsum(0)


@Compiled
def _owners(ends: Tensor, count: int) -> Tensor:
    """For each of `count` items, the first position whose running total passes it."""
    return torch.searchsorted(ends, torch.arange(count), right=True)


def flat_positions(mask: Tensor) -> Tensor:
    if not mask.numel():
        return mask.new_empty(0, dtype=torch.int64)
    ends = _running_count(mask)
    return _owners(ends, AsSize(ends[-1].item()))


@Compiled
def _unravelled(positions: Tensor, *shape: int) -> Tensor:
    coordinates = []
    for extent in reversed(shape[1:]):
        above = positions // extent
        coordinates.append(positions - above * extent)
        positions = above
    return torch.stack([positions, *reversed(coordinates)], 1)


def _coordinates(positions: Tensor, shape: Sequence[int]) -> Tensor:
    if len(shape) == 1:
        return positions.unsqueeze(1)
    if not shape or not positions.numel():
        return positions.new_empty(len(positions), len(shape))
    return _unravelled(positions, *map(AsSize, shape))


@implements("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return _coordinates(flat_positions(x), x.shape)


@implements("nonzero_static")
def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if size < 0 or not x.numel():
        return torch.full((size, x.ndim), fill_value, device=x.device)
    positions = _owners(_running_count(x), AsSize(size))
    return _coordinates(positions, x.shape).masked_fill((positions == x.numel()).unsqueeze(1), fill_value)


def _require_mask(name: str, mask: Tensor) -> None:
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"{name}: expected BoolTensor for mask, but got {mask.dtype}")


@implements("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    _require_mask("masked_select", mask)
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, flat_positions(mask))


@Compiled
def _filled_in_order(x: Tensor, mask: Tensor, ends: Tensor, source: Tensor) -> Tensor:
    return torch.where(mask, source[(ends - 1).clamp(min=0)], x)


@implements("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _require_mask("masked_scatter", mask)
    if source.dtype is not x.dtype:
        raise RuntimeError(f"masked_scatter: expected a source of dtype {x.dtype}, but got {source.dtype}")
    x, mask = torch.broadcast_tensors(x, mask)
    ends = _running_count(mask)
    if source.numel() < mask.numel() and ends[-1].item() > source.numel():
        raise RuntimeError("Number of elements of source < number of ones in mask")
    if not source.numel():
        return x.clone()
    return _filled_in_order(x.reshape(-1), mask.reshape(-1), ends, source.reshape(-1)).view(x.shape)


implements("masked_scatter_")(lambda x, mask, source: x.copy_(masked_scatter(x, mask, source)))


@implements("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.ndim != 1 or repeats.dtype not in (torch.int32, torch.int64):
        raise RuntimeError("repeat_interleave only accepts a 1D vector of int32 or int64 as repeats")
    if not repeats.numel():
        return repeats.clone()
    ends = repeats.cumsum(0)
    least, count = torch.stack([repeats.min().long(), ends[-1]]).tolist()
    if least < 0 or output_size not in (None, count):
        raise RuntimeError(f"repeats can not be negative, and their sum, {count}, must be any given output_size")
    return _owners(ends, AsSize(count)).to(repeats.dtype)


def _register_triangle(name: str) -> None:
    @implements(f"{name}_indices")
    def indices(row: int, col: int, offset: int = 0, *, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
        mask = getattr(torch, name)(torch.ones(row, col, dtype=torch.bool, device=device), offset)
        return nonzero(mask).T.contiguous().to(dtype or torch.int64)


_register_triangle("tril")
_register_triangle("triu")


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _beside(x: Tensor, indices: Indices) -> Indices:
    """Indices may be on the CPU."""
    return [index.to(x.device) if index is not None and index.is_cpu else index for index in indices]


def _without_masks(x: Tensor, indices: Indices) -> Indices:
    expanded: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            expanded.append(index)
        elif index.shape == x.shape[len(expanded) : len(expanded) + index.ndim]:
            expanded += nonzero(index).unbind(1)
        else:
            raise IndexError(
                f"The shape of the mask {list(index.shape)} does not match the shape of the indexed tensor "
                f"{list(x.shape)} at index {len(expanded)}"
            )
    return expanded


@implements("index.Tensor")
def index(x: Tensor, indices: Indices) -> Tensor:
    return _INDEX(x, _without_masks(x, _beside(x, indices)))


def _for_writing(x: Tensor, indices: Indices, values: Tensor) -> Indices:
    """One mask and one value need no positions."""
    if values.dtype is not x.dtype:
        raise RuntimeError(f"Index put requires the dtypes to match, but got {values.dtype} for a {x.dtype} tensor")
    is_fill = values.numel() == 1 and sum(index is not None for index in indices) == 1
    return _beside(x, indices) if is_fill else _without_masks(x, _beside(x, indices))


@implements("index_put _index_put_impl")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    return _PUT(x, _for_writing(x, indices, values), values, accumulate)


@implements("index_put_ _index_put_impl_")
def index_put_(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    return _PUT_IN_PLACE(x, _for_writing(x, indices, values), values, accumulate)
