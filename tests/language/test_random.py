"""Random operators, judged by their statistics."""

import math

import pytest
import torch
from oracle import FLOATS, formula

import opwright as ow
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import const
from opwright.trace.lowerings.creation.random import threefry

COUNT = 100_000
MOMENTS = {  # of the result for an input of ones: the mean and the variance
    "torch.rand_like(x)": (0.5, 1 / 12),
    "torch.randn_like(x)": (0, 1),
    "torch.randn(x.shape, dtype=torch.float64)": (0, 1),
    "torch.normal(x, 2.0)": (1, 4),
    "x.clone().normal_(3, 0.5)": (3, 0.25),
    "x.clone().uniform_(-1, 3)": (1, 16 / 12),
    "x.clone().exponential_(2)": (0.5, 0.25),
    "x.clone().bernoulli_()": (0.5, 0.25),
    "torch.bernoulli(x * 0.3)": (0.3, 0.21),
    "torch.randint(-2, 4, x.shape)": (0.5, 35 / 12),
    "torch.randint_like(x, 2)": (0.5, 0.25),
    "torch.randint(-(2**40), 2**40, x.shape) / 2**40": (0, 1 / 3),
    "x.long().random_() / 2**63": (0.5, 1 / 12),
    "x.clone().random_(3, 5)": (3.5, 0.25),
    "x.clone().geometric_(0.25)": (4, 12),
    "x.clone().log_normal_(1, 0.5).log()": (1, 0.25),
    "(x.clone().cauchy_(1, 2) < 3).float()": (0.75, 3 / 16),
    "F.dropout(x, 0.2)": (1, 0.25),
    "F.dropout1d(x[:, None], 0.2)": (1, 0.25),
    "F.alpha_dropout(torch.randn_like(x), 0.3, True)": (0, 1),
    "F.rrelu(-x, 0.0, 1.0, True)": (-0.5, 1 / 12),
    "F.gumbel_softmax(torch.stack([x, x + math.log(3)], 1), hard=True)[:, 0]": (0.25, 3 / 16),
}


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        (0, 0, (0x6B200159, 0x99BA4EFE)),
        (-1, -1, (0x1CB996FC, 0xBB002BE7)),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88 - 2**64, (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_known_answers_of_random123(key, counter, expected):
    assert tuple(word.value for word in threefry(const(key, INT64), const(counter, INT64), rounds=20)) == expected


@pytest.mark.parametrize(("text", "moments"), MOMENTS.items())
def test_draws_have_the_right_mean_and_variance(text, moments):
    mean, variance = moments
    drawn = ow.op(formula(text, "x"))(torch.ones(COUNT)).double()
    assert drawn.mean().item() == pytest.approx(mean, abs=5 * math.sqrt(variance / COUNT))
    assert drawn.var().item() == pytest.approx(variance, rel=0.05)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uniform_numbers_fill_the_half_open_interval_evenly(dtype):
    drawn = ow.op(torch.rand_like)(torch.empty(COUNT, dtype=dtype))
    assert drawn.dtype == dtype
    assert drawn.min() >= 0 and drawn.max() < 1
    counts = torch.bincount((drawn.double() * 64).long())
    assert ((counts - COUNT / 64) ** 2 / (COUNT / 64)).sum() < 120  # chi-squared, 63 degrees of freedom


def test_draws_are_unrelated_within_a_call_and_between_calls():
    op, x = ow.op(lambda x: (torch.rand_like(x), torch.rand_like(x))), torch.empty(COUNT)
    first, second = op(x)
    correlations = torch.stack([first, second, first.roll(1), *op(x)]).corrcoef() - torch.eye(5)
    assert correlations.abs().max() < 5 / math.sqrt(COUNT)


def test_manual_seed_repeats_the_numbers_whether_or_not_the_op_is_compiled_yet():
    op, results = ow.op(lambda x: torch.randn_like(x)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(op(torch.empty(50)))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


@pytest.mark.parametrize("text", ["x * torch.randn_like(x)", "F.dropout(x, 0.5)", "(x.T * torch.rand(x.shape[0])).T"])
def test_backward_draws_the_same_numbers(text):
    x = torch.ones(9, 37, requires_grad=True)
    result = ow.op(formula(text, "x"))(x)
    torch.rand(3)
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], result)


def test_feature_dropout_drops_whole_channels():
    dropped = ow.op(formula("F.dropout2d(x)", "x"))(torch.ones(8, 8, 3, 3)).flatten(2)
    assert torch.equal(dropped.amin(2), dropped.amax(2))
    assert set(dropped.flatten().tolist()) == {0, 2}
