"""Grouped, masked and blocked products, and convolutions."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_conforms
from small_programs import AVX2, small
from torch.testing import assert_close

import opwright as ow
from opwright.autodiff.transforms import backward_program
from opwright.ir.kernel.printer import format_kernel
from opwright.ir.kernel.steps import Convolve
from opwright.target import Library


def experts(x, w, choice):
    return torch.einsum("td,tkdf->tkf", x, w[choice]).tanh()


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (experts, (150, 2)),
        (lambda x, w, c: torch.bmm(x[:, None], w.mT.flip(0)[c].mT), (150,)),
        (lambda x, w, c: (x[:, :, None] * w[c]).sum(1), (150,)),
    ],
    ids=["einsum", "bmm", "spelled out"],
)
@pytest.mark.parametrize("used", [1, 5])
def test_a_product_by_gathered_weights_is_grouped(body, shape, used):
    x, w, choice = torch.randn(150, 24), torch.randn(5, 24, 20) / 5, torch.randint(used, shape) * 2 % 5
    assert [shape for shape in small(body, x, w, choice).temporaries() if shape[1:] == [5]] == [[choice.numel(), 5]]
    assert_conforms(body, x, w, choice)


def test_a_bad_choice_of_expert_is_reported():
    with pytest.raises(IndexError):
        ow.op(experts)(torch.randn(150, 24), torch.randn(5, 24, 20), torch.arange(300).view(150, 2) % 6)


def test_ignored_rows_are_masked_outside_the_products_and_add_nothing():
    def body(x, w, is_kept):
        return torch.where(is_kept[:, None], (x @ w).sin(), 0)

    x, w, is_kept = torch.randn(60, 30), torch.randn(30, 40), torch.rand(60) > 0.3
    case = small(body, x, w, is_kept)
    backward = case.of(backward_program(case.program, (False, True, False), (True,)).program)
    assert "sum(select" not in "".join(map(format_kernel, backward.kernels()))
    poisoned, w = x.where(is_kept[:, None], torch.nan), w.requires_grad_()
    gradients = [
        torch.autograd.grad(f(given, w, is_kept).sum(), w) for f, given in ((ow.op(body), poisoned), (body, x))
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transposed", [(False, False), (True, True)])
@pytest.mark.parametrize(("rows", "terms", "columns"), [(203, 1100, 275), (1500, 70, 50)])
def test_blocked_products(rows, terms, columns, transposed):
    x, y = (
        torch.randn(shape[::-1]).T if flag else torch.randn(shape)
        for shape, flag in zip([(rows, terms), (terms, columns)], transposed, strict=True)
    )
    for body in (torch.mm, lambda x, y: F.gelu(x.relu() @ y / 30).tanh()):
        assert_close(ow.op(body)(x, y), body(x.double(), y.double()), check_dtype=False, rtol=1e-4, atol=1e-3)


def test_blocking_changes_no_bit():
    x, y = torch.randn(600, 1500), torch.randn(1500, 300)
    assert torch.equal(ow.op(torch.mm)(x, y)[:16], ow.op(torch.mm)(x[:16], y))


@pytest.mark.parametrize(
    ("settings", "weight", "is_called"),
    [({}, (32, 16, 3, 3), True), ({}, (32, 16, 1, 1), False), ({"groups": 16}, (16, 1, 3, 3), False)],
)
def test_only_a_dense_convolution_goes_to_the_library(settings, weight, is_called):
    target = replace(AVX2, libraries=frozenset([Library.CONVOLUTIONS]))
    steps = small(lambda x, w: F.conv2d(x, w, **settings), (8, 16, 30, 30), weight, target=target).plan().steps
    assert any(isinstance(step, Convolve) for step in steps) == is_called


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (F.conv2d, {"stride": 2, "padding": 1}),
        (F.conv2d, {"groups": 2, "dilation": 2}),
        (F.conv_transpose2d, {"stride": 2}),
    ],
)
def test_a_nan_that_only_an_untaken_branch_convolves_adds_nothing(function, settings):
    def body(x, w):
        y = function(x.sqrt(), w, **settings)
        return torch.where(torch.arange(y.shape[-1]) < 2, y, 0)

    x, w = torch.rand(2, 8, 9, 14) + 0.1, torch.randn(8, 8 // settings.get("groups", 1), 3, 3)
    poisoned = x.where(torch.arange(14) < 12, -1)

    def gradients(f, x):
        args = [x.clone().requires_grad_(), w.clone().requires_grad_()]
        return torch.autograd.grad(f(*args).sum(), args)

    assert_close(gradients(ow.op(body), poisoned), gradients(body, x), rtol=1e-4, atol=1e-4)


def test_a_large_product_under_a_mask_of_elements_ignores_a_row_that_is_masked_whole():
    def body(x, w, is_kept):
        return torch.where(is_kept, x @ w, 0)

    x, w, is_kept = torch.randn(300, 130), torch.randn(130, 120).requires_grad_(), torch.rand(300, 120) > 0.3
    is_kept[7] = False
    poisoned = x.index_fill(0, torch.tensor(7), torch.nan)
    gradients = [
        torch.autograd.grad(f(given, w, is_kept).sum(), w) for f, given in ((ow.op(body), poisoned), (body, x))
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_mask_that_the_body_puts_on_a_large_product_keeps_a_nan_from_every_result_it_hides():
    def body(p, v, is_seen):
        return torch.where(is_seen[:, :, None], p[:, :, None] * v, 0).sum(1)

    args = torch.randn(300, 300), torch.randn(300, 128).index_fill(0, torch.tensor(200), torch.nan)
    is_seen = torch.ones(300, 300).tril().bool()
    assert_close(ow.op(body)(*args, is_seen), body(*args, is_seen), rtol=1e-4, atol=1e-4, equal_nan=True)
