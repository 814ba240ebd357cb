"""The overloads that PyTorch's layers reach below autograd, each repeated through the compiler."""

import operator
import random

import pytest
import torch
import torch.nn.functional as F
from aten.shadowing import Shadowing, compiled, differences
from oracle import formula, table

import opwright as ow
from opwright.trace.aten import is_lowered, lowered_overloads

aten = torch.ops.aten

LAYERS = table("""
    F.layer_norm(x, [6, 5], y[0, 0], y[0, 1]) ~ F.layer_norm(x, [5]) ~ F.group_norm(x, 2, y[0, :, 0, 0], y[1, :, 0, 0])
    F.batch_norm(x, None, None, y[0, :, 0, 0], y[1, :, 0, 0], True) ~ F.group_norm(x[:, :, 0, 0], 1)
    F.batch_norm(x, torch.arange(4.0), torch.arange(1.0, 5), y[0, :, 0, 0]) ~ torch._weight_norm(x, y[:, :1, :1, :1])
    x.softmax(1) ~ x.log_softmax(-1) ~ F.cross_entropy(x, torch.arange(60).view(2, 6, 5) % 4, ignore_index=2)
    F.nll_loss(x[0, 0], torch.arange(6) % 5, torch.arange(5.0), reduction="none") ~ F.smooth_l1_loss(x, y)
    F.gelu(x, approximate="tanh") + F.silu(y) ~ F.elu_(x * 2, 0.5) ~ F.logsigmoid(x) ~ F.prelu(x, y[0, :, 0, 0])
    F.max_pool2d(x, 3, 2, 1) ~ F.max_pool2d(x, 2, 1, 1, 2, True) ~ F.avg_pool2d(x, 3, 2, 1, True, False)
    F.adaptive_avg_pool2d(x, (4, 3)) ~ F.adaptive_max_pool2d(x, 4)
    F.max_unpool2d(*F.max_pool2d(x[..., :4], 2, return_indices=True), 2) ~ F.max_pool2d(x - math.inf, 3, 2, 1).exp()
    F.interpolate(x, scale_factor=1.7) ~ F.interpolate(x, (9, 3), mode="bilinear", align_corners=True)
    F.interpolate(x, (9, 3), mode="bicubic") ~ F.interpolate(x, (2, 7), mode="bicubic", antialias=True)
    F.grid_sample(x, y[..., :2], padding_mode="reflection", align_corners=False) ~ F.pad(x, [2, 1, 0, 3], "reflect")
    F.embedding(torch.tensor([[1, 3, 1], [0, 1, 3]]), x[0, 0], padding_idx=0, scale_grad_by_freq=True)
    x[:, [2, 0, 2], :, [1, 1, 4]] ~ x[:, 1:, ::2].unfold(3, 2, 1) ~ torch.cdist(x, y, 3) ~ F.pdist(x[0, 0])
    F.scaled_dot_product_attention(x, y[:, :2], y[:, 2:], is_causal=True, enable_gqa=True)
""")
ON_EMPTY_BATCHES = table("""
    F.conv2d(x, y, y[0, :, 0, 0], 2, 1) ~ F.conv_transpose2d(x, y, None, 2, groups=2)
    F.layer_norm(x[..., :3], [3], y[0, 0, 0])
    F.group_norm(x, 2, y[0, :, 0, 0]) ~ F.max_pool2d(x, 3, 2, 1) ~ F.adaptive_avg_pool2d(x, 4) ~ x.log_softmax(1)
    F.interpolate(x, (4, 9), mode="bicubic") ~ F.cross_entropy(x, x[:, 0].long()) ~ F.embedding(x.long(), y[0, 0])
""")
NOT_LOWERED = {"empty_strided.default", "new_empty_strided.default"}


def assert_faithful(function, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    with Shadowing() as shadow:
        result = function(*inputs)
        torch.autograd.grad(result, inputs, torch.randn_like(result), allow_unused=True)
    assert not shadow.faults, "\n".join(shadow.faults)
    assert shadow.checked and not shadow.refused
    assert not {name for name in shadow.missing if "_." not in name} - NOT_LOWERED


@pytest.mark.parametrize("text", LAYERS)
def test_layer_and_its_backward(text):
    assert_faithful(formula(text), torch.randn(2, 4, 6, 5), torch.randn(2, 4, 6, 5))


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 200))])
def test_convolution_with_random_settings(seed):
    draw = random.Random(seed).randint
    rank, groups, is_transposed = draw(1, 2), draw(1, 2), seed % 2 == 1
    size, stride, dilation = ([draw(1, most) for _ in range(rank)] for most in (4, 3, 2))
    padding, extra = [draw(0, 2) for _ in size], [draw(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True)]
    x = torch.randn(draw(1, 2), groups * 2, *(draw(7, 9) for _ in size))
    weight = torch.randn(groups * 2, 3, *size) if is_transposed else torch.randn(groups * 3, 2, *size)
    settings = stride, padding, dilation, is_transposed, extra if is_transposed else [0] * rank, groups
    assert_faithful(lambda *given: torch.convolution(*given, *settings), x, weight, torch.randn(groups * 3))


@pytest.mark.parametrize("text", ON_EMPTY_BATCHES)
def test_an_empty_batch(text):
    assert_faithful(formula(text), torch.randn(0, 4, 6, 6), torch.randn(4, 4, 3, 3))


def test_a_gradient_of_the_wrong_shape_is_refused():
    x, weight, settings = torch.randn(2, 3, 8), torch.randn(4, 3, 3), ([1], [0], [1], False, [0], 1, [True] * 3)
    for shape in ((2, 4, 7), (2, 4, 5), (1, 4, 6), (2, 4)):
        with pytest.raises(RuntimeError, match="gradient"):
            compiled(aten.convolution_backward.default)(torch.randn(shape), x, weight, None, *settings)
    with pytest.raises(RuntimeError, match="each pair"):
        compiled(aten._pdist_backward.default)(torch.randn(2), x[0], 2.0, torch.randn(2))


def test_a_wrong_result_is_noticed():
    x = torch.randn(5)
    assert differences(x + 1e-3, x) and differences(x.double(), x) and differences((x, x), (x, None))


def test_batch_norm_returns_the_new_running_statistics():
    x, layer = torch.randn(3, 4, 5) * 2 + 40000, torch.nn.BatchNorm1d(4, momentum=0.3).double()
    state = [tensor.detach().float() for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var)]
    result, _, _, *running = compiled(aten._native_batch_norm_legit_functional.default)(x, *state, True, 0.3, 1e-5)
    torch.testing.assert_close(result, layer(x.double()).float(), atol=5e-3, rtol=0)
    torch.testing.assert_close(running, [layer.running_mean.float(), layer.running_var.float()], atol=1e-3, rtol=1e-5)


def test_lstm_cell_is_pytorchs():
    cell, (x, h, c) = torch.nn.LSTMCell(3, 3), (torch.randn(2, 3, requires_grad=True) for _ in range(3))
    expected, grads = cell(x, (h, c)), [torch.randn(2, 3) for _ in range(2)]
    gates = x @ cell.weight_ih.T, h @ cell.weight_hh.T
    *states, saved = compiled(aten._thnn_fused_lstm_cell.default)(*gates, c, cell.bias_ih, cell.bias_hh)
    for_gates, *rest = compiled(aten._thnn_fused_lstm_cell_backward_impl.default)(*grads, c, states[1], saved, True)
    wanted = torch.autograd.grad(expected, [x, c, cell.bias_ih], grads)
    torch.testing.assert_close([*states, for_gates @ cell.weight_ih, *rest], [*expected, *wanted])


def test_gru_cell_is_pytorchs():
    cell, (x, h) = torch.nn.GRUCell(3, 3), (torch.randn(2, 3, requires_grad=True) for _ in range(2))
    expected, grad = cell(x, h), torch.randn(2, 3)
    gates = x @ cell.weight_ih.T, h @ cell.weight_hh.T
    state, saved = compiled(aten._thnn_fused_gru_cell.default)(*gates, h, cell.bias_ih, cell.bias_hh)
    for_input, for_hidden, direct, *biases = compiled(aten._thnn_fused_gru_cell_backward.default)(grad, saved, True)
    wanted = torch.autograd.grad(expected, [x, h, cell.bias_ih, cell.bias_hh], grad)
    got = [state, for_input @ cell.weight_ih, for_hidden @ cell.weight_hh + direct, *biases]
    torch.testing.assert_close(got, [expected, *wanted])


def test_rms_norm_is_pytorchs():
    x, weight = torch.randn(3, 2, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    expected, grad = F.rms_norm(x, [5], weight, 1e-3), torch.randn(3, 2, 5)
    result, scale = compiled(aten._fused_rms_norm.default)(x, [5], weight, 1e-3)
    gradients = compiled(aten._fused_rms_norm_backward.default)(grad, x, [5], scale, weight, [True, True])
    torch.testing.assert_close([result, *gradients], [expected, *torch.autograd.grad(expected, [x, weight], grad)])


def test_dropout_returns_the_mask_that_it_used():
    x = torch.rand(20000) + 1
    result, mask = compiled(aten.native_dropout.default)(x, 0.25, True)
    torch.testing.assert_close(result, x * mask / 0.75)
    assert mask.float().mean() == pytest.approx(0.75, abs=0.015)


def test_only_functional_overloads_that_reach_a_back_end_are_listed():
    assert {aten.add.Tensor, aten.special_erfcx.default, aten.convolution_backward.default} <= set(lowered_overloads())
    refused = aten.add_.Tensor, aten.add.out, aten.add.int, aten.linear.default, aten.nonzero.default, aten.mm.dtype
    assert not any(map(is_lowered, refused))


@pytest.mark.parametrize(
    "name",
    [
        "_ops.OpOverload",
        "ops.aten.relu.default._schema",
        "_C._dispatch_has_kernel",
        "_C._dispatch_has_kernel_for_dispatch_key",
    ],
)
def test_pytorch_still_has_the_private_name(name):
    assert operator.attrgetter(name)(torch)


def test_arguments_that_cannot_be_compiled_raise_a_trace_error():
    with pytest.raises(ow.TraceError, match="depends on data"):
        compiled(aten.index.Tensor)(torch.randn(3), [torch.ones(3, dtype=torch.bool)])
    with pytest.raises(ow.TraceError, match="leave its arguments alone"):
        statistics = torch.zeros(3), torch.ones(3)
        compiled(aten.native_batch_norm.default)(torch.randn(4, 3), None, None, *statistics, True, 0.1, 1e-5)


def test_an_overload_is_differentiable_inside_an_op():
    def body(x, weight):
        return aten.add.Scalar(aten.native_layer_norm.default(x, [4], weight, None, 1e-5)[0], 1.5, 2)

    ow.check(ow.op(body), torch.randn(3, 4), torch.randn(4))


def test_a_clone_takes_the_memory_format_that_it_is_given():
    x = torch.randn(2, 3, 4, 5)
    copy = compiled(aten.clone.default)(x, memory_format=torch.channels_last)
    assert torch.equal(copy, x) and copy.stride() == (60, 1, 15, 3)
