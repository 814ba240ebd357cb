"""Where an op is better than eager PyTorch, and inputs that broke other operator libraries."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import formula, table
from torch.testing import assert_close

import opwright as ow

distances = ow.op(lambda a, b: ((a[:, None] - b[None]) ** 2).sum(-1).sqrt())
rms_norm = ow.op(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)))


def gradient(function, x, cotangent=None):
    x = torch.as_tensor(x).requires_grad_()
    result = ow.op(function)(x)
    return torch.autograd.grad(result, x, torch.ones_like(result) if cotangent is None else cotangent)[0]


@pytest.mark.parametrize(
    "text",
    table("""
        torch.where(x > 0, x.sqrt(), x) ~ x.where(x <= 0, x.sqrt()) ~ x.sqrt().masked_fill(x <= 0, 0) + x.clamp(max=0)
        torch.where(x > 0, torch.stack([x.sqrt(), x.sqrt()]).mean(0), x)
        z = x.sqrt(); z[x <= 0] = 0; z + x.clamp(max=0)
    """),
)
def test_an_untaken_branch_adds_nothing_to_the_gradient(text):
    assert gradient(formula(text, "x"), [-1.0, -4.0, 4.0]).tolist() == [1, 1, 0.25]


def test_a_taken_branch_keeps_its_nan():
    assert gradient(lambda x: torch.where(x < 0, x.sqrt(), x), [-1.0]).isnan().all()


@pytest.mark.parametrize(
    "text",
    table("""
        x.norm() ~ x.norm(3) ~ x.norm(0.5) ~ x.std() ~ (x * x).sum().sqrt() ~ x.square().mean().sqrt()
        x.pow(2).sum() ** 0.5 ~ (x[0] ** 2 + x[1] ** 2).sqrt() ~ x.abs().pow(3).sum().pow(1 / 3) ~ x.hypot(x)
        (x @ x).sqrt() ~ x.var().sqrt() ~ torch.cdist(x[None], x[None]) ~ x.float().pow(2).sum(0, keepdim=True).sqrt()
    """),
)
def test_a_norm_has_zero_gradient_at_zero(text):
    assert gradient(formula(text, "x"), torch.zeros(3)).tolist() == [0, 0, 0]


def test_a_plain_square_root_keeps_its_infinite_slope():
    assert gradient(lambda x: x.sum().sqrt(), [0.0]).tolist() == [math.inf]


@pytest.mark.parametrize("text", ["x.logsumexp(1)", "x.exp().sum(1).log()", "x[:, 0].logaddexp(x[:, 1])"])
def test_log_sum_exp_has_finite_gradients_beside_minus_infinity(text):
    found = gradient(formula(text, "x"), [[-math.inf, 0.0], [-math.inf, -math.inf]])
    assert found[0].tolist() == [0, 1]
    assert found.isfinite().all()


def test_half_precision_is_rounded_once():
    x = torch.randn(200).bfloat16()
    body = formula("(x * 3 + x * x) * x - x", "x")
    assert_close(ow.op(body)(x), body(x.float()).bfloat16(), rtol=0, atol=0)


def test_a_cast_that_the_body_asks_for_rounds():
    x = torch.randn(40)
    assert torch.equal(ow.op(lambda x: x - x.bfloat16())(x), x - x.bfloat16())


def test_a_long_sum_is_accurate():
    assert ow.op(torch.sum)(torch.full((3_000_000,), 0.1)).item() == pytest.approx(300_000, rel=3e-7)


@pytest.mark.parametrize("op", [distances, ow.op(torch.cdist)], ids=["spelled out", "cdist"])
def test_a_distance_between_large_points_does_not_cancel(op):
    assert op(torch.full((26, 1), 512695.0), torch.tensor([[512804.0]])).flatten().tolist() == [109] * 26


def test_a_points_distance_to_itself_is_zero():
    points = torch.sin(torch.arange(60) / 7).reshape(30, 2)
    assert not distances(points, points).diagonal().any()
    assert gradient(lambda x: distances(x, x), points).isfinite().all()


@pytest.mark.parametrize("rows", [2, 26])
def test_half_precision_does_not_overflow_inside_a_reduction(rows):
    points = torch.tensor([[300, 400]] * rows, dtype=torch.float16)
    assert distances(points, points.new_zeros(1, 2)).flatten().tolist() == [500] * rows


def test_log_softmax_beside_minus_infinity():
    found = ow.op(lambda x: x.log_softmax(0))(torch.tensor([-math.inf, -math.inf, 0, 0]))
    assert_close(found, torch.tensor([-math.inf, -math.inf, -math.log(2), -math.log(2)]))


def test_layer_norm_under_a_large_mean():
    found = ow.op(lambda x: F.layer_norm(x, (4,), eps=1e-5))(torch.arange(40000.0, 40004.0))
    assert_close(found, torch.tensor([-1.341635, -0.447212, 0.447212, 1.341635]))


def test_gradients_of_repeated_indices_do_not_stall_in_bfloat16():
    rows = torch.zeros(1000, dtype=torch.int64)
    assert gradient(lambda x: x[rows].sum(), torch.ones(2, 1, dtype=torch.bfloat16)).tolist() == [[1000], [0]]


def test_the_vector_body_and_the_tail_agree():
    assert len(set(gradient(F.hardtanh, torch.full((17,), math.nan)).tolist())) == 1


def test_expm1_of_a_tiny_number():
    assert_close(ow.op(torch.expm1)(torch.full((32,), 1e-8)), torch.full((32,), 1e-8), rtol=1e-6, atol=0)


def test_backward_takes_a_strided_gradient():
    found = gradient(rms_norm, [[3.0, 4.0]], torch.tensor([[1.0, 9, 0, 9]])[:, ::2])
    assert_close(found, torch.tensor([[0.181019, -0.135765]]))


def test_backward_leaves_the_gradient_that_a_residual_needs():
    x = torch.tensor([[3.0, 4.0]], requires_grad=True)
    (x + rms_norm(x)).sum().backward()
    assert_close(x.grad, torch.tensor([[1.045255, 0.966059]]))


@pytest.mark.parametrize("rows", [3, 0])
def test_a_gather_past_the_end_raises(rows):
    with pytest.raises(IndexError):
        ow.op(lambda table, index: table[index])(torch.ones(rows, 2), torch.tensor([3]))


def test_a_block_diagonal_product_has_an_input_gradient():
    blocks = torch.arange(1.0, 9.0).reshape(2, 2, 2)
    assert gradient(lambda x: torch.block_diag(*blocks) @ x, torch.ones(4, 1)).flatten().tolist() == [4, 6, 12, 14]


@pytest.mark.slow
def test_offsets_do_not_wrap_at_two_to_the_31():
    """Needs 9 GB."""
    ones = torch.ones(58256, 36864, dtype=torch.bfloat16)
    last = ow.op(lambda a, b: F.silu(a) * b)(ones, ones)[-1]
    assert_close(last, torch.full_like(last, 0.7305), rtol=0, atol=0)
