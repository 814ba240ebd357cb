"""FlexAttention's masks: making one in a body, and finding the pairs that one keeps."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from opwright.trace.composites.places import at_each_place
from opwright.trace.torch_internals import pytorchs_create_block_mask


class DeferredBlockMask(BlockMask):
    """Made in a body. Its blocks say no more than its `mask_mod`, so they are listed only if someone asks for them.

    It then turns into a plain `BlockMask`. That may be after the trace, if a cache has kept it.
    """

    def __init__(self, mask_mod: Any, shape: Sequence[int], device: Any, block_size: Any, options: Any) -> None:
        self.mask_mod, self.seq_lengths = mask_mod, (shape[2], shape[3])
        self.BLOCK_SIZE = (block_size, block_size) if isinstance(block_size, int) else block_size
        self.batch_shape = shape[0], shape[1]
        self.make = partial(pytorchs_create_block_mask, mask_mod, *shape, device, block_size, **options)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.batch_shape, *self.seq_lengths

    def __getattr__(self, name: str) -> Any:
        if name not in BlockMask.__annotations__:
            raise AttributeError(f"'BlockMask' object has no attribute {name!r}")
        made = self.make()
        del self.make, self.batch_shape
        vars(self).update(vars(made) | vars(self))
        self.__class__ = BlockMask  # type: ignore[assignment]
        return getattr(self, name)


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    **options: Any,
) -> BlockMask:
    return DeferredBlockMask(mask_mod, _shape(B, H, Q_LEN, KV_LEN), device, BLOCK_SIZE, options)


def create_mask(
    mod_fn: Callable[..., Any], B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Any = None
) -> Tensor:
    shape, parameters = _shape(B, H, Q_LEN, KV_LEN), inspect.signature(mod_fn).parameters.values()
    if sum(parameter.default is parameter.empty for parameter in parameters) <= len(shape):
        return at_each_place("mask_mod", mod_fn, shape, device)
    return ~at_each_place("score_mod", mod_fn, shape, device, torch.zeros(shape, device=device)).isneginf()


def _shape(batch: int | None, heads: int | None, queries: int, keys: int) -> tuple[int, ...]:
    return 1 if batch is None else batch, 1 if heads is None else heads, queries, keys


def listed_blocks(counts: Tensor, columns: Tensor, width: int | None = None) -> Tensor:
    """Ones at the first `counts` of each row's `columns`, and zeros elsewhere."""
    width = columns.shape[-1] if width is None else width
    is_listed = torch.arange(columns.shape[-1], device=columns.device) < counts[..., None]
    table = columns.new_zeros((*columns.shape[:-1], width + 1), dtype=torch.int32)
    table = table.scatter_add(-1, columns.where(is_listed, width).long(), is_listed.int())
    return table[..., :width].clamp(max=1)


def masked(scores: Tensor, mask: BlockMask) -> Tensor:
    """-inf for each pair that `mask_mod` rejects, or whose block is not listed."""
    if any(have != want for have, want in zip(mask.seq_lengths, scores.shape[2:], strict=True)):
        raise ValueError(
            f"block_mask was created for block_mask.shape={mask.shape} but got q_len={scores.shape[2]} and "
            f"kv_len={scores.shape[3]}. Create a block mask for these lengths."
        )
    is_implied = isinstance(mask, DeferredBlockMask) and mask.make.args[0] is mask.mask_mod
    keep = None if is_implied else _in_listed_blocks(mask, scores.shape)
    if mask.mask_mod is not noop_mask:
        own = at_each_place("mask_mod", mask.mask_mod, scores.shape, scores.device)
        if own.dtype is not torch.bool:
            raise ValueError(f"a mask_mod must return a boolean tensor, but got {own.dtype}")
        keep = own if keep is None else own & keep
    return scores if keep is None else scores.where(keep, -torch.inf)


def _in_listed_blocks(mask: BlockMask, shape: Sequence[int]) -> Tensor:
    (height, width), (queries, keys) = mask.BLOCK_SIZE, shape[2:]
    blocks_in_row = max((keys + width - 1) // width, mask.kv_indices.shape[-1])
    table = listed_blocks(mask.kv_num_blocks, mask.kv_indices, blocks_in_row)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        table = table | listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices, blocks_in_row)
    if table.ndim > len(shape) or table.shape[-2] * height < queries:
        raise ValueError(
            f"block_mask has blocks of shape {list(table.shape)}, with {height} queries in each, which do not cover "
            f"scores of shape {list(shape)}. Create a block mask for these sizes."
        )
    table = table.bool()[(None,) * (len(shape) - table.ndim)]
    for dim in 0, 1:  # PyTorch's kernels go round a batch, or heads, of another size
        if table.shape[dim] != 1 and table.shape[dim] != shape[dim]:
            table = table.index_select(dim, torch.arange(shape[dim], device=table.device) % table.shape[dim])
    return table.repeat_interleave(height, 2)[:, :, :queries].repeat_interleave(width, 3)[..., :keys]
