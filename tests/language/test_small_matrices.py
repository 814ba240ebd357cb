"""Solves, inverses, determinants and Cholesky factors."""

import itertools
import math

import pytest
import torch
from oracle import assert_all_conform, assert_conforms, formula, table

import opwright as ow

GENERAL = table("""
    torch.linalg.solve(x, y) ~ torch.linalg.solve(x, y[..., 0]) ~ torch.linalg.solve(x, y.mT, left=False)
    torch.linalg.inv(x) ~ torch.linalg.det(x) ~ torch.linalg.slogdet(x)
    torch.linalg.cholesky(x @ x.mT) ~ torch.linalg.solve_triangular(x + 9, y, upper=True)
""")
OTHER_SPELLINGS = table("""
    x.inverse() ~ x.det() ~ torch.slogdet(x).logabsdet ~ (x @ x.mT).logdet() ~ torch.linalg.inv_ex(x)
    torch.linalg.solve_ex(A=x, B=y) ~ torch.linalg.cholesky_ex(x @ x.mT + x.triu(1) / 9, upper=True)
    torch.cholesky_solve(y, (x + 9).tril()) ~ y.cholesky_solve((x + 9).triu(), upper=True)
    torch.cholesky_inverse((x + 9).tril()) ~ torch.linalg.solve_triangular(x, y, upper=False, unitriangular=True)
    torch.linalg.solve_triangular(x + 9, y.mT, upper=False, left=False)
""")


def matrices(*batch, side, dtype=torch.float64):
    """Well conditioned, with the large entries off the diagonal, so that rows must be exchanged."""
    order = torch.rand(*batch, side).argsort(-1)
    return (torch.eye(side)[order] * 3 + torch.randn(*batch, side, side) / 3).to(dtype)


@pytest.mark.parametrize("side", [2, *(pytest.param(n, marks=pytest.mark.thorough) for n in (1, 3, 5))])
def test_values_and_two_derivatives(side):
    assert_all_conform(GENERAL, matrices(19, side=side), torch.randn(19, side, 2).double(), order=2)


@pytest.mark.thorough
def test_other_spellings():
    assert_all_conform(OTHER_SPELLINGS, matrices(3, side=2), torch.randn(3, 2, 5).double())


@pytest.mark.slow
def test_the_third_derivative():
    assert_all_conform(GENERAL, matrices(2, side=2), torch.randn(2, 2, 3).double(), order=3)


def test_both_triangles_of_a_factor_get_pytorchs_gradient():
    formulas = ["y.cholesky_solve(x)", "torch.cholesky_inverse(x.mT, upper=True)"]
    assert_all_conform(formulas, (matrices(3, side=2) + 9).tril(), torch.randn(3, 2, 5).double())


@pytest.mark.thorough
def test_the_largest_side():
    assert_conforms(formula("torch.linalg.inv(x)", "x"), matrices(3, side=8, dtype=torch.float32))


@pytest.mark.parametrize(
    ("batch", "other"),
    [((), (2,)), ((5,), (2,)), ((), (7, 2, 40)), ((3, 1), (1, 4, 2, 1)), ((2,), (2, 2)), ((0,), (2,))],
)
def test_batches_broadcast(batch, other):
    assert_conforms(formula("torch.linalg.solve(x, y)"), matrices(*batch, side=2).mT, torch.randn(other).double())


def test_matrices_of_no_rows():
    assert_all_conform(GENERAL[:1] + GENERAL[3:], torch.ones(3, 0, 0), torch.ones(3, 0, 2))


def test_every_permutation_is_pivoted():
    x = torch.eye(4)[torch.tensor(list(itertools.permutations(range(4))))]
    inverse, determinant = ow.op(lambda x: (x.inverse(), x.det()))(x + 1e-20)
    torch.testing.assert_close(inverse, x.mT)
    assert torch.equal(determinant, x.det())


def test_half_precision_is_solved_in_float32():
    x = matrices(9, side=3, dtype=torch.bfloat16)
    torch.testing.assert_close(ow.op(lambda x: x.inverse())(x), x.float().inverse().bfloat16())


SINGULAR = torch.tensor([[[2.0, 1, 0], [1, 2, 0], [0, 0, 1]], [[0, 1, 2], [0, 3, 4], [0, 5, 7]], [[0.3, 0.7, 0.9]] * 3])


@pytest.mark.parametrize("text", ["torch.linalg.solve(x, x)", "x.inverse()", "torch.linalg.cholesky(x)"])
def test_a_matrix_with_no_answer_raises(text):
    op = ow.op(formula(text, "x"))
    with pytest.raises(torch.linalg.LinAlgError, match=r"singular|positive-definite"):
        op(SINGULAR)
    assert op(SINGULAR[[0, 0, 0]]).isfinite().all()


def test_info_tells_which_matrices_failed():
    infos = ow.op(lambda x: (torch.linalg.inv_ex(x).info, torch.linalg.cholesky_ex(x).info))(SINGULAR)
    assert [info.tolist() for info in infos] == [[0, 1, 2], [0, 1, 0]]


def test_a_singular_matrix_has_a_determinant_and_its_gradient():
    x = SINGULAR.double().requires_grad_()
    determinant, (sign, logarithm) = ow.op(lambda x: (x.det(), x.slogdet()))(x)
    assert (determinant.tolist(), sign.tolist(), logarithm[1:].tolist()) == ([3, 0, 0], [1, 0, 0], [-math.inf] * 2)
    cofactors = torch.linalg.cross(x.roll(-1, -2), x.roll(-2, -2))
    torch.testing.assert_close(torch.autograd.grad(determinant.sum(), x)[0], cofactors)


def test_under_vmap_and_jvp():
    f, x = ow.op(lambda x: torch.linalg.solve(x, x[0]) * x.det()), matrices(3, side=2)
    expected = torch.stack([torch.autograd.functional.jacobian(f.reference, matrix) for matrix in x])
    torch.testing.assert_close(torch.func.vmap(torch.func.jacfwd(f))(x), expected)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("x.inverse()", ow.TraceError, "up to 8 x 8 inside an op, and these are 9 x 9"),
        ("x[:2].det()", RuntimeError, "square matrices"),
        ("x[:2, :2].long().det()", RuntimeError, "floating point"),
        ("torch.linalg.solve(x[:2, :2], x)", RuntimeError, "Incompatible shapes"),
        ("torch.linalg.solve(x[:2, :2], x[:2].double())", RuntimeError, "same dtype"),
    ],
)
def test_refusals(text, error, message):
    with pytest.raises(error, match=message):
        ow.op(formula(text, "x"))(torch.eye(9))
