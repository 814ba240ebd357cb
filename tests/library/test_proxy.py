import math

import pytest
import torch
from library.comparison import launches

import opwright as ow

VERSIONS = pytest.mark.parametrize(
    "proxy_of", [ow.autograd_proxy, ow.autograd_proxy.reference], ids=["op", "reference"]
)


@VERSIONS
def test_the_value_is_exact_whatever_the_proxy_holds(proxy_of):
    fwd, proxy = torch.tensor([1e-30, -0.0, 2.0, math.inf]), torch.tensor([1e30, 1.0, math.nan, math.inf])
    assert torch.equal(proxy_of(fwd, proxy).view(torch.int32), fwd.view(torch.int32))


@VERSIONS
def test_the_gradient_goes_to_the_proxy_alone(proxy_of):
    fwd, proxy, upstream = torch.randn(5, requires_grad=True), torch.randn(5, requires_grad=True), torch.randn(5)
    proxy_of(fwd, proxy).backward(upstream)
    assert torch.equal(proxy.grad, upstream)
    assert fwd.grad is None


def test_the_dtypes_may_differ():
    fwd, proxy = torch.randn(5).half(), torch.randn(5).double().requires_grad_()
    y = ow.autograd_proxy(fwd, proxy)
    y.sum().backward()
    assert y.dtype is torch.float16 and torch.equal(y, fwd) and proxy.grad.tolist() == [1] * 5


def test_it_fuses_into_another_op():
    f = ow.op(lambda x: 3 * ow.autograd_proxy(x.round(), x.tanh()))
    x = torch.randn(40, requires_grad=True)
    forward, y = launches(lambda: f(x))
    backward, _ = launches(lambda: y.backward(torch.ones(40)))
    assert (forward, backward) == (1, 1)
    assert torch.equal(y, 3 * x.round())
    torch.testing.assert_close(x.grad, 3 / x.cosh() ** 2)
    ow.check(f, x)


def test_an_infinite_slope_of_the_value_does_not_reach_the_gradient():
    x = torch.zeros(3, requires_grad=True)
    ow.op(lambda x: ow.autograd_proxy(x.sqrt(), x))(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_second_derivatives_follow_the_proxy():
    f = ow.op(lambda x: ow.autograd_proxy(x.sign(), x**3))
    assert torch.func.grad(torch.func.grad(f))(torch.tensor(2.0)).item() == 12


@pytest.mark.parametrize("shape", [(3,), (1, 3), (3, 2), ()])
def test_different_shapes_are_refused_even_if_they_broadcast(shape):
    ow.autograd_proxy(torch.ones(2, 3), torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"same shape.*\[2, 3\]"):
        ow.autograd_proxy(torch.ones(2, 3), torch.ones(shape))
