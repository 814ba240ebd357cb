"""Which values a tensor holds, and how often."""

import math
from typing import Any

import torch
from torch import Tensor

from opwright.ocl.arguments.integers import AsSize
from opwright.ocl.compiled import Compiled
from opwright.ocl.dispatch.operators import kernel_for
from opwright.ocl.dispatch.registry import implements
from opwright.ocl.kernels.selection import flat_positions

Distinct = tuple[Tensor, Tensor, Tensor]  # the values, each element's number among them, and their counts

_COMPARING_ALL_PAIRS = kernel_for(torch.ops.aten.isin.Tensor_Tensor)
_LONGEST_COMPARED = 128


@Compiled
def _starts_run(rows: Tensor) -> Tensor:
    place = torch.arange(rows.shape[0])
    return (rows != rows[(place - 1).clamp(min=0)]).any(1) | (place == 0)


def _runs(rows: Tensor, wants_numbers: bool, wants_counts: bool) -> Distinct:
    """Of equal rows that follow each other."""
    nothing = rows.new_empty(0, dtype=torch.int64)
    if not len(rows):
        return rows.clone(), nothing, nothing.clone()
    is_start = _starts_run(rows.reshape(len(rows), -1))
    starts = flat_positions(is_start)
    numbers = is_start.cumsum(0) - 1 if wants_numbers else nothing
    counts = starts.diff(append=starts.new_full([1], len(rows))) if wants_counts else nothing.clone()
    return rows.index_select(0, starts), numbers, counts


def _rows_along(x: Tensor, dim: int) -> Tensor:
    if x.size(dim) and not x.numel():
        raise RuntimeError("There are 0 sized dimensions, and they aren't selected, so unique cannot be applied")
    return x.movedim(dim, 0)


@implements("unique_consecutive")
def unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Distinct:
    if dim is not None and x.ndim:
        return unique_dim_consecutive(x, dim, inverse, counts)
    values, numbers, lengths = _runs(x.reshape(-1), inverse, counts)
    return values, numbers.view(x.shape) if inverse else numbers, lengths


@implements("unique_dim_consecutive")
def unique_dim_consecutive(x: Tensor, dim: int, inverse: bool = False, counts: bool = False) -> Distinct:
    values, numbers, lengths = _runs(_rows_along(x, dim), inverse, counts)
    return values.movedim(0, dim), numbers, lengths


def _distinct(rows: Tensor, inverse: bool, counts: bool) -> Distinct:
    """Stable sorts by each column, the last first, put the rows in dictionary order."""
    order = None
    for column in reversed(rows.reshape(len(rows), -1).unbind(1) if len(rows) else ()):
        order = column.argsort(stable=True) if order is None else order[column[order].argsort(stable=True)]
    if order is None:
        return _runs(rows, inverse, counts)
    values, numbers, lengths = _runs(rows.index_select(0, order), inverse, counts)
    return values, torch.zeros_like(numbers).index_add_(0, order, numbers) if inverse else numbers, lengths


@implements("_unique2")
def unique(x: Tensor, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Distinct:
    values, numbers, lengths = _distinct(x.reshape(-1), inverse, counts)
    return values, numbers.view(x.shape) if inverse else numbers, lengths


implements("_unique")(lambda x, *settings: unique(x, *settings)[:2])


@implements("unique_dim")
def unique_dim(x: Tensor, dim: int, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Distinct:
    values, numbers, lengths = _distinct(_rows_along(x, dim), inverse, counts)
    return values.movedim(0, dim), numbers, lengths


@Compiled
def _is_among(elements: Tensor, ascending: Tensor, invert: bool) -> Tensor:
    # A bisection would take the NaNs at the end of the table for smaller than any element.
    table = torch.where(ascending.isnan(), math.inf, ascending) if ascending.is_floating_point() else ascending
    found = ascending[torch.searchsorted(table, elements).clamp(max=table.shape[0] - 1)] == elements
    return ~found if invert else found


@implements("isin.Tensor_Tensor")
def isin(elements: Tensor, table: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if table.numel() <= _LONGEST_COMPARED or not isinstance(elements, Tensor):
        return _COMPARING_ALL_PAIRS(elements, table, invert=invert)
    dtype = torch.result_type(elements, table)
    return _is_among(elements.to(dtype), table.reshape(-1).to(dtype).sort().values, invert)


@implements("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if x.ndim != 1 or x.is_floating_point() or minlength < 0 or (weights is not None and weights.shape != x.shape):
        raise RuntimeError("bincount needs a vector of integers, any weights of its shape, and minlength >= 0")
    if not len(x):
        return x.new_zeros(minlength, dtype=torch.int64)
    least, most = torch.stack(x.aminmax()).tolist()
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = x.new_ones((), dtype=torch.int64).expand(x.shape)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(most + 1, minlength)).index_add_(0, x.long(), weights)


@Compiled
def _histogram(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    is_inside = (x >= low) & (x <= high)
    start, end = x.new_full((), low, dtype=torch.result_type(x, 1.0)), high
    places = torch.where(is_inside, (x - start) * bins / (end - start), 0).long().clamp(max=bins - 1)
    return torch.zeros(bins, dtype=torch.int64).index_add(0, places, is_inside.long()).to(x.dtype)


@implements("histc")
def histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    if low == high and x.numel():
        low, high = torch.stack(x.aminmax()).tolist()
    if low == high:
        low, high = low - 1, high + 1
    if bins <= 0 or not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise RuntimeError(f"histc needs bins > 0 and a finite range, but got {bins} bins from {low} to {high}")
    return _histogram(x.reshape(-1), AsSize(bins), float(low), float(high))
