import pytest
import torch
import torch.nn.functional as F
from dynamo.comparison import assert_matches, compiled, randn, watched
from oracle import formula, table
from torch import nn


def test_new_sizes_compile_nothing(device):
    network = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.SiLU()).to(device)
    fast = compiled(network, dynamic=True)
    assert_matches(network, randn(5, 20, 32, device=device), fast=fast)
    for batch, tokens in [(6, 19), (5, 23), (5, 20)]:
        work = assert_matches(network, randn(batch, tokens, 32, device=device), fast=fast)
        assert work.launches and not work.regions and not work.new_kernels


FORMULAS = table("""
x.reshape(-1).view(2, -1).sum(0) / x.shape[0] ~ x * x.shape[1] ** -0.5 + torch.arange(x.shape[1])
torch.cat([x, y]).softmax(0)[1:] ~ x[:, : x.shape[1] // 2] * y[:, x.shape[1] // 2 :] - (3 - x.shape[0])
F.pad(x, (1, x.shape[0])).T.contiguous() ~ (x @ y.T).tril().mean() ~ sum(part.sin() for part in x.chunk(2, 1))
""")


@pytest.mark.parametrize("text", FORMULAS)
def test_sizes_may_be_used_as_numbers(text):
    body = formula(text)
    fast = compiled(body, dynamic=True)
    for shape in [(5, 8), (2, 12), (7, 6)]:
        assert_matches(body, randn(*shape), randn(*shape), fast=fast)


def test_ints_and_floats_may_change_between_calls():
    def affine(x, shift, gain):
        return (x + shift) * gain + x / gain

    fast, x = compiled(affine, dynamic=True), randn(9)
    works = [assert_matches(affine, x, shift, gain, fast=fast) for shift, gain in [(5, 0.5), (-7, 2.5), (2**40, 0.1)]]
    assert not works[-1].regions and not works[-1].new_kernels


def test_attention_over_any_length():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True).transpose(1, 2).flatten(2)

    fast = compiled(attend, dynamic=True)
    for length in (17, 22):
        assert_matches(attend, randn(2, 3, length, 8), randn(2, 3, length, 8), fast=fast)


def test_sizes_that_depend_on_data_are_left_to_pytorch():
    def positives(x):
        return (x * 2)[x > 0].sum() + x.cos()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(positives)
        for x in (torch.randn(7), -torch.ones(7)):
            torch.testing.assert_close(fast(x), positives(x))


@pytest.mark.parametrize("first", [5, -(2**63)])
def test_an_integer_argument_may_be_any_int64(device, first):
    def body(x, n):
        return x.masked_fill(x > 1, n), x + n, x.float().masked_fill(x > 1, n), x < n, (x[:, None] * x).tril(n)

    fast, x = compiled(body, dynamic=first != 5 or None), torch.arange(4)
    for n in (first, 7, -(2**63), 2**63 - 1, 1 - 2**63, 2**32 + 1, -(2**31), 0, 1, -1):
        with watched() as work:
            got = fast(x.to(device), n)
        torch.testing.assert_close([t.cpu() for t in got], list(body(x, n)), rtol=0, atol=0)
        assert work.launches and not work.left


def test_a_fill_value_that_the_dtype_cannot_hold_is_refused_at_any_call(device):
    fast, x = compiled(lambda x, n: x.masked_fill(x > 1, n), dynamic=True), torch.arange(4).to(device, torch.int8)
    assert fast(x, 5).tolist() == [0, 1, 5, 5]
    with pytest.raises(RuntimeError, match="without overflow"):
        fast(x, 300)


def test_a_multiplier_may_be_any_uint64(device):
    fast, x = compiled(lambda x, n: x * n), torch.arange(4)
    for n in (0x9E3779B97F4A7C15, 5, 2**63):
        assert torch.equal(fast(x.to(device), n).cpu(), x * n)
