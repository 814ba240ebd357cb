"""`flex_attention` in a body. PyTorch's own has no backward on the CPU, so gradients are held to dense formulas."""

import functools

import pytest
import torch
from oracle import assert_conforms
from torch import randn
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
    or_masks,
)

import opwright as ow

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def heads(queries=11, keys=13, batch=2, count=2, shared=None):
    return (
        randn(batch, count, queries, 4),
        randn(batch, shared or count, keys, 4),
        randn(batch, shared or count, keys, 3),
    )


def lag(q, k):
    return torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])


def dense(q, k, v, keep, change=lambda scores: scores):
    scores = change(q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~keep, -torch.inf)
    return scores.masked_fill(~keep.any(-1, keepdim=True), 0).softmax(-1) * keep @ v


def causal(b, h, i, j):
    return i >= j


def mask_for(mask_mod, q, k, **options):
    return create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2], q.device, **options)


def test_score_mod_sees_single_numbers_and_its_tensors_get_gradients():
    def body(q, k, v, table, points):
        def score_mod(score, b, h, i, j):
            assert score.ndim == b.ndim == h.ndim == i.ndim == j.ndim == 0
            score += table[h][(i - j).clamp(-3, 3) + 3]
            return score - (points[b, i] - points[b, j]).square().sum()

        return flex_attention(q, k, v, score_mod, mask_for(causal, q, k))

    def reference(q, k, v, table, points):
        distances = (points[:, : q.shape[2], None] - points[:, None]).square().sum(-1)[:, None]
        return dense(q, k, v, lag(q, k) >= 0, lambda s: s + table[:, lag(q, k).clamp(-3, 3) + 3] - distances)

    assert_conforms(body, *heads(), randn(2, 7), randn(2, 13, 2), reference=reference)


def test_a_mask_made_outside_is_followed_as_it_changes():
    q, k, v = heads()
    slopes = torch.tensor([0.5, 0.25], requires_grad=True)

    def masks(document):
        same = and_masks(causal, lambda b, h, i, j: document[i] == document[j])
        return mask_for(same, q, k, BLOCK_SIZE=4), (lag(q, k) >= 0) & (document[:11, None] == document)

    def alibi(score, b, h, i, j):
        return score - slopes[h] * (i - j)

    captured = ow.op(lambda q, k, v: flex_attention(q, k, v, alibi, mask))
    passed = ow.op(lambda q, k, v, mask: flex_attention(q, k, v, alibi, mask))
    for length in 5, 9:
        mask, keep = masks(torch.arange(13) // length)
        expected = dense(q, k, v, keep, lambda s: s - slopes[:, None, None] * lag(q, k))
        for found in captured(q, k, v), passed(q, k, v, mask):
            torch.testing.assert_close(found, expected)
            gradients = (torch.autograd.grad(x.square().sum(), slopes, retain_graph=True) for x in (found, expected))
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    mask.mask_mod = lambda b, h, i, j: i == j
    torch.testing.assert_close(captured(q, k, v), v[:, :, :11])


@pytest.mark.parametrize("is_inside", [False, True])
def test_only_listed_blocks_count(is_inside):
    counts, columns = torch.tensor([[[1, 0, 2]]]).int(), torch.tensor([[[[2, 0, 1], [0, 1, 2], [1, 0, 2]]]]).int()
    keep = torch.tensor([[0, 0, 1], [0, 0, 0], [1, 1, 0]]).bool().repeat_interleave(4, 0).repeat_interleave(5, 1)

    def make():
        return BlockMask.from_kv_blocks(
            counts, columns, BLOCK_SIZE=(4, 5), mask_mod=lambda b, h, i, j: j != 1, seq_lengths=(11, 13)
        )

    mask = make()
    assert_conforms(
        lambda q, k, v: flex_attention(q, k, v, block_mask=make() if is_inside else mask),
        *heads(),
        reference=lambda q, k, v: dense(q, k, v, keep[:11, :13] & (torch.arange(13) != 1)),
    )


def test_grouped_heads_a_scale_and_the_log_sum_exp():
    def body(q, k, v):
        return flex_attention(q, k, v, scale=0.3, enable_gqa=True, return_lse=True)

    def reference(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT * 0.3
        return scores.softmax(-1) @ v.repeat_interleave(2, 1), scores.logsumexp(-1)

    assert_conforms(body, *heads(count=4, shared=2), reference=reference)


def test_one_trace_serves_every_length(device):
    traces = []

    @ow.op
    def window(q, k, v):
        traces.append(None)
        mask_mod = or_masks(lambda b, h, i, j: (i - j).abs() < 3, lambda b, h, i, j: j == 0)
        return flex_attention(q, k, v, block_mask=mask_for(mask_mod, q, k))

    for q, k, v in heads(), heads(9, 15):
        keep = (lag(q, k).abs() < 3) | (torch.arange(k.shape[2]) == 0)
        torch.testing.assert_close(window(q.to(device), k.to(device), v.to(device)).cpu(), dense(q, k, v, keep))
    assert len(traces) == 1


@pytest.mark.thorough
def test_check_compares_gradients_with_the_plain_formula():
    bias = randn(2, 13, requires_grad=True)

    @ow.op
    def biased(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[h, j], mask_for(causal, q, k))

    ow.check(biased, *(x.requires_grad_() for x in heads(queries=3, batch=1)))


@pytest.mark.thorough
def test_the_eager_setting_has_gradients(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_EAGER", "1")
    assert_conforms(
        lambda q, k, v: flex_attention(q, k, v, block_mask=mask_for(causal, q, k)),
        *heads(),
        reference=lambda q, k, v: dense(q, k, v, lag(q, k) >= 0),
    )


@pytest.mark.thorough
def test_a_mask_that_a_cache_keeps_is_an_ordinary_one_afterwards():
    cached = functools.cache(lambda m, n: create_block_mask(causal, 1, 1, m, n, "cpu", BLOCK_SIZE=4))
    op, (q, k, v) = ow.op(lambda q, k, v: flex_attention(q, k, v, None, cached(q.shape[2], k.shape[2]))), heads()
    for _ in range(2):
        torch.testing.assert_close(op(q, k, v), dense(q, k, v, lag(q, k) >= 0))
        assert torch.equal(cached(11, 13).to_dense(), mask_for(causal, q, k, BLOCK_SIZE=4).to_dense())
    assert type(cached(11, 13)) is BlockMask


@pytest.mark.thorough
def test_a_body_may_read_the_masks_that_it_makes():
    def body(q, k):
        mask = mask_for(causal, q, k, BLOCK_SIZE=4)
        by_scores = create_mask(lambda s, b, h, i, j: s.where(j > h, -torch.inf), 1, 2, 3, 4, "cpu")
        return mask.kv_num_blocks, mask.full_kv_indices, mask.to_dense(), mask[:, :, 1].kv_indices, by_scores

    q, k, _ = heads()
    torch.testing.assert_close(ow.op(body)(q, k), body(q, k))


@pytest.mark.thorough
@pytest.mark.parametrize(("dtype", "queries"), [(torch.float32, 11), (torch.float64, 1), (torch.bfloat16, 11)])
def test_results_are_pytorchs_with_fully_masked_rows(dtype, queries):
    def body(q, k, v):
        mask = create_block_mask(lambda b, h, i, j: i + b > j + h, 2, 2, queries, 13, "cpu")
        request = AuxRequest(lse=True)
        return flex_attention(q, k, v, lambda s, b, h, i, j: (s / 2).tanh() * 2, mask, return_aux=request)

    arguments = [x.to(dtype) for x in heads(queries)]
    loose = {"rtol": 2e-2, "atol": 2e-2} if dtype is torch.bfloat16 else {}
    torch.testing.assert_close(ow.op(body)(*arguments), body(*arguments), **loose)


@pytest.mark.thorough
def test_the_largest_scores_and_keys_that_a_batch_shares():
    op, (q, k, v) = ow.op(lambda *x: flex_attention(*x, return_aux=AuxRequest(max_scores=True))), heads()
    result, aux = op(q, k[:1], v[:1])
    scores = q @ k[:1].mT / 2
    torch.testing.assert_close((result, *aux), (scores.softmax(-1) @ v[:1], None, scores.amax(-1)))


@pytest.mark.thorough
def test_autocast_and_a_compiled_flex_attention():
    compiled, (q, k, v) = torch.compile(flex_attention), heads()
    op = ow.op(lambda q, k, v: compiled(q, k, v, block_mask=mask_for(causal, q, k)))
    with torch.autocast("cpu"):
        found = op(q, k, v)
    expected = dense(*(x.bfloat16().float() for x in (q, k, v)), lag(q, k) >= 0)
    torch.testing.assert_close(found, expected.bfloat16())
    with torch.compiler.set_stance("fail_on_recompile"):
        ow.check(op, q, k, v.requires_grad_())


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda q, k, v: flex_attention(q[0], k[0], v[0]), NotImplementedError, "4D"),
        (lambda q, k, v: flex_attention(q, k[:, :1], v[:, :1]), ValueError, "enable_gqa"),
        (lambda q, k, v: flex_attention(q, v, v), ValueError, "embedding dimension"),
        (lambda q, k, v: flex_attention(q, k, v, block_mask=mask_for(causal, k, k)), ValueError, "these lengths"),
        (lambda q, k, v: flex_attention(q, k, v, block_mask=lag(q, k) > 0), TypeError, "create_block_mask"),
        (lambda q, k, v: flex_attention(q, k, v, lambda s, *_: s + q), ValueError, "0-d"),
        (lambda q, k, v: flex_attention(q, k, v, None, mask_for(lambda b, h, i, j: i, q, k)), ValueError, "boolean"),
        (lambda q, k, v: flex_attention(q, k, v, lambda s, b, h, i, j: s if i > j else -s), ow.TraceError, "where"),
    ],
)
def test_misuse_is_explained(call, error, text):
    with pytest.raises(error, match=text):
        ow.op(call)(*heads())
