"""The block-sparse products, as ops. `values` is (blocks, block height, block width).

A block row's sum is written over every slot that it could have, masked by how many it has. The compiler ends the loop
at that count, so the time follows the stored blocks, and one kernel serves every pattern.
"""

import torch
from torch import Tensor

from opwright.ops.op import op
from opwright.sparse.pattern import Pattern, transposed

_WIDE_BLOCK = 12  # from here, a block's own width fills most of a vector


def _product(values: Tensor, pattern: Pattern, dense: Tensor) -> Tensor:
    (count, height, width), segments = values.shape, pattern.by_row
    block_rows, block_columns, batch = segments.counts.shape[0], pattern.by_column.counts.shape[0], dense.shape[1]
    if count == 0:
        return dense.new_zeros(block_rows * height, batch)
    slot = torch.arange(block_columns, device=dense.device)
    is_stored = slot < segments.counts[:, None]
    places = torch.where(is_stored, segments.starts[:, None] + slot, 0)
    blocks = _take(values, places if segments.slots is None else _take(segments.slots, places))
    panels = _take(dense.unflatten(0, (block_columns, width)), _take(segments.others, places))
    terms = torch.where(is_stored[..., None, None, None], blocks[..., None] * panels[:, :, None], 0)
    return terms.sum((1, 3)).flatten(0, 1)


def _take(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten()).unflatten(0, places.shape)


def _block_gradients(values: Tensor, pattern: Pattern, gradient: Tensor, dense: Tensor) -> Tensor:
    """The stored blocks of `gradient @ dense.T`. Each operand is first laid out so that a block reads one run."""
    left = gradient.unflatten(0, (pattern.by_row.counts.shape[0], values.shape[1]))
    right = dense.unflatten(0, (pattern.by_column.counts.shape[0], values.shape[2]))
    if values.shape[2] >= _WIDE_BLOCK:
        return _take(left.mT.contiguous(), pattern.rows).mT @ _take(right.mT.contiguous(), pattern.columns)
    return _take(left.contiguous(), pattern.rows) @ _take(right.contiguous(), pattern.columns).mT


@op
def sparse_times_dense(values: Tensor, dense: Tensor, pattern: Pattern) -> Tensor:
    """(M, K) times (K, N)."""
    return _product(values, pattern, dense).contiguous()


@op
def linear(values: Tensor, x: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    """`x @ matrix.T + bias`, for a matrix (M, K) and `x` of (N, K)."""
    result = _product(values, pattern, x.T).T
    return (result if bias is None else result + bias).contiguous()


def _no_gradients(pattern: Pattern) -> list[None]:
    return [None] * sum(isinstance(part, Tensor) for part in (*pattern[:2], *pattern.by_row, *pattern.by_column))


@sparse_times_dense.register_backward
def _(g: Tensor, values: Tensor, dense: Tensor, pattern: Pattern) -> tuple[Tensor | None, ...]:
    gradients = _block_gradients(values, pattern, g, dense), _product(values.mT, transposed(pattern), g)
    return *gradients, *_no_gradients(pattern)


@linear.register_backward
def _(g: Tensor, values: Tensor, x: Tensor, bias: Tensor | None, pattern: Pattern) -> tuple[Tensor | None, ...]:
    gradients = _block_gradients(values, pattern, g.T, x.T), _product(values.mT, transposed(pattern), g.T).T
    return *gradients, *([] if bias is None else [g.sum(0)]), *_no_gradients(pattern)
