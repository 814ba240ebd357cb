"""Indices that are data: gathers, scatters and their bounds checks."""

import pytest
import torch
from oracle import assert_all_conform, batches, formula, table

import opwright as ow

FORMULAS = table("""
    x[i] ~ x[:, i[0]] ~ x[i[:, :1], i[0]] ~ x[i - 4] ~ x[[0, 2, 2]] ~ x[[]] ~ x[None, i[0], 1:] ~ x.gather(1, i)
    x.index_select(1, i[0]) ~ x.take(i * 3) ~ x.take_along_dim(i, 1) ~ F.embedding(i, x, padding_idx=1)
    F.one_hot(i, x.shape[1]) ~ x.scatter_add(1, i, x[:, :3]) ~ x.scatter(1, i[:, :1], 0.5)
    x.index_fill(1, i[0, :1], 2)
    x.index_add(1, i[0], x[:, :3], alpha=2) ~ x.index_put((i[:, 0], i[:, 1]), x[:, 0], accumulate=True)
    x.scatter_reduce(1, i, x[:, :3].sin(), "amax") ~ x.scatter_reduce(1, i, x[:, 2:], "mean", include_self=False)
    x.scatter_reduce(1, i, x[:, 2:], "prod") ~ x.scatter_reduce(0, i, x[:, 2:].cos(), "amin", include_self=False)
    torch.bucketize(x, torch.arange(-2, 3), right=True) ~ torch.searchsorted(x[0].abs() * 0 + torch.arange(5), x)
    torch.isin(i, i[0, :2]) ~ x[:, :0][:, i[0, :0]] ~ i[:0] // i[:0]
""")
CHECKED = table("""
    x[i] ~ x.gather(0, i) ~ x.index_select(0, i) ~ x.take(i) ~ F.embedding(i, x[:, None]) ~ F.one_hot(i, 4)
    x.scatter_add(0, i, x) ~ x.index_add(0, i, x[:2]) ~ F.cross_entropy(x.expand(2, 4), i)
    z = x.clone(); z[i] = 1; z
""")


@pytest.mark.parametrize("formulas", batches(FORMULAS, 6), ids=lambda formulas: formulas[0])
def test_gathers_and_scatters(formulas):
    indices = torch.tensor([[0, 3, 3], [1, 1, 1], [2, 0, 3], [1, 1, 0]])
    assert_all_conform(formulas, torch.randn(4, 5), indices, parameters="x, i")


@pytest.mark.parametrize("text", CHECKED)
def test_an_index_out_of_range_raises_and_the_op_still_works(text):
    op, x = ow.op(formula(text, "x, i")), torch.randn(4)
    for bad in (4, -5, 2**40):
        with pytest.raises(IndexError):
            op(x, torch.tensor([0, bad]))
    torch.testing.assert_close(op(x, torch.tensor([3, 0])), op.reference(x, torch.tensor([3, 0])))


def test_padding_around_a_checked_value_raises_nothing():
    formulas = table("F.pad(x[i], (9, 9)) ~ torch.cat([x, x[i], x]) ~ F.pad(6 // (i + 1), (9, 9))")
    assert_all_conform(formulas, torch.randn(4), torch.tensor([3, 0, 1]), parameters="x, i")


def test_the_last_write_to_a_repeated_index_wins():
    op = ow.op(lambda x, i: torch.zeros(2).scatter(0, i, x))
    assert op(torch.arange(100.0), torch.arange(100) % 2).tolist() == [98, 99]


@pytest.mark.parametrize("values", [[0.0, 3, 4, 0.5], [0.0, 0, 4, 0.5], [0.0, 0, 0, 0.5]])
def test_the_second_gradient_of_a_scattered_product_with_zeros(values):
    places, x = torch.tensor([0, 0, 0, 1]), torch.tensor(values)
    op = ow.op(lambda x: torch.ones(2).scatter_reduce(0, places, x, "prod").sum())
    hessian = torch.autograd.functional.hessian
    torch.testing.assert_close(hessian(op, x), hessian(lambda x: x[0] * x[1] * x[2] + x[3], x))


@pytest.mark.parametrize("length", [33, 255, 256, 5000])
def test_a_long_table_is_searched_as_pytorch_does(length):
    boundaries, x = torch.randint(40, (2, length)).sort().values.float(), torch.randint(-2, 43, (2, 50)).float()
    x[0, 0] = torch.nan
    formulas = table("torch.searchsorted(x, y) ~ torch.bucketize(y, x[0], right=True)")
    assert_all_conform(formulas, boundaries, x, order=0)


@pytest.mark.parametrize(
    "body", [lambda x, i: x.gather(0, i), lambda x, i: x.sin()[i], lambda x, i: x.index_select(0, i[0])]
)
def test_an_index_into_a_dimension_of_one_is_checked(body):
    x, places = torch.randn(1, 3), torch.zeros(1, 3, dtype=torch.int64)
    torch.testing.assert_close(ow.op(body)(x, places), body(x, places))
    with pytest.raises(IndexError):
        ow.op(body)(x, places + 1)
