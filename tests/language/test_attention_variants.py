"""Variants and spellings of attention, at sizes that span several blocks and end in a part of one."""

import pytest
import torch
import torch.nn.functional as F
from torch import inf, randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._pytree import tree_leaves

import opwright as ow

BATCH, HEADS, QUERIES, KEYS, WIDTH, VALUE_WIDTH = 2, 2, 275, 333, 8, 12
IN_DEFAULT_SUITE = ("window", "documents", "sigmoid", "learned_bias", "flex_with_a_mask_made_inside")
CASES = {}


def case(others=tuple, reference=None, **sizes):
    """The body takes q, k, v and `others()`. It is its own reference, unless it has another."""

    def add(body):
        CASES[body.__name__] = body, reference or body, lambda: (*heads(**sizes), *others())
        return body

    return add


def heads(queries=QUERIES, keys=KEYS, query_heads=HEADS):
    q = randn(BATCH, query_heads, queries, WIDTH)
    return q, randn(BATCH, HEADS, keys, WIDTH), randn(BATCH, HEADS, keys, VALUE_WIDTH)


def scores(q, k):
    return q @ k.mT * q.shape[-1] ** -0.5


def rows(q):
    return torch.arange(q.shape[-2])[:, None]


def columns(k):
    return torch.arange(k.shape[-2])


def lag(q, k):
    return rows(q) - columns(k)


def weights(s, keep):
    return s.masked_fill(~keep, -inf).softmax(-1)


def weights_or_zeros(s, keep):
    return s.masked_fill(~keep, -inf).masked_fill(~keep.any(-1, keepdim=True), 0).softmax(-1) * keep


def numbers():
    return (torch.arange(KEYS) // torch.tensor([[70], [151]]),)


def same_document(q, document):
    return document[:, None, : q.shape[-2], None] == document[:, None, None, :]


def patchy():
    """Empty, full and partial blocks, whose edges lie at odd places. Every row keeps its first key."""
    kind = torch.arange(12).view(3, 4).remainder(3).repeat_interleave(131, 0).repeat_interleave(97, 1)[:QUERIES, :KEYS]
    return ((kind == 1) | (kind == 2) & (torch.rand(QUERIES, KEYS) < 0.3) | (torch.arange(KEYS) == 0),)


# Variants


@case()
def unmasked(q, k, v):
    return scores(q, k).softmax(-1) @ v


@case()
def causal(q, k, v):
    return weights(scores(q, k), lag(q, k) >= 0) @ v


@case(queries=KEYS, keys=QUERIES)
def causal_with_more_queries_than_keys(q, k, v):
    return causal(q, k, v)


@case()
def causal_from_the_last_key(q, k, v):
    return weights(scores(q, k), lag(q, k) >= q.shape[-2] - k.shape[-2]) @ v


@case()
def window(q, k, v):
    return weights(scores(q, k), (lag(q, k) >= 0) & (lag(q, k) < 37)) @ v


@case()
def alibi(q, k, v):
    slopes = torch.exp2(-torch.arange(1.0, q.shape[1] + 1))[:, None, None]
    return weights(scores(q, k) - slopes * lag(q, k), lag(q, k) >= 0) @ v


@case(numbers)
def documents(q, k, v, document):
    return weights(scores(q, k), (lag(q, k) >= 0) & same_document(q, document)) @ v


@case(lambda: (torch.tensor([3, 200]),))
def prefix(q, k, v, length):
    return weights(scores(q, k), (lag(q, k) >= 0) | (columns(k) < length[:, None, None, None])) @ v


@case()
def soft_cap(q, k, v):
    return weights((scores(q, k) / 2).tanh() * 2, lag(q, k) >= 0) @ v


@case()
def sigmoid(q, k, v):
    return (scores(q, k) - 3).sigmoid().tril() @ v


@case()
def squared_relu(q, k, v):
    return torch.where(lag(q, k) >= 0, scores(q, k).relu().square(), 0) @ v / k.shape[-2]


@case()
def relu(q, k, v):
    return scores(q, k).masked_fill(lag(q, k) < 0, -inf).relu() @ v / k.shape[-2]


@case(lambda: (randn(HEADS, 41),))
def learned_bias(q, k, v, table):
    return weights(scores(q, k) + table[:, lag(q, k).clamp(-20, 20) + 20], lag(q, k) >= -9) @ v


@case(lambda: (randn(HEADS, QUERIES, KEYS),))
def a_bias_for_each_pair(q, k, v, bias):
    return weights(scores(q, k) + bias, lag(q, k) >= 0) @ v


@case(lambda: (randn(HEADS, 1, 1), randn(BATCH, 1, 1, KEYS)))
def learned_temperature_and_key_bias(q, k, v, temperature, bias):
    return weights(scores(q, k) * temperature + bias, lag(q, k) >= 0) @ v


@case(lambda: (randn(HEADS, 1, 1),))
def learned_sink(q, k, v, sink):
    s = scores(q, k).masked_fill(lag(q, k) < 0, -inf)
    return (s - torch.logaddexp(s.logsumexp(-1, keepdim=True), sink)).exp() @ v


@case(query_heads=3 * HEADS)
def grouped_heads_by_broadcasting(q, k, v):
    return causal(q.unflatten(1, (k.shape[1], -1)), k[:, :, None], v[:, :, None]).flatten(1, 2)


@case(query_heads=3 * HEADS)
def grouped_heads_by_repeating(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@case(queries=1, keys=9001)
def one_query(q, k, v):
    return weights(scores(q, k), columns(k) >= 1000) @ v


def _dense_flex(q, k, v, slopes, document):
    keep = (lag(q, k) > 0) & same_document(q, document)
    s = scores(q, k) - slopes[:, None, None] * lag(q, k)
    return weights_or_zeros(s, keep) @ v, s.masked_fill(~keep, -1e30).logsumexp(-1).where(keep.any(-1), -inf)


@case(lambda: (torch.rand(HEADS) / 8, *numbers()), _dense_flex)
def flex_with_a_mask_made_inside(q, k, v, slopes, document):
    def keep(b, h, i, j):
        return (i > j) & (document[b, i] == document[b, j])

    mask = create_block_mask(keep, q.shape[0], None, q.shape[2], k.shape[2], q.device)
    return flex_attention(q, k, v, lambda s, b, h, i, j: s - slopes[h] * (i - j), mask, return_lse=True)


def _window_mask():
    return (create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 37), None, None, QUERIES, KEYS, "cpu"),)


@case(_window_mask, lambda q, k, v, mask: window(q, k, v))
def flex_with_a_mask_made_outside(q, k, v, mask):
    return flex_attention(q, k, v, block_mask=mask)


# Spellings of the softmax


@case()
def softmax_by_hand(q, k, v):
    s = scores(q, k).masked_fill(lag(q, k) < 0, -inf)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True) @ v


@case()
def softmax_divided_last(q, k, v):
    s = scores(q, k).masked_fill(lag(q, k) < 0, -inf)
    e = (s - s.max(-1, keepdim=True).values.detach()).exp()
    return e @ v / e.sum(-1, keepdim=True)


@case()
def softmax_with_the_position_of_its_maximum(q, k, v):
    s = scores(q, k).masked_fill((lag(q, k) - 30).abs() > 70, -inf)
    top, position = s.max(-1, keepdim=True)
    return (s - top).exp() @ v + top * position / 100


@case()
def exp_of_log_softmax(q, k, v):
    return scores(q, k).masked_fill(lag(q, k) < 0, -inf).log_softmax(-1).exp() @ v


@case()
def exp_less_logsumexp(q, k, v):
    s = scores(q, k).masked_fill(lag(q, k) < 0, -inf)
    return (s - s.logsumexp(-1, keepdim=True)).exp() @ v


@case()
def softmax_down_the_columns(q, k, v):
    return (v.mT @ scores(k, q).masked_fill(lag(k, q) > 0, -inf).softmax(-2)).mT


@case()
def softmax_by_hand_with_no_kept_dimension(q, k, v):
    """Its pairs read the sum itself, and no view of it."""
    s = scores(k[0, 0], q[0, 0]).masked_fill(lag(k, q) > 0, -inf)
    e = (s - s.amax(0)).exp()
    return v[0, 0].mT @ (e / e.sum(0))


@case()
def softmax_over_the_queries(q, k, v):
    return scores(q, k).masked_fill(lag(q, k) < -70, -inf).softmax(-2) @ v


@case()
def einsum_with_heads_inside(q, k, v):
    s = torch.einsum("bihd,bjhd->bijh", q.transpose(1, 2), k.transpose(1, 2))
    return torch.einsum("bijh,bhjd->bihd", s.masked_fill(lag(q, k)[..., None] < 0, -inf).softmax(2), v)


# Spellings of the mask


@case()
def tril_of_ones(q, k, v):
    return scores(q, k).masked_fill(torch.ones(q.shape[-2], k.shape[-2]).tril() == 0, -inf).softmax(-1) @ v


@case()
def where(q, k, v):
    return torch.where(columns(k) <= rows(q), scores(q, k), -inf).softmax(-1) @ v


@case()
def added_from_where(q, k, v):
    return (scores(q, k) + torch.where(lag(q, k) >= 0, 0, -inf)).softmax(-1) @ v


@case()
def added_from_triu(q, k, v):
    return (scores(q, k) + torch.full((q.shape[-2], k.shape[-2]), -inf).triu(1)).softmax(-1) @ v


@case(lambda: (randn(QUERIES, KEYS).where(*patchy(), -inf),))
def added_from_a_float_tensor(q, k, v, mask):
    return (scores(q, k) + mask).softmax(-1) @ v


@case()
def scaled_after_the_mask(q, k, v):
    return ((q @ k.mT).masked_fill(lag(q, k) < 0, -inf) / q.shape[-1] ** 0.5).softmax(-1) @ v


@case()
def a_finite_fill_leaves_masked_rows_uniform(q, k, v):
    return scores(q, k).masked_fill(lag(q, k) < 140, -1e9).softmax(-1) @ v


@case()
def is_causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@case()
def multiplied_by_a_mask(q, k, v):
    e = scores(q, k).exp() * (lag(q, k) >= 0)
    return e @ v / e.sum(-1, keepdim=True)


@case()
def masked_after_the_softmax(q, k, v):
    return scores(q, k).softmax(-1).tril() @ v


@case(lambda: (torch.tensor([1, 259]),))
def lengths(q, k, v, length):
    return weights(scores(q, k), columns(k) < length[:, None, None, None]) @ v


@case(patchy)
def a_boolean_tensor(q, k, v, keep):
    return weights(scores(q, k), keep) @ v


@case()
def and_or_not(q, k, v):
    return weights(scores(q, k), ~((lag(q, k) < 0) | (lag(q, k) > 20)) | (columns(k) < 4) & ~(rows(q) < 4)) @ v


@case()
def blocks_on_the_diagonal(q, k, v):
    return weights(scores(q, k), rows(q) // 50 == columns(k) // 50) @ v


@case()
def dilated_window(q, k, v):
    return weights(scores(q, k), (lag(q, k).abs() < 90) & (lag(q, k) % 3 == 0)) @ v


@case()
def a_window_for_each_head(q, k, v):
    return weights(scores(q, k), lag(q, k).abs() <= 150 * torch.arange(q.shape[1])[:, None, None]) @ v


# Other reductions, and other results


@case(lambda: (randn(QUERIES, KEYS),))
def triangular_product(q, k, v, matrix):
    return matrix.triu(5) @ v


@case()
def linear_attention(q, k, v):
    return (q @ k.mT).tril(-1) @ v


@case(lambda: (torch.arange(QUERIES)[:, None] + randn(QUERIES, 3), torch.arange(KEYS)[:, None] + randn(KEYS, 3)))
def neighbour_cut_off(q, k, v, a, b):
    squared = (a[:, None] - b).square().sum(-1)
    return torch.where(squared < 400, (1 - squared / 400).square(), 0) @ v


@case()
def masked_maximum_and_sum(q, k, v):
    return scores(q, k).masked_fill(lag(q, k).abs() > 30, -inf).amax(-1), scores(q, k).tanh().tril().sum(-2)


@case()
def the_weights_too(q, k, v):
    w = weights(scores(q, k), lag(q, k) >= 0)
    return w @ v, w


@case()
def two_layers_with_one_mask(q, k, v):
    keep = (lag(q, k) >= 0) & (lag(q, k) < 100)
    return weights(scores(q + weights(scores(q, k), keep) @ k, k), keep) @ v


# Rows with no key


@case()
def empty_rows_of_fused_attention_are_zero(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, lag(q, k) >= 140)


@case(lambda: (torch.tensor([0, 100]),))
def an_empty_sequence_of_fused_attention_is_zero(q, k, v, length):
    return F.scaled_dot_product_attention(q, k, v, columns(k) < length[:, None, None, None])


@case()
def empty_rows_under_a_clamped_maximum_are_zero(q, k, v):
    s = scores(q, k).masked_fill(lag(q, k) < 140, -inf)
    e = (s - s.detach().amax(-1, keepdim=True).clamp_min(-1e30)).exp()
    return e @ v / e.sum(-1, keepdim=True).clamp_min(0.5)


@case()
def empty_rows_of_sigmoid_are_zero(q, k, v):
    return scores(q, k).masked_fill(lag(q, k) < 140, -inf).sigmoid() @ v


def results_and_gradients(function, arguments, dtype):
    def leaf(x):
        return x.detach().to(dtype).requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x

    arguments, generator = list(map(leaf, arguments)), torch.Generator().manual_seed(1)
    results = tree_leaves(function(*arguments))
    cotangents = [randn(x.shape, generator=generator).to(dtype) for x in results]
    inputs = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return [*results, *torch.autograd.grad(results, inputs, cotangents, materialize_grads=True)]


def assert_near(found, expected):
    """Each within a margin that follows its own largest element."""
    for position, (a, b) in enumerate(zip(found, expected, strict=True)):
        margin = 2e-5 * b.detach().nan_to_num(0, 0, 0).abs().max().item()
        label = f"tensor {position}: {{}}".format
        torch.testing.assert_close(a, b.float(), rtol=0, atol=margin, equal_nan=True, msg=label)


@pytest.mark.parametrize(
    "name", [name if name in IN_DEFAULT_SUITE else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_results_and_gradients_are_pytorchs(name):
    body, reference, make = CASES[name]
    arguments = make()
    expected = results_and_gradients(reference, arguments, torch.float64)
    assert not any(x.isnan().any() for x in expected)
    assert_near(results_and_gradients(ow.op(body), arguments, torch.float32), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.thorough)])
def test_a_mask_of_16_bit_floats_is_added(dtype):
    body, _, make = CASES["added_from_a_float_tensor"]
    arguments = [x.to(dtype) for x in make()]
    expected = body(*(x.double() for x in arguments))
    torch.testing.assert_close(ow.op(body)(*arguments), expected.to(dtype), rtol=0.01, atol=1e-4)


@pytest.mark.thorough
def test_a_bias_of_16_bit_floats_has_a_gradient():
    def body(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)

    arguments = [x.bfloat16() for x in (*heads(), randn(BATCH, HEADS, QUERIES, KEYS))]
    expected = results_and_gradients(body, arguments, torch.float64)
    for found, wanted in zip(results_and_gradients(ow.op(body), arguments, torch.bfloat16), expected, strict=True):
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=wanted.abs().max().item() / 64)


@pytest.mark.slow
def test_empty_rows_of_a_softmax_are_nan_and_leave_the_others_alone():
    def body(q, k, v):
        return weights(scores(q, k), lag(q, k) >= 140) @ v

    arguments = heads()
    found = ow.op(body)(*arguments)
    assert found[:, :, :140].isnan().all()
    assert_near([found], [body(*(x.double() for x in arguments))])


@pytest.mark.parametrize("fused", [False, True])
def test_a_running_maximum_follows_scores_of_any_size(fused):
    def body(q, k, v, bias):
        bias = bias.masked_fill(lag(q, k) < 0, -inf)
        return F.scaled_dot_product_attention(q, k, v, bias) if fused else (scores(q, k) + bias).softmax(-1) @ v

    bias, ramp = torch.zeros(QUERIES, KEYS), torch.arange(KEYS)
    bias[200], bias[201], bias[202], bias[203] = ramp * 3, ramp * -3, -300, 300
    bias[204], bias[205], bias[206, 130], bias[207, 70] = torch.where(ramp < 140, -inf, -200), -inf, torch.nan, inf
    arguments = *heads(), bias
    assert_near([ow.op(body)(*arguments)], [body(*(x.double() for x in arguments))])


@pytest.mark.parametrize(
    "body",
    [
        lambda w, t: w.where(~w.isnan(), 1 / KEYS),
        lambda w, t: w.where(w.isfinite(), 1 / KEYS),
        lambda w, t: torch.where(t.isinf(), 1, w.nan_to_num()),
    ],
    ids=["isnan", "isfinite", "isinf"],
)
def test_a_formula_that_tests_for_nan_or_infinity_finds_it_under_the_mask(body):
    def attention(q, k, v, t):
        return body(weights(scores(q, k), lag(q, k) >= 140), t) @ v

    arguments = *heads(), randn(QUERIES, KEYS).index_fill(1, torch.tensor(300), inf)
    assert_near([ow.op(attention)(*arguments)], [attention(*(x.double() for x in arguments))])


@pytest.mark.slow
def test_dropout_has_one_mask_in_forward_and_backward():
    op, (q, k, v) = ow.op(lambda q, k, v: F.dropout(weights(scores(q, k), lag(q, k) >= 0), 0.25) @ v), heads()
    torch.manual_seed(2)
    kept = op(q, k, torch.eye(KEYS).expand(BATCH, HEADS, -1, -1)) != 0  # the weights themselves
    assert abs(kept.sum() / (lag(q, k) >= 0).sum() / (BATCH * HEADS) - 0.75) < 0.01

    def reference(q, k, v):
        return weights(scores(q, k), lag(q, k) >= 0) * kept / 0.75 @ v

    torch.manual_seed(2)
    found = results_and_gradients(op, (q, k, v), torch.float32)
    assert_near(found, results_and_gradients(reference, (q, k, v), torch.float64))
