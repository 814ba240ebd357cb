"""Sorting, and the operators that pick elements by their rank."""

from collections.abc import Callable

import torch
from torch import Tensor

from opwright.ocl.compiled import Compiled
from opwright.ocl.dispatch.registry import implements
from opwright.ocl.kernels.merge_sort import ordered_integers, sorted_positions

Picked = tuple[Tensor, Tensor]


def _length(x: Tensor, dim: int) -> int:
    return torch.atleast_1d(x).size(dim)


def _along(x: Tensor, dim: int, count: int, pick: Callable[[Tensor], Tensor]) -> Picked:
    """The values and the positions that `pick` finds, `count` in each row, with `dim` as the rows."""
    if x.is_complex():
        raise RuntimeError(f"{x.dtype} numbers have no order. Sort their magnitudes or their real parts.")
    moved = torch.atleast_1d(x).movedim(dim, -1)
    shape = (*moved.shape[:-1], count)
    if x.numel() and count:
        rows = moved.reshape(-1, moved.shape[-1])
        values, positions = _taken(rows, pick(rows))
    else:
        values, positions = x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    values, positions = (result.view(shape).movedim(-1, dim).contiguous() for result in (values, positions))
    return (values, positions) if x.ndim or not count else (values.view(()), positions.view(()))


@Compiled
def _taken(rows: Tensor, positions: Tensor) -> Picked:
    return rows.gather(1, positions), positions


def _one_along(name: str, x: Tensor, dim: int, keepdim: bool, pick: Callable[[Tensor], Tensor]) -> Picked:
    if not _length(x, dim):
        raise IndexError(f"{name}(): Expected reduction dim {dim} to have non-zero size.")
    values, positions = _along(x, dim, 1, pick)
    return (values, positions) if keepdim else (values.squeeze(dim), positions.squeeze(dim))


def _ascending(rows: Tensor) -> Tensor:
    return sorted_positions(rows, False, rows.shape[1])


@implements("sort.stable")
def sort(x: Tensor, *, stable: bool | None = None, dim: int = -1, descending: bool = False) -> Picked:
    return topk(x, _length(x, dim), dim, descending)


@implements("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    if not 0 <= k <= _length(x, dim):
        raise RuntimeError(f"selected index k out of range: {k} of {_length(x, dim)}")
    return _along(x, dim, k, lambda rows: _best(rows, largest) if k == 1 else sorted_positions(rows, largest, k))


@Compiled
def _best(rows: Tensor, largest: bool) -> Tensor:
    keys = ordered_integers(rows)
    return keys.argmax(1, keepdim=True) if largest else keys.argmin(1, keepdim=True)


@implements("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    if _length(x, dim) and not 1 <= k <= _length(x, dim):
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {dim}")
    return _one_along("kthvalue", x, dim, keepdim, lambda rows: sorted_positions(rows, False, k)[:, -1:])


@Compiled
def _middle(rows: Tensor, order: Tensor, skips_nan: bool) -> Tensor:
    """The lower of two middles. NaNs sort last, and the first of them is the median unless they are skipped."""
    numbers = (~rows.isnan()).sum(1, keepdim=True)
    rank = (numbers - 1).clamp(min=0) >> 1
    return order.gather(1, rank if skips_nan else torch.where(numbers < rows.shape[1], numbers, rank))


def _register_median(name: str, skips_nan: bool) -> None:
    @implements(f"{name}.dim")
    def along(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
        return _one_along(name, x, dim, keepdim, lambda rows: _middle(rows, _ascending(rows), skips_nan))

    @implements(name)
    def of_all(x: Tensor) -> Tensor:
        return along(x.reshape(-1), 0)[0] if x.numel() else torch.full((), torch.nan, device=x.device).to(x.dtype)


_register_median("median", skips_nan=False)
_register_median("nanmedian", skips_nan=True)


@Compiled
def _most_frequent(rows: Tensor, order: Tensor) -> Tensor:
    """The last position of the smallest of the values that come most often."""
    keys = ordered_integers(rows.gather(1, order))
    run_so_far = torch.arange(keys.shape[1]) - torch.searchsorted(keys, keys)
    return order.gather(1, run_so_far.argmax(1, keepdim=True))


@implements("mode")
def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Picked:
    return _one_along("mode", x, dim, keepdim, lambda rows: _most_frequent(rows, _ascending(rows)))
