"""Activations, normalisation and losses."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from library.comparison import TOLERANCES, assert_matches, launches, quick

import opwright as ow

LAYERS = {
    "cube": (ow.cube, lambda x: x**3, [(5, 37)]),
    "leaky_relu": (ow.leaky_relu, lambda x: F.leaky_relu(x, 0.02), [(5, 37)]),
    "swiglu": (ow.swiglu, lambda a, b: a / (1 + torch.exp(-a)) * b, [(5, 37), (5, 37)]),
    "rms_norm": (ow.rms_norm, lambda x, w: F.rms_norm(x, [37], w, 1e-6), [(5, 37), (37,)]),
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layers_match_pytorch(name, dtype):
    ours, oracle, shapes = LAYERS[name]
    assert_matches(ours, oracle, *(torch.randn(shape).to(dtype) for shape in shapes))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_one_kernel_each_way(name):
    ours, _, shapes = LAYERS[name]
    tensors = [torch.randn(shape).requires_grad_(len(shape) > 1) for shape in shapes]
    forward, y = launches(lambda: ours(*tensors))
    backward, _ = launches(lambda: y.backward(torch.ones_like(y)))
    assert (forward, backward) == (1, 1)


@pytest.mark.parametrize("name", LAYERS)
def test_layers_take_an_empty_batch(name):
    ours, oracle, shapes = LAYERS[name]
    assert_matches(ours, oracle, *(torch.randn((0, 37) if len(shape) > 1 else shape) for shape in shapes))


def test_leaky_relu_has_slope_one_at_zero_and_takes_new_slopes_without_compiling():
    x = torch.tensor([-2.0, 0.0, 3.0], requires_grad=True)
    ow.leaky_relu(x, 0.5).sum().backward()
    assert x.grad.tolist() == [0.5, 1, 1]
    before = ow.cache_info()
    assert ow.leaky_relu(x, alpha=0.25).tolist() == [-0.5, 0, 3]
    assert (ow.cache_info().compiles, ow.cache_info().disk_hits) == (before.compiles, before.disk_hits)


def test_rms_norm_takes_a_strided_gradient():
    x = torch.tensor([[3.0, 4.0]], requires_grad=True)
    ow.rms_norm(x, eps=0.0).backward(torch.tensor([[1.0, 9.0, 0.0, 9.0]])[:, ::2])
    assert x.grad[0].tolist() == pytest.approx([0.181019, -0.135765], abs=1e-6)


def test_rms_norm_leaves_the_gradient_of_a_residual_alone():
    x = torch.tensor([[3.0, 4.0]], requires_grad=True)
    (x + ow.rms_norm(x)).sum().backward()
    assert x.grad[0].tolist() == pytest.approx([1.045255, 0.966059], abs=1e-6)


def test_rms_norm_does_not_overflow_in_float16():
    assert_matches(ow.rms_norm, lambda x: F.rms_norm(x, [2], eps=1e-6), torch.tensor([[300.0, 400.0]]).half())


def compare_cross_entropy(logits, target, **options):
    assert_matches(
        lambda x: ow.cross_entropy(x, target, **options), lambda x: F.cross_entropy(x, target, **options), logits
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "labels"), [((11,), ()), ((9, 11), (9,)), ((2, 11, 3, 5), (2, 3, 5)), ((0, 11), (0,))]
)
def test_cross_entropy_matches_pytorch(shape, labels, reduction):
    target = torch.randint(11, labels)
    target.view(-1)[1::3] = -100
    compare_cross_entropy(torch.randn(shape) * 5, target, reduction=reduction)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_cross_entropy_keeps_the_dtype(dtype):
    compare_cross_entropy(torch.randn(9, 11).to(dtype), torch.randint(11, (9,)))


@quick
@given(st.lists(st.integers(0, 3), min_size=6, max_size=6), st.sampled_from([1.0, 1e4]))
def test_cross_entropy_ignores_a_real_class_at_any_scale(labels, scale):
    compare_cross_entropy(torch.randn(6, 4) * scale, torch.tensor(labels), ignore_index=2)


def test_cross_entropy_of_nothing_but_ignored_targets_is_nan_with_a_zero_gradient():
    compare_cross_entropy(torch.randn(6, 4), torch.full((6,), -100))


def test_cross_entropy_takes_masked_classes():
    logits = torch.tensor([[-math.inf, -math.inf, 0, 0]] * 2)
    compare_cross_entropy(logits, torch.tensor([2, -100]))


def test_cross_entropy_does_not_wrap_the_ignored_index_to_a_byte():
    logits, target = torch.randn(2, 200), torch.tensor([156, 3])  # 156 is -100 modulo 256
    torch.testing.assert_close(ow.cross_entropy(logits, target.byte()), F.cross_entropy(logits, target))


@pytest.mark.parametrize("label", [4, -1])
def test_cross_entropy_refuses_a_class_out_of_range(label):
    with pytest.raises(IndexError):
        ow.cross_entropy(torch.randn(2, 4), torch.tensor([0, label]))


def test_cross_entropy_names_a_bad_argument():
    logits, target = torch.randn(3, 4), torch.tensor([0, 1, 2])
    with pytest.raises(ValueError, match="reduction='avg'"):
        ow.cross_entropy(logits, target, reduction="avg")
    with pytest.raises(ValueError, match=r"\[3, 4\].*\[2\]"):
        ow.cross_entropy(logits, target[:2])
    with pytest.raises(TypeError, match="class indices"):
        ow.cross_entropy(logits, target.float())
