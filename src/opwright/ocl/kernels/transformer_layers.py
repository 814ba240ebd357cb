"""The whole-layer operators that `nn.MultiheadAttention` and `nn.TransformerEncoder` call for inference."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opwright.ocl.dispatch.registry import implements

_PADDING_MASK = 1  # ATen's number for a mask of (batch, key); the others broadcast against the scores as they are


@implements("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query.is_set_to(key) and query.is_set_to(value):
        projected = F.linear(query, weight, bias).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    if mask is not None:
        hidden = (mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool()
        mask = torch.zeros_like(hidden, dtype=query.dtype).masked_fill_(hidden, -torch.inf)
    weights = None
    if needs_weights:
        scores = query @ key.mT * query.shape[-1] ** -0.5
        weights = (scores if mask is None else scores + mask).softmax(-1)
        mixed, weights = weights @ value, weights.mean(1) if averages_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@implements("_transformer_encoder_layer_fwd")
def encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norm_first, eps), norms, (up, up_bias, down, down_bias) = (
        rest[start:stop] for start, stop in ((0, 4), (4, 7), (7, 11), (11, 15))
    )
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attended(x: Tensor) -> Tensor:
        weight, bias, out_weight, out_bias = projections
        arguments = weight, bias, out_weight, out_bias, mask, False, False, mask_type
        return multi_head_attention(x, x, x, width, heads, *arguments)[0]

    def transformed(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, up, up_bias)), down, down_bias)

    for branch, (gain, shift) in ((attended, norms[:2]), (transformed, norms[2:])):
        if norm_first:
            x = x + branch(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + branch(x), [width], gain, shift, eps)
    return x


# A yes would make `nn.TransformerEncoder` pack its batch into a nested tensor, which the device cannot hold.
implements("_nested_tensor_from_mask_left_aligned")(lambda x, mask: False)
