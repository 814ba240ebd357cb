"""Running sums, products and extremes."""

import math

import pytest
import torch
from oracle import assert_all_conform, assert_conforms, formula, table

import opwright as ow

SCANS = table("""
    x.cumsum(0) ~ x.cumsum(-1) * y ~ (x * y).cumprod(1) ~ x.cummax(1) ~ x.cummin(0).values ~ x.logcumsumexp(-1)
    x.flip(1).cumsum(1).flip(1).sum(0) ~ x.T.cumprod(0).cumsum(1) ~ (x > 0).cumsum(1) ~ x.flatten().cumsum(0)[::2]
""")


@pytest.mark.parametrize("shape", [(5, 19), (1, 3), (0, 4)])
def test_values_and_two_derivatives(shape):
    assert_all_conform(SCANS, torch.randn(shape).double(), torch.randn(shape).double(), order=2)


@pytest.mark.parametrize("text", ["x.cumsum(1)", "x.cummax(1)", "x.logcumsumexp(1)", "(1 + x / 999).cumprod(1)"])
def test_long_scans(text):
    assert_conforms(formula(text, "x"), torch.randn(2, 70_001, dtype=torch.float64) / 64)


def test_a_long_float32_sum_stays_accurate():
    x = torch.rand(1 << 20)
    torch.testing.assert_close(ow.op(lambda x: x.cumsum(0))(x).double(), x.double().cumsum(0), rtol=3e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool])
def test_other_dtypes(dtype):
    x = (torch.randn(3, 40) * 2).to(dtype)
    assert_all_conform(["x.cumsum(1)", "x.cummax(1)", "x.cummin(0)"], x, parameters="x")


def test_zeros_ties_and_special_values():
    x = torch.tensor([[2.0, 0, 3, 0, 1], [1, 1, math.nan, 5, math.nan], [-math.inf, -math.inf, 0, 0, math.inf]])
    assert_conforms(formula("x.cumprod(1)", "x"), x[:1], order=2)
    assert_all_conform(["x.cummax(1)", "x.cummin(1)", "x.detach().logcumsumexp(1)"], x, parameters="x")


def test_log_sums_have_finite_gradients_beside_minus_infinity():
    x = torch.tensor([-math.inf, -math.inf, 0.0, 0.0], requires_grad=True)
    ow.op(lambda x: x.logcumsumexp(0)[2:])(x).sum().backward()
    assert x.grad.tolist() == [0, 0, 1.5, 0.5]


def test_under_vmap_and_jvp():
    f, x = ow.op(lambda x: x.cumprod(0).cumsum(0)), torch.randn(3, 6)
    for transform in (torch.func.vmap, lambda f: torch.func.vmap(torch.func.jacfwd(f))):
        torch.testing.assert_close(transform(f)(x), transform(f.reference)(x))
