"""Attention as one operator. PyTorch would break it into a dozen, and keep every weight for backward."""

import math

import torch
from torch import Tensor

from opwright.ocl.dispatch.registry import implement_composite

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
# Despite its name it is in the operator table, and PyTorch has a derivative for it on every device.
_WHOLE = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    is_wanted = not dropout_p and torch.backends.cuda.flash_sdp_enabled()
    if not (is_wanted and _fit(query, key, value, enable_gqa) and _is_plain_mask(attn_mask, query, is_causal)):
        return _ATTENTION.decompose(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
    return _WHOLE(query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale)[0]


def _fit(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if not all(t.ndim == 4 and t.dtype is query.dtype and t.numel() for t in (query, key, value)):
        return False
    heads_fit = query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1]
    return heads_fit and key.shape == value.shape and query.shape[::3] == key.shape[::3] and query.is_floating_point()


def _is_plain_mask(mask: Tensor | None, query: Tensor, is_causal: bool) -> bool:
    if mask is None:
        return True
    if is_causal or mask.requires_grad or mask.dtype not in (torch.bool, query.dtype) or mask.ndim not in (2, 4):
        return False
    return all(size in (1, full) for size, full in zip(mask.shape[-2::-1], query.shape[-2::-1], strict=False))


implement_composite(_ATTENTION, attention)
