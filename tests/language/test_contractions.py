"""Matrix products, convolution, pooling and interpolation."""

import pytest
import torch
from oracle import assert_all_conform, batches, formula, table

import opwright as ow
from opwright.ir.definitions import domain_of

PRODUCTS = table("""
    x @ y.mT ~ x[0] @ y[0, 0] ~ x[0, 0] @ y[0, 0] ~ x @ y[0].T ~ F.linear(x, y[0], y[1, :, 0]) ~ x[0].mv(vec=y[0, 0])
    torch.einsum("bik,bjk->bij", x, y) ~ torch.einsum("...ik,...jk,...jl", x, y, x) ~ torch.einsum("bii->b", x[..., :4])
    x[0, :, :4].addmm(x[1], y[0].T, beta=0.5, alpha=2) ~ x[0].addr(x[0, :, 0], y[0, 0]) ~ x[0, 0].outer(y[0, 0])
    torch.tensordot(x, y, ([0, 2], [0, 2])) ~ torch.linalg.cross(x[..., :3], y[..., :3]) ~ torch.cdist(x, y, 1)
    torch.cdist(x, y) ~ F.scaled_dot_product_attention(x, y, x, is_causal=True)
""")
WINDOWS = table("""
    F.conv2d(x, y[..., :3, :2], y[:, 0, 0, 0], stride=2, padding=1) ~ F.conv1d(x[0], y[0, ..., :2], padding="valid")
    F.conv2d(x, y[0, :, None, :2, :2], padding=2, dilation=2, groups=4)
    F.conv_transpose2d(x, y[..., :3, :3].transpose(0, 1), stride=2, padding=1, output_padding=1)
    F.max_pool2d(x, 2) ~ F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True) ~ F.avg_pool1d(x[0], 2)
    F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False) ~ F.adaptive_avg_pool2d(x, 1)
    F.adaptive_avg_pool2d(x, (4, 3)) ~ F.adaptive_max_pool2d(x, (4, None), return_indices=True) ~ F.unfold(x, 2, 2, 1)
    F.fold(F.unfold(x, 3, stride=2, padding=1), x.shape[2:], 3, stride=2, padding=1)
    F.interpolate(x, scale_factor=2) ~ F.interpolate(x, (4, 9), mode="nearest-exact")
    F.interpolate(x, scale_factor=1.5, mode="bilinear") ~ F.interpolate(x[0], 4, mode="linear", align_corners=True)
""")


@pytest.mark.parametrize("formulas", batches(PRODUCTS, 6), ids=lambda formulas: formulas[0])
def test_products(formulas):
    assert_all_conform(formulas, *torch.randn(2, 2, 4, 5))


@pytest.mark.parametrize("formula", WINDOWS)
def test_windows(formula):
    assert_all_conform([formula], *torch.randn(2, 2, 4, 6, 7, dtype=torch.float64))


def test_integer_products_keep_their_dtype():
    formulas = table("x @ y.T ~ x[:, :3].addmm(x, y.T, beta=2) ~ torch.einsum('ij->i', x)")
    assert_all_conform(formulas, *torch.randint(-9, 9, (2, 3, 5), dtype=torch.int32))


def test_an_einsum_without_an_inner_product_promotes():
    formulas = table("torch.einsum('ij,ik->ijk', x, y) ~ torch.einsum('ij,kj->k', x, y[:, :1])")
    assert_all_conform(formulas, torch.randn(3, 5), torch.randn(3, 4, dtype=torch.float64))
    assert_all_conform(formulas, *torch.randint(-99, 99, (2, 3, 5), dtype=torch.int8))


def test_an_einsum_of_several_operands_takes_the_cheap_pair_first_and_is_traced_once(device):
    chain = ow.op(lambda a, b, v: torch.einsum("ij,jk,k->i", a, b, v))
    for n in (30, 41):
        args = torch.randn(n, n + 1), torch.randn(n + 1, n + 2), torch.randn(n + 2)
        expected = args[0].double() @ (args[1].double() @ args[2].double())
        torch.testing.assert_close(chain(*(x.to(device) for x in args)).cpu(), expected.float(), atol=1e-4, rtol=1e-4)
        call = chain._resolve([x.to(device) for x in args], {})
        assert call.is_reusable and max(len(domain_of(tensor)) for tensor in call.instance.program.definitions) == 2


@pytest.mark.parametrize("rows", [3, 6, 10])
@pytest.mark.parametrize("text", ["x @ y", "x @ y.T"])
def test_a_few_rows_by_weights_that_outgrow_the_cache(text, rows):
    x, y = torch.randn(rows, 803), torch.randn(803, 803)
    torch.testing.assert_close(
        ow.op(formula(text))(x, y), formula(text)(x.double(), y.double()).float(), rtol=0, atol=2e-4
    )
