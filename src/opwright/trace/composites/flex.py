"""`flex_attention`, as its plain formula."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from opwright.trace.autocast import autocast_dtype
from opwright.trace.composites.block_masks import masked
from opwright.trace.composites.places import at_each_place


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """A row that is masked out altogether gives zeros, and -inf for its log-sum-exp and its maximum."""
    _check(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError("Cannot specify both return_lse and return_aux. Use return_aux=AuxRequest(lse=True).")
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, but got {type(block_mask).__name__}. Use create_block_mask.")
    if narrow := autocast_dtype(query.device.type):
        query, key, value = (x if x.dtype is torch.float64 else x.to(narrow) for x in (query, key, value))
    dtype, working = query.dtype, torch.float64 if query.dtype is torch.float64 else torch.float32
    query, key, value = (_for_each_head(x.to(working), query.shape[1]) for x in (query, key, value))

    with torch.autocast(query.device.type, enabled=False) if narrow else nullcontext():
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if score_mod is not None:
            scores = at_each_place("score_mod", score_mod, scores.shape, scores.device, scores).to(working)
        if block_mask is not None:
            scores = masked(scores, block_mask)
        top = scores.detach().amax(-1, keepdim=True)
        weights = (scores - top.masked_fill(top.isinf(), 0)).exp()
        total = weights.sum(-1, keepdim=True)
        total = total.masked_fill(total == 0, 1)
        result = (weights @ value / total).to(dtype)

    lse = (total.log() + top).squeeze(-1)
    if return_aux is None:
        return (result, lse) if return_lse else result
    return result, AuxOutput(lse if return_aux.lse else None, top.squeeze(-1) if return_aux.max_scores else None)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _check(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    def shapes() -> str:
        return (
            f"got a query of shape {list(query.shape)}, a key of {list(key.shape)} and a value of {list(value.shape)}"
        )

    if any(x.ndim != 4 for x in (query, key, value)):
        raise NotImplementedError(
            f"flex_attention takes 4D tensors of (batch, head, position, feature), but {shapes()}"
        )
    if not all(x.is_floating_point() for x in (query, key, value)):
        raise ValueError(f"flex_attention takes floats, but got {query.dtype}, {key.dtype} and {value.dtype}")
    if query.shape[3] != key.shape[3]:
        raise ValueError(f"Expect query and key to have the same embedding dimension, but {shapes()}")
    if any(key.shape[dim] != value.shape[dim] for dim in (1, 2)):
        raise ValueError(f"Expect key and value to have the same number of heads and the same length, but {shapes()}")
    if any(x.shape[0] != 1 and x.shape[0] != query.shape[0] for x in (key, value)):
        raise ValueError(f"Expect key and value to have the query's batch size, or 1, but {shapes()}")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(f"Expect the same number of heads, but {shapes()}. Try setting enable_gqa=True.")
    if query.shape[1] != key.shape[1] and (key.shape[1] == 0 or query.shape[1] % key.shape[1] != 0):
        raise ValueError(f"Expect the number of query heads to be a multiple of that of key heads, but {shapes()}")
