"""Scaled dot-product attention."""

from opwright.ir import elementary as el
from opwright.ir.dtypes import BOOL
from opwright.ir.primitives import eq, select, sqrt
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.creation.random import dropout
from opwright.trace.lowerings.elementwise.casts import contiguous, labelled, widened
from opwright.trace.lowerings.elementwise.logic import where
from opwright.trace.lowerings.linalg.contractions import matmul
from opwright.trace.lowerings.linalg.matrices import tril
from opwright.trace.lowerings.reductions.aggregates import sum_over, sum_to_size
from opwright.trace.lowerings.reductions.softmaxes import masked_exponentials
from opwright.trace.lowerings.shapes.rearrangements import repeat_interleave
from opwright.trace.lowerings.shapes.views import squeeze, transpose, unflatten, unsqueeze
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Number, Value, scalar


def _scale(query: Value, scale: Number | None) -> Number:
    return 1 / sqrt(scalar(query.shape[-1], query.dtype)) if scale is None else scale


def _scores(query: Value, key: Value, mask: Value | None, is_causal: bool, scale: Number | None) -> Value:
    scores = matmul(query, transpose(key, -2, -1)) * _scale(query, scale)
    if is_causal:
        scores = where(tril(filled(query.context, scores.shape[-2:], True, BOOL)), scores, float("-inf"))
    if mask is None:
        return scores
    return where(mask, scores, float("-inf")) if mask.dtype is BOOL else labelled(scores + mask, scores.dtype)


def _for_each_head(x: Value, query: Value) -> Value:
    if x.context.same(query.shape[-3], x.shape[-3]):
        return x
    return repeat_interleave(x, x.context.floor_div(query.shape[-3], x.shape[-3]), -3)


@lowers("scaled_dot_product_attention", autocast=Autocast.LOW, kinds="f")
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: Number = 0.0,
    is_causal: bool = False,
    *,
    scale: Number | None = None,
    enable_gqa: bool = False,
) -> Value:
    """A row that is masked out altogether gives zeros."""
    if enable_gqa:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    weights, total, _ = masked_exponentials(_scores(query, key, attn_mask, is_causal, scale), -1)
    return matmul(dropout(weights, dropout_p, True), value) / total


def _refuse_dropout(x: Value, chance: Number) -> None:
    if x.context.holds(scalar(chance, x.dtype) > 0):
        raise Unsupported("flash attention has no dropout. Use scaled_dot_product_attention.")


def _heads_inside(x: Value) -> Value:
    """Laid out as (batch, position, head, ...), so that merging the heads afterwards is a view."""
    return transpose(contiguous(transpose(x, 1, 2)), 1, 2)


@lowers("_scaled_dot_product_flash_attention_for_cpu", kinds="f")
def flash_attention(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: Number = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: Number | None = None,
) -> tuple[Value, Value]:
    """The result, and the log-sum-exp of each row of scores. Despite its name, it serves every device."""
    _refuse_dropout(query, dropout_p)
    scores = _scores(query, _for_each_head(key, query), attn_mask, is_causal, scale)
    weights, total, shift = masked_exponentials(scores, -1)
    result = matmul(weights, _for_each_head(value, query)) / total
    return _heads_inside(result), _heads_inside(squeeze(widened(total.map(el.log) + shift), -1))


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward", kinds="f")
def flash_attention_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    log_total: Value,
    dropout_p: Number,
    is_causal: bool,
    *,
    attn_mask: Value | None = None,
    scale: Number | None = None,
) -> tuple[Value, ...]:
    """A large score absorbs the rest of a log-sum-exp. So that is only a shift, and each row is summed again."""
    _refuse_dropout(query, dropout_p)
    keys, values = _for_each_head(key, query), _for_each_head(value, query)
    shifted = _scores(query, keys, attn_mask, is_causal, scale) - unsqueeze(log_total, -1)
    weights = labelled(shifted.map(el.exp), query.dtype)
    weights = weights * sum_over(weights, -1, True).map(lambda total: 1 / select(eq(total, 0), 1, total))
    slopes = weights * (matmul(grad, transpose(values, -2, -1)) - sum_over(grad * result, -1, True))
    gradients = (
        matmul(slopes, keys) * _scale(query, scale),
        matmul(transpose(slopes, -2, -1), query) * _scale(query, scale),
        matmul(transpose(weights, -2, -1), grad),
    )
    return tuple(
        _heads_inside(sum_to_size(sum_over(unflatten(gradient, 1, [like.shape[1], -1]), 2), like.shape))
        for gradient, like in zip(gradients, (query, key, value), strict=True)
    )
