"""Recurrent layers and the CTC loss. A fall-back to the host is an error in this folder."""

import copy
from dataclasses import astuple

import pytest
import torch
import torch.nn.functional as F
from ocl.networks import assert_near
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

import opwright as ow


def assert_same_on_the_device(layer, run, x):
    found = []
    for module, given in (copy.deepcopy(layer).to("ocl"), x.to("ocl")), (layer.double(), x.double()):
        results = tree_leaves(run(module, given.requires_grad_()))
        total = sum(result.square().sum() for result in results)
        found.append([*results, *torch.autograd.grad(total, [given, *module.parameters()])])
    for ours, exact in zip(*found, strict=True):
        assert_near(ours.detach(), exact.detach(), 1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.RNN, {"batch_first": True}, (2, 5, 3)),
        pytest.param(nn.LSTM, {"proj_size": 2}, (5, 3), marks=pytest.mark.slow),
        pytest.param(nn.RNNCell, {}, (2, 3), marks=pytest.mark.slow),
        pytest.param(nn.GRUCell, {}, (2, 3), marks=pytest.mark.slow),
        pytest.param(nn.LSTMCell, {}, (2, 3), marks=pytest.mark.slow),
    ],
)
def test_a_layer_matches_the_cpu(kind, options, shape):
    assert_same_on_the_device(kind(3, 4, **options), lambda layer, x: layer(x), torch.randn(shape))


@pytest.mark.slow
def test_a_packed_sequence_is_read_in_both_directions():
    def run(layer, x):
        output, last = layer(pack_padded_sequence(x, [2, 5, 1], enforce_sorted=False))
        return pad_packed_sequence(output)[0], last

    assert_same_on_the_device(nn.GRU(3, 4, bidirectional=True), run, torch.randn(5, 3, 3))


def test_a_longer_sequence_launches_and_compiles_no_more():
    layer, counts = nn.GRU(3, 4).to("ocl"), []
    for length in 40, 50:
        x, before = torch.randn(length, 2, 3).to("ocl"), ow.cache_info()
        with torch.inference_mode():
            layer(x)
        counts.append([now - then for now, then in zip(astuple(ow.cache_info()), astuple(before), strict=True)])
    assert counts[1] == [0, 0, counts[0][2]] and counts[0][2] < 10


@pytest.mark.slow
def test_a_layer_runs_under_autocast():
    layer, x = nn.LSTM(3, 4), torch.randn(5, 2, 3)
    expected = layer(x)[0].detach()
    with torch.autocast("ocl"):
        assert_near(layer.to("ocl")(x.to("ocl"))[0].detach(), expected, 0.02)


def test_ctc_loss_takes_lengths_and_targets_in_any_form():
    x, padded = torch.randn(8, 3, 5).log_softmax(-1), torch.tensor([[1, 1, 2], [4, 0, 0], [3, 2, 0]])
    frames, sizes, joined = (8, 5, 7), (3, 1, 2), torch.tensor([1, 1, 2, 4, 3, 2])
    expected = F.ctc_loss(exact := x.double().requires_grad_(), padded, frames, sizes)
    expected.backward()
    for rest in [
        (padded.to("ocl"), frames, sizes),
        (joined, torch.tensor(frames), torch.tensor(sizes)),
        (joined.to("ocl"), torch.tensor(frames).to("ocl"), torch.tensor(sizes).int().to("ocl")),
    ]:
        loss = F.ctc_loss(given := x.to("ocl").requires_grad_(), *rest)
        loss.backward()
        assert_near(loss.detach(), expected.detach(), 1e-5)
        assert_near(given.grad, exact.grad, 1e-4)
    with pytest.raises(RuntimeError, match="input_lengths"):
        F.ctc_loss(x.to("ocl"), padded, (9, 5, 7), sizes)
