import pytest
import torch
from dynamo.comparison import assert_matches, assert_near, compiled, randn

import opwright as ow


@ow.op
def scaled_norm(x, gain):
    return x * gain * torch.rsqrt(x.square().mean(-1, keepdim=True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_fuses_with_its_neighbours(dynamic):
    def layer(x, y, gain, norm=scaled_norm):
        return norm(x + y, gain).tanh()

    fast = compiled(layer, dynamic=dynamic)
    for shape, gain in [((12, 40), 1.5), ((14, 48), 0.25)]:
        args = randn(*shape), randn(*shape), gain
        assert_matches(lambda *args: layer(*args, scaled_norm.reference), *args, fast=fast)
        with torch.no_grad():
            assert assert_matches(lambda *args: layer(*args, scaled_norm.reference), *args, fast=fast).launches == 1


def test_an_op_keeps_its_gradient_rules():
    root = ow.op(lambda x: torch.where(x > 0, x.sqrt(), x))
    rounded = ow.op(torch.round)
    rounded.register_backward(lambda grad, x: grad * 3)
    x = torch.tensor([-1.0, 4.0], requires_grad=True)
    compiled(lambda x: root(x * 1) + rounded(x))(x).sum().backward()
    assert x.grad.tolist() == [4.0, 3.25]


def test_an_op_with_large_intermediates_keeps_its_own_budget():
    nearest = ow.op(lambda a, b: (a[:, None] - b).square().sum(-1).logsumexp(1))
    fast = compiled(lambda a, b: nearest(a * 2, b))
    assert_matches(lambda a, b: nearest.reference(a * 2, b), randn(60, 3), randn(50, 3), fast=fast, left={"run"})


def test_an_op_in_half_precision():
    x = randn(4, 32, grad=False, dtype=torch.bfloat16)
    got = compiled(lambda x: scaled_norm(x * 2, 0.5) + 1)(x)
    assert got.dtype is torch.bfloat16
    assert_near(got, scaled_norm.reference(x.double() * 2, 0.5) + 1, 0.01)
