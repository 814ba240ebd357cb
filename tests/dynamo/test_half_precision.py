"""A value has the same bits whether it is fused, saved, written or computed again."""

import pytest
import torch
import torch.nn.functional as F
from dynamo.comparison import assert_near, compiled, watched
from oracle import formula, table
from torch.utils.checkpoint import checkpoint

import opwright as ow

HALVES = [torch.bfloat16, torch.float16]
WAYS = {"compiled": compiled, "op": ow.op, "compiled op": lambda f: compiled(ow.op(f)), "eager": lambda f: f}


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_of_a_maximum_finds_it_again(device, way):
    x = torch.tensor([[1.1, 3.3]]).to(device, torch.bfloat16).requires_grad_()
    k = torch.tensor([1.3, 1.7]).to(device, torch.bfloat16).requires_grad_()  # so the product is computed again
    WAYS[way](lambda x, k: (x * k).amax(-1))(x, k).sum().backward()
    assert x.grad.tolist() == [[0, 1.703125]]


@pytest.mark.parametrize("way", ["compiled", "op"])
def test_max_pooling_after_a_layer_under_autocast(device, way):
    def pooled(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias)).amax(1)

    def weight_gradient(function, device):
        leaves = [t.detach().to(device).requires_grad_() for t in tensors]
        with torch.autocast(device, torch.bfloat16):
            function(*leaves).sum().backward()
        return leaves[1].grad

    tensors = torch.randn(2, 3, 8), torch.randn(4, 8), torch.randn(4) + 3
    assert_near(weight_gradient(WAYS[way](pooled), device), weight_gradient(pooled, "cpu"), 0.02)


def test_compensated_summation_sees_what_memory_holds(device):
    def step(w, c, u):
        c.add_(u)
        old = w.clone()
        w.add_(c)
        c.add_(old - w)

    w, c, u = (torch.full((4,), value).to(device, torch.bfloat16) for value in (1, 0, 2**-10))
    fast = compiled(step)
    with watched() as work:
        for _ in range(1024):
            fast(w, c, u)
    assert w.tolist() == [2] * 4
    assert work.launches == 1024


ROUNDED_EACH_STEP = table("""
(x + y) - x ~ x * y == (x * y).amax(0) ~ (x * y).float() ~ (x * y * 300).floor() ~ (x * y * 300).long()
(x * 0.01 + 1).argmax(0) ~ torch.where(x * y > 0.25, x, y) ~ (x * 1e-6 * y).bool() ~ (x * 60000 * 4).isinf()
""")


@pytest.mark.parametrize("dtype", HALVES)
def test_each_step_rounds_as_in_eager_pytorch(device, dtype):
    bodies = list(map(formula, ROUNDED_EACH_STEP))
    x, y = torch.randn(2, 8, 32).to(dtype)
    results = compiled(lambda x, y: [body(x, y) for body in bodies])(x.to(device), y.to(device))
    for text, body, got in zip(ROUNDED_EACH_STEP, bodies, results, strict=True):
        assert torch.equal(got.cpu(), body(x, y)), text


def test_an_op_after_a_product_finds_its_maximum_again(device):
    largest = ow.op(lambda a: a.sum(-1).amax(-1))
    x, k = (torch.randn(16, 8, 3).to(device).requires_grad_() for _ in "xk")
    got = torch.autograd.grad(compiled(lambda x, k: largest(x * k))(x, k).sum(), x)[0]
    assert_near(got, torch.autograd.grad(largest.reference(x * k).sum(), x)[0].cpu())


@pytest.mark.parametrize("text", ["(x * y).sum(0)", "(x * y).sum(-1)", "(x * y).softmax(-1)", "x.cumsum(0) @ y.mT"])
def test_a_maximum_is_found_again_in_a_checkpointed_sum(device, text):
    def pooled(x, y):
        return checkpoint(body, x, y, use_reentrant=False).amax(-1)

    body, tensors = formula(text), torch.randn(2, 3, 5, 67)
    x, y = (t.to(device).requires_grad_() for t in tensors)
    wide = [t.double().requires_grad_() for t in tensors]
    got = torch.autograd.grad(compiled(pooled)(x, y).sum(), (x, y))
    assert_near(got, torch.autograd.grad(pooled(*wide).sum(), wide))


def test_an_op_can_ask_for_a_step_to_be_rounded(device):
    lost = ow.op(lambda w, u: w + u - (w + u).float().to(w.dtype))
    assert lost(*(torch.full((4,), value).to(device, torch.bfloat16) for value in (1, 2**-10))).tolist() == [2**-10] * 4
