"""Operators whose shapes depend on data, and others that take several launches, against the CPU."""

import copy

import pytest
import torch
from oracle import formula, table
from torch import nn

QUICK = table("""
    x.nonzero() ~ x[x > 0] ~ x.masked_select(x > 100) ~ x[torch.tensor([2, 0, 2])]
    y = x.clone(); y[x > 0] = 5; y
    x[0].abs().long().bincount(minlength=2) ~ torch.segment_reduce(x, "max", lengths=torch.arange(4, device=x.device))
""")
OFTEN_MISSED = table("""
    i = (y > 1).long(); x.index_select(0, i[0]), x.gather(0, i), x[i[0]]
    x.where(x > 1, y) ~ x.sin(), x.cos(), x.atan2(y) ~ x**y ~ x.fmod(y), x.remainder(y) ~ (x > 1).any(), (x > 1).all()
    torch.linspace(0, 1, 7, device=x.device) ~ torch.isin(x, x[0]) ~ x.amax(1) ~ x.count_nonzero() ~ F.logsigmoid(x)
    torch.mm(x, y.T, out=x.new_empty(0))
""")
THOROUGH = table("""
    x[:, x[0] > 0] ~ x[0, 0].nonzero() ~ x[:0].nonzero() ~ x.T.nonzero() ~ torch.nonzero_static(x > 3, size=40)
    y = x.clone(); y[x > 0] = x[x > 0] * 2; y
    y = x.clone(); y[x[:, 0] > 0] = x[1]; y
    x.masked_scatter(x[0] > 0, x.T * 3) ~ x[0].repeat_interleave(x[1].abs().long())
    x.unique(return_inverse=True, return_counts=True) ~ x.unique_consecutive(True, True)
    (x[:, :2] > 0).long().unique(True, True, True, 0) ~ (x[:2] > 0).long().unique_consecutive(True, True, 1)
    torch.isin(x, (x * 2).log()) ~ torch.isin(x, x[0, :3], invert=True) ~ x.histc(7) ~ x.histc(4, -1, 2)
    x[0].abs().long().bincount(minlength=9) ~ x[0].abs().long().bincount(x[1])
    torch.tril_indices(4, 3, -1, device=x.device) ~ x.quantile(0.3, 1)
""")


@pytest.mark.parametrize("text", [*QUICK, *(pytest.param(text, marks=pytest.mark.slow) for text in THOROUGH)])
def test_result_is_the_cpus(text):
    body, x = formula(text, "x"), (torch.randn(6, 30) * 2).round()
    torch.testing.assert_close(body(x.to("ocl")), body(x), check_device=False)


@pytest.mark.parametrize("text", OFTEN_MISSED)
def test_an_operator_that_people_have_missed_needs_no_host(text):
    body, x, y = formula(text), torch.rand(6, 30) + 0.5, torch.rand(6, 30) + 0.5
    torch.testing.assert_close(body(x.to("ocl"), y.to("ocl")), body(x, y), check_device=False)


def test_a_mask_of_the_wrong_shape_is_refused():
    x = torch.ones(3, 4, device="ocl")
    with pytest.raises(IndexError, match="shape of the mask"):
        x[torch.ones(4, dtype=torch.bool)]


@pytest.mark.slow
def test_randperm_is_a_uniform_permutation():
    assert sorted(torch.randperm(1000, device="ocl").tolist()) == list(range(1000))
    assert len({tuple(torch.randperm(3, device="ocl").tolist()) for _ in range(100)}) == 6


@pytest.mark.slow
@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_follows_its_weights(replacement):
    weights = torch.tensor([0.0, 1, 0, 6, 3, 0])
    drawn = weights.to("ocl").expand(20000, -1).multinomial(2, replacement).cpu()
    torch.testing.assert_close(drawn[:, 0].bincount(minlength=6) / 20000, weights / 10, atol=0.015, rtol=0)
    assert set(drawn.flatten().tolist()) == {1, 3, 4}
    assert (drawn[:, 0] == drawn[:, 1]).any() == replacement
    with pytest.raises(RuntimeError, match="element < 0"):
        (-weights).to("ocl").multinomial(1).cpu()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_and_their_gradient(mode):
    layer = nn.EmbeddingBag(7, 5, mode=mode, padding_idx=2, max_norm=1.5)
    moved, indices, offsets = copy.deepcopy(layer).to("ocl"), torch.randint(7, (12,)), torch.tensor([0, 3, 3, 8])
    results = moved(indices.to("ocl"), offsets.to("ocl")), layer(indices, offsets)
    for result in results:
        result.square().sum().backward()
    torch.testing.assert_close([results[0], moved.weight.grad], [results[1], layer.weight.grad], check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_an_encoder_in_inference_matches_its_own_training_path(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    encoder, x = nn.TransformerEncoder(layer, 1, enable_nested_tensor=not norm_first), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = encoder(x, src_key_padding_mask=padding), *layer.self_attn(x, x, x)
    encoder, layer, x = encoder.to("ocl").eval(), layer.to("ocl").eval(), x.to("ocl")
    got = encoder(x, src_key_padding_mask=padding.to("ocl")), *layer.self_attn(x, x, x)
    torch.testing.assert_close(got, expected, check_device=False)
