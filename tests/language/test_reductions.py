"""Reductions, normalisations and losses."""

import math

import pytest
import torch
from oracle import assert_all_conform, batches, table

import opwright as ow

REDUCTIONS = table("""
    x.sum() ~ x.sum(1) ~ x.sum((0, 2), keepdim=True) ~ x.mean(-1) ~ x.mean((0, 1)) ~ x.prod(1) ~ x.nansum(0)
    x.amax(1) ~ x.amin((0, 2)) ~ x.max() ~ x.min(1) ~ x.max(-1, keepdim=True) ~ x.argmax(0) ~ x.argmin() ~ x.nanmean(2)
    x.var(1) ~ x.var(correction=0) ~ x.std((1, 2), keepdim=True) ~ torch.var_mean(x, 0) ~ torch.std_mean(x, -1, False)
    x.norm() ~ x.norm(1, dim=0) ~ x.norm(3, dim=1) ~ x.norm(math.inf, dim=2) ~ torch.linalg.vector_norm(x, 0, 1)
    torch.linalg.matrix_norm(x) ~ torch.linalg.matrix_norm(x, 1) ~ x.dist(y) ~ x.logsumexp(1) ~ x.logsumexp((0, 2))
    (x > 0).any(1) ~ (x > -2).all() ~ (x > 0).sum(0) ~ x.count_nonzero(1) ~ x.sum_to_size(4, 1) ~ torch.trapezoid(x, y)
""")
NORMALISATIONS = table("""
    x.softmax(-1) ~ x.softmax(0) ~ x.log_softmax(1) ~ F.softmin(x, 2) ~ F.normalize(x) ~ F.normalize(x, 1, -1)
    F.layer_norm(x, x.shape[-1:], y[0, 0], y[0, 1]) ~ F.layer_norm(x, x.shape[1:]) ~ F.rms_norm(x, (5,), y[0, 0], 1e-6)
    F.group_norm(x, 2, y[0, :, 0], y[1, :, 0]) ~ F.instance_norm(x) ~ F.batch_norm(x, None, None, training=True)
    F.batch_norm(x, y[0, :, 0].detach(), y[1, :, 0].detach().exp()) ~ F.cosine_similarity(x, y) ~ x.renorm(2, 0, 4)
    F.pairwise_distance(x, y) ~ F.local_response_norm(x, 2) ~ F.glu(x, 1) ~ F.prelu(x, y[0, :, 0])
""")
LOSSES = table("""
    F.mse_loss(x, y) ~ F.l1_loss(x, y, reduction="sum") ~ F.huber_loss(x, y, delta=0.5) ~ F.smooth_l1_loss(x, y)
    F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean") ~ F.poisson_nll_loss(x, y.exp(), full=True)
    F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y[0].detach().abs()) ~ F.soft_margin_loss(x, y.detach().sign())
    F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y[0].detach().abs(), reduction="none")
    F.cross_entropy(x, y.argmax(1)) ~ F.cross_entropy(x, y.softmax(1), label_smoothing=0.1)
    F.cross_entropy(x, y.argmax(1), y[0].detach().abs(), ignore_index=1, label_smoothing=0.2)
    F.nll_loss(x, y.argmax(1), reduction="none") ~ F.multi_margin_loss(x, y.argmax(1), 2)
    F.margin_ranking_loss(x, y, (x * y).sign(), 0.5) ~ F.hinge_embedding_loss(x, y.sign())
    F.cosine_embedding_loss(x, y, y[:, 0].sign()) ~ F.triplet_margin_loss(x, y, x.flip(0), swap=True)
    F.multilabel_soft_margin_loss(x, (y > 0).to(x.dtype))
""")
TIED = table("x.amax(1) ~ x.amin() ~ x.max() ~ x.max(1) ~ x.min(0) ~ x.argmax(1) ~ x.argmin() ~ x.prod(1) ~ x.prod()")


@pytest.mark.parametrize("formulas", batches(REDUCTIONS + NORMALISATIONS, 8), ids=lambda formulas: formulas[0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_reductions_and_normalisations(formulas, dtype):
    assert_all_conform(formulas, *torch.randn(2, 3, 4, 5).to(dtype))


@pytest.mark.parametrize("formulas", batches(LOSSES, 6), ids=lambda formulas: formulas[0])
def test_losses(formulas):
    assert_all_conform(formulas, *torch.randn(2, 6, 5))


def test_second_derivatives():
    formulas = table("x.softmax(1) ~ x.logsumexp(0) ~ x.std(1) ~ x.prod(1) ~ x.norm(dim=1) ~ F.layer_norm(x, (5,))")
    assert_all_conform(formulas, torch.randn(3, 5, dtype=torch.float64), order=2, parameters="x")


@pytest.mark.parametrize("odd", [0.0, math.nan, math.inf])
def test_ties_zeros_and_nans_follow_pytorchs_rules(odd):
    x = torch.tensor([[2.0, 2, 1, 1], [odd, 3, odd, -1], [-1, odd, 3, 3]])
    assert_all_conform(TIED if odd == 0 else TIED[:-2], x, parameters="x")


def test_a_maximum_of_short_sums_is_found_again_when_their_terms_are_results_too():
    products = table("""
        x * y ~ (x * y).flip(0) ~ torch.stack([x, y], -1).prod(-1) ~ torch.stack([(x * y)[..., 0], x[..., 1] ** 2], -1)
        torch.where(y[..., :1] > -1, x * y, 0) ~ x * 0.3
    """)
    assert_all_conform([f"t = {product}; t, t.sum(-1).amax(-1)" for product in products], *torch.randn(2, 50, 9, 3))


@pytest.mark.parametrize("product", ["x * y", "-(x * y)", "x * y * 2", "torch.where(y > -1, x * y, 0)"])
def test_a_maximum_of_nested_sums_is_found_again_when_their_terms_are_results_too(product):
    formula = f"t = {product}; t, t[torch.arange(60)[:, None] * torch.arange(90) % 59].sum(-1).amax(-1)"
    assert_all_conform([formula], *torch.randn(2, 60, 7))


@pytest.mark.thorough
def test_a_chain_of_choices_under_a_short_sum_does_not_double_at_each_link():
    def chain(x, y):
        t = x * y
        for _ in range(30):
            t = torch.where(y > 0, t.flip(0), t[torch.arange(50) * 7 % 50])
        return t.sum(-1)

    x, y = torch.randn(2, 50, 3)
    torch.testing.assert_close(ow.op(chain)(x, y), chain(x.double(), y.double()).float())


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3, 0), (0, 3)], ids=str)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_0d_and_empty_tensors(shape):
    formulas = table("x.sum(0) ~ x.mean(-1) ~ x.prod() ~ x.any(0) ~ x.all() ~ x.softmax(0) ~ x.norm() ~ x.logsumexp(0)")
    assert_all_conform([*formulas, "x.detach().var()"], torch.randn(shape), parameters="x")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.bool], ids=str)
def test_integer_sums_widen_to_int64(dtype):
    formulas = table("x.sum(1) ~ x.prod(0) ~ x.amax(1) ~ x.min(0) ~ x.any(1) ~ x.all(0) ~ x.sum(dtype=torch.float32)")
    assert_all_conform(formulas, torch.randint(0, 256, (3, 40)).to(dtype), parameters="x")


def test_an_element_that_max_did_not_choose_gets_a_zero_gradient():
    x = torch.tensor([-1.0, 0.0], requires_grad=True)
    ow.op(lambda x: x.max().sqrt())(x).backward()
    assert x.grad.tolist() == [0, torch.inf]
