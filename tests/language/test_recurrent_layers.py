import copy

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_conforms
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import opwright as ow

thorough = pytest.mark.thorough


def results_and_gradients(function, module, args):
    args = tree_map(lambda x: x.detach().to(next(module.parameters()).dtype).requires_grad_(), args)
    results = tree_leaves(function(*args))
    total = sum((result * torch.arange(result.shape[-1]).cos()).sum() for result in results)
    return [x.float() for x in (*results, *torch.autograd.grad(total, [*tree_leaves(args), *module.parameters()]))]


def assert_same_in_a_body(module, *args, call=lambda module, *args: module(*args)):
    exact = copy.deepcopy(module).double()
    found = results_and_gradients(ow.op(lambda *args: call(module, *args)), module, args)
    assert_close(found, results_and_gradients(lambda *args: call(exact, *args), exact, args), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "options", "shape", "state"),
    [
        (nn.RNN, {"nonlinearity": "relu", "bias": False}, (5, 2, 3), None),
        pytest.param(nn.GRU, {"batch_first": True}, (2, 5, 3), [(1, 2, 4)], marks=thorough),
        (nn.LSTM, {"proj_size": 2}, (5, 3), [(1, 2), (1, 4)]),
        pytest.param(nn.RNN, {"num_layers": 2, "bidirectional": True}, (5, 2, 3), [(4, 2, 4)], marks=thorough),
        pytest.param(nn.GRU, {"num_layers": 2, "bias": False}, (1, 2, 3), None, marks=thorough),
        pytest.param(nn.LSTM, {"num_layers": 2, "bidirectional": True}, (4, 3, 3), None, marks=thorough),
        pytest.param(nn.LSTM, {"bidirectional": True, "proj_size": 3, "bias": False}, (4, 1, 3), None, marks=thorough),
        pytest.param(nn.RNNCell, {}, (2, 3), [(2, 4)], marks=thorough),
        (nn.RNNCell, {"nonlinearity": "relu", "bias": False}, (3,), None),
        (nn.GRUCell, {}, (2, 3), [(2, 4)]),
        pytest.param(nn.LSTMCell, {}, (2, 3), [(2, 4), (2, 4)], marks=thorough),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_is_pytorchs(kind, options, shape, state):
    state = state and (torch.randn(state[0]) if len(state) == 1 else tuple(map(torch.randn, state)))
    assert_same_in_a_body(kind(3, 4, **options), torch.randn(shape), *[state] * (state is not None))


@thorough
def test_a_layer_follows_its_parameters_and_serves_any_length():
    layer = nn.GRU(3, 4)
    body = ow.op(lambda x: layer(x)[0])
    for length in 40, 41, 45:
        with torch.no_grad():
            layer.weight_hh_l0 = nn.Parameter(layer.weight_hh_l0 * 0.5)
            layer.bias_ih_l0 += 1
            assert_close(body(x := torch.randn(length, 2, 3)), layer(x)[0])
        if length == 40:
            before = ow.cache_info().compiles
    assert ow.cache_info().compiles == before


@thorough
def test_dropout_comes_between_layers_and_only_in_training():
    layer = nn.RNN(8, 8, 2, nonlinearity="relu", bias=False, dropout=0.25)
    for name, weight in layer.named_parameters():
        weight.data = torch.eye(8) * ("ih" in name)
    body, x = ow.op(lambda x: layer(x)[0]), torch.ones(50, 10, 8)
    with torch.no_grad():
        assert_close(body(x).unique(), torch.tensor([0, 4 / 3]))
        assert abs(body(x).mean() - 1) < 0.05
        layer.eval()
        assert torch.equal(body(x), x)


@thorough
def test_check_widens_a_layers_weights():
    ow.check(ow.op(nn.RNN(3, 4, nonlinearity="relu", bias=False)), torch.randn(5, 2, 3))


@thorough
def test_a_layer_runs_under_autocast():
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    with torch.no_grad():
        expected = layer(x)
        with torch.autocast("cpu"):
            assert_close(ow.op(layer)(x), expected, rtol=0.03, atol=0.01)


@thorough
def test_packed_rows_are_taken_by_atens_function():
    packed = pack_sequence([torch.randn(length, 3) for length in (5, 3, 3, 1)])

    def call(layer, data, start):
        return torch.gru(data, packed.batch_sizes, start, list(layer.parameters()), True, 1, 0.0, True, True)

    assert_same_in_a_body(nn.GRU(3, 4, bidirectional=True), packed.data, torch.randn(2, 4, 4), call=call)


def test_what_a_layer_cannot_take_is_refused():
    layer, cell, x = nn.GRU(3, 4), nn.GRUCell(3, 4), torch.randn(5, 2, 3)
    with pytest.raises(ow.TraceError, match="packed sequence"):
        ow.op(lambda x, lengths: layer(pack_padded_sequence(x, lengths)))(x, torch.tensor([5, 2]))
    with pytest.raises(ow.TraceError, match="packed sequence"):
        ow.op(layer)(pack_padded_sequence(x, [5, 2]))
    with pytest.raises(RuntimeError, match="larger than 0"):
        ow.op(layer)(x[:0])
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        ow.op(cell)(x[0], torch.zeros(1, 4))


TARGETS = torch.tensor([[1, 1, 2, 3], [2, 4, -1, 99], [0, 0, 0, 0], [3, 3, 3, 3]])
JOINED = torch.tensor([1, 1, 2, 3, 2, 4, 3, 3, 3, 3], dtype=torch.int32)
FRAMES, SIZES = (8, 5, 3, 7), (4, 2, 0, 4)


@pytest.mark.parametrize(
    ("targets", "frames", "sizes", "options"),
    [
        (TARGETS, torch.tensor(FRAMES), torch.tensor(SIZES), {}),
        pytest.param(JOINED, FRAMES, SIZES, {"reduction": "sum"}, marks=thorough),
        pytest.param(
            JOINED,
            torch.tensor([8, 1, 0, 6]),
            torch.tensor(SIZES).int(),
            {"reduction": "none", "zero_infinity": True},
            marks=thorough,
        ),
        pytest.param(TARGETS[:, :2] % 4, [8, 8, 2, 3], [2, 2, 1, 2], {"blank": 4}, marks=thorough),
        pytest.param(TARGETS[:, :0], FRAMES, [0] * 4, {}, marks=thorough),
    ],
)
def test_ctc_loss_and_its_gradient_are_pytorchs(targets, frames, sizes, options):
    assert_conforms(lambda x: F.ctc_loss(x, targets, frames, sizes, **options), torch.randn(8, 4, 5).log_softmax(-1))


@thorough
def test_ctc_loss_of_one_sequence():
    loss = nn.CTCLoss(reduction="none")
    assert_conforms(
        lambda x: loss(x.log_softmax(-1), TARGETS[0], torch.tensor(7), torch.tensor(3 + 1)), torch.randn(8, 5)
    )


@thorough
def test_ctc_loss_is_infinite_without_a_path_and_ignores_what_follows_the_input():
    x = torch.randn(8, 4, 5).log_softmax(-1)
    x[5:, 1] = torch.nan
    arguments = x.requires_grad_(), TARGETS, torch.tensor([4, 5, 0, 7]), torch.tensor(SIZES)
    found, expected = (loss(*arguments, reduction="none") for loss in (ow.op(F.ctc_loss), F.ctc_loss))
    assert found[0] == torch.inf
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(losses[1], x)[0][:, 1:] for losses in (found, expected)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("targets", "frames", "sizes", "error"),
    [
        (TARGETS, (9, 5, 3, 7), SIZES, RuntimeError),
        (TARGETS, FRAMES, (5, 2, 0, 4), RuntimeError),
        (TARGETS, FRAMES[:3], SIZES, RuntimeError),
        (JOINED[1:], FRAMES, SIZES, RuntimeError),
        (TARGETS, torch.tensor(FRAMES).float(), torch.tensor(SIZES), RuntimeError),
        pytest.param(TARGETS, torch.tensor([9, 5, 3, 7]), torch.tensor(SIZES), IndexError, marks=thorough),
        (TARGETS, torch.tensor(FRAMES), torch.tensor([4, 2, -1, 4]), IndexError),
        (TARGETS, torch.tensor(FRAMES), torch.tensor([4, 4, 0, 4]), IndexError),
        pytest.param(JOINED, torch.tensor(FRAMES), torch.tensor([4, 2, 0, 3]), IndexError, marks=thorough),
    ],
)
def test_ctc_loss_refuses_lengths_that_do_not_fit(targets, frames, sizes, error):
    with pytest.raises(error):
        ow.op(F.ctc_loss)(torch.randn(8, 4, 5), targets, frames, sizes)


def test_pytorchs_scan_is_a_loop():
    def step(w, h, x):
        return {"h": (h["h"] @ w + x[0]).tanh()}, [h["h"] * x[1]]

    def by_hand(x, h, w):
        carry, ys = {"h": h}, []
        for row in reversed(x.unbind()):
            carry, (y,) = step(w, carry, (row, row.exp()))
            ys.insert(0, y)
        return carry, [torch.stack(ys)]

    def body(x, h, w):
        return scan(lambda h, x: step(w, h, x), {"h": h}, (x, x.exp()), reverse=True)

    assert_conforms(body, torch.randn(5, 2, 3), torch.randn(2, 3), torch.randn(3, 3), reference=by_hand)


@pytest.mark.parametrize(
    ("length", "reverse"), [(1, False), (2, True), (6, False), pytest.param(6, True, marks=thorough)]
)
def test_pytorchs_associative_scan_combines_in_order(length, reverse):
    def compose(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    def body(a, b):
        return associative_scan(compose, (a, b), -1, reverse, combine_mode="generic")

    assert_conforms(body, torch.randn(3, length), torch.randn(3, length))


def test_a_pointwise_associative_scan_needs_no_gpu_in_a_body_and_pytorchs_is_left_as_it_was():
    x = torch.randn(7, 3)
    assert_close(ow.op(lambda x: associative_scan(torch.maximum, x, 0))(x), x.cummax(0).values)
    assert associative_scan.__code__.co_name == "associative_scan"
    assert_close(associative_scan(torch.add, x, 0, combine_mode="generic"), x.cumsum(0))
