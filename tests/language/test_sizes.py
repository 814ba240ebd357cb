"""Sizes and floats are symbolic: a trace stays right when it is reused, and is not made again without need."""

import pytest
import torch
from oracle import assert_conforms, formula, table

import opwright as ow

# Square first, then odd, then even, then the sizes that are constants.
SHAPES = [(4, 4), (4, 6), (5, 7), (6, 2), (1, 3), (3, 1), (0, 4)]
REUSED = table("""
    x.reshape(x.shape[1], x.shape[0]) * x.shape[-1] ** -0.5 ~ x[::2, 1::3] ~ x[-3:, 1:-1] ~ x.chunk(2, 1)
    torch.cat([-x[:, x.shape[1] // 2 :], x[:, : x.shape[1] // 2]], 1) ~ x.roll(3, 1) ~ x.diagonal(1) ~ x.squeeze()
    F.pad(x, (0, -x.shape[1] % 4)) ~ x / math.sqrt(x.shape[1]) + len(x) ~ x.sum(0) if x.shape[0] > x.shape[1] else x
    x.diagonal(x.shape[1] // 2)
""")
GENERAL = table("""
    x * x.shape[-1] ** -0.5 ~ x.sum() / x.numel() ~ x.view(x.size(0), -1, 2).flip(-1) ~ x.chunk(2, -1) ~ x[1:] - x[:-1]
    x * torch.arange(x.shape[1]) ~ x * torch.arange(0.0, x.shape[1]) ~ F.layer_norm(x, x.shape[-1:]) ~ x @ x.T
    x.new_zeros(x.shape[:-1] + (2,)) ~ F.pad(x, (1, 1)) ~ x.expand(torch.broadcast_shapes(x.shape, (3, 1, 1)))
    F.interpolate(x[None], scale_factor=2) ~ F.adaptive_avg_pool1d(x, 1) ~ F.max_pool1d(x, 2)
""")
FLOATS = table("""
    x * a + (1 - a) / a ~ x.abs() ** a ~ F.leaky_relu(x, a) ~ x.clamp(-a, a) ~ F.softplus(x, a) ~ torch.full_like(x, a)
    F.layer_norm(x, (5,), eps=a) ~ x * (a // 0.25) + a % 0.25 ~ x * torch.tensor(a) ~ F.huber_loss(x, -x, delta=a)
""")


def traces(op, calls):
    return len({id(op._resolve(args, {}).trace) for args in calls})


@pytest.mark.parametrize("text", REUSED)
def test_one_op_is_right_at_a_sequence_of_shapes(text):
    op = ow.op(formula(text, "x"))
    for shape in SHAPES:
        assert_conforms(op, torch.randn(shape), order=int(shape == (5, 7)))


def test_sizes_that_were_equal_by_chance_may_differ_later():
    op = ow.op(lambda x, y: x[:, None] * y)
    assert_conforms(op, torch.randn(3), torch.randn(3))
    assert_conforms(op, torch.randn(3), torch.randn(5))


@pytest.mark.parametrize("text", ["x + x.T", "x.view(-1, 4)", "x[3]", "x.split([1, 3], 1)", "x.unfold(0, 4, 1)"])
def test_a_shape_that_stops_fitting_raises_after_a_good_call(text):
    op = ow.op(formula(text, "x"))
    op(torch.randn(4, 4))
    with pytest.raises((RuntimeError, IndexError)):
        op(torch.randn(3, 5))


@pytest.mark.parametrize("text", GENERAL)
def test_new_sizes_share_a_trace(text):
    assert traces(ow.op(formula(text, "x")), [(torch.randn(shape),) for shape in [(5, 8), (6, 6), (70, 12)]]) == 1


@pytest.mark.parametrize("text", FLOATS)
def test_new_floats_share_a_trace(text):
    op, x = ow.op(formula(text, "x, a")), torch.randn(3, 5)
    for a in (0.3, 1.7):
        assert_conforms(op, x, a, order=0)
    assert traces(op, [(x, 0.3), (x, 1.7)]) == 1


@pytest.mark.parametrize("text", ["x * math.log(a)", "x + 1 if a > 1 else x - 1", "x * int(a)", "x.norm(a)"])
def test_a_float_that_python_reads_is_guarded(text):
    op, x = ow.op(formula(text, "x, a")), torch.randn(5)
    for a in (0.5, 2.0, 3.5, 0.5):
        assert_conforms(op, x, a, order=0)
