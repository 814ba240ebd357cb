"""A body that writes to its arguments leaves in them what PyTorch would, and has the same gradients."""

import copy

import pytest
import torch
from oracle import formula, table
from torch import nn

import opwright as ow
from opwright.compiler import kernels
from opwright.ops import eager

WHOLE = table("""
    x.mul_(2).add_(y); None ~ x += y; y *= x; x + y ~ z = x * y; x.zero_(); z ~ x.copy_(x.flip(0)); y.sum()
    z = x.clone(); x.copy_(y); y.copy_(z); None ~ x.sub_(x.mean(0)); x.exp() ~ x.T.mul_(y.T); x.sum(1)
    x.copy_(x.softmax(-1)); None ~ x.copy_(x @ y.T @ y / 8); None ~ x[x > 0] = 0; x * y ~ F.relu(x, inplace=True)
    x.data.mul_(2); x * y ~ x.detach().add_(y.detach()); x * y ~ x.data -= y.data; x * y ~ x.copy_(x.cumsum(1))
    x[0] = 1; x.mul_(y); x[1] += 2; None ~ x[::2] = y[::2]; x[1::2] *= 3; None ~ torch._foreach_mul_([x, y], 2); x + y
""")
PARTS = table("""
    x[2] = y[0]; None ~ x[:, 1:3] += y[:, :2]; x * y ~ x[i] = y[:3]; x.sum(0) ~ x[:, i] = 2; None
    x[i, i] = y[0, :3]; x
    x.index_copy_(1, i, y[:, :3]); (x @ y.T).softmax(-1) ~ x.index_add_(0, j, y[:4]); x[i] ~ x[i] -= y[:3] * x[i]; None
    z = x[1].clone(); x[1] = y[0]; z + x[1] + x[2] ~ z = x.sum(); x[i] = 0; x * z ~ z = x.clone(); x[0] = 0; z * x
    a, b = x[0].clone(), y[1].clone(); x[0] = b; y[1] = a; None ~ x[0] = x[1]; x[1] = x[2]; x[2] = x[0] + 1; x.sum(1)
    x[3][i] = y[0, :3]; x[3].exp() ~ x.diagonal().mul_(y.diagonal()); None ~ x.T[1, 2:5] = 3; x.T[2].zero_(); x.amax()
    x.index_fill_(0, j, 2); None ~ x.scatter_(0, i[None], y[:1, :3]); x * 2
    x.scatter_add_(1, j[None], y[:1, :4]); None
    x.index_put_((j,), y[:4], accumulate=True); None ~ x.index_reduce_(0, j, y[:4], 'amax'); None ~ x[:0] = 1; None
    z = x[i]; x[i] = 0; z + x[j[:3]] ~ z = x @ y.T; x[i] = y[:3]; z.sum(1) + x[:, 0]
    x[0] = 1; z = x * 2; x[1] = 5; z + x
    x.index_add_(1, i[:1].expand(3), y[:, :3]); None ~ x.index_add_(0, torch.arange(4) // 3, y[:4]); None
    x[1:] += x[:-1].clone(); None ~ x[:8, ::3].mul_(2); None ~ x[1:, 1:] *= y[1:, 1:] - x[1:, 1:]; x
    x.fill_diagonal_(1); None ~ x[i[:1].expand(4)] = 1.5; None ~ x[i] = y[:3]; F.conv2d(x[None], y[None, None, :3, :3])
""")
_LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "transposed": lambda t: t.T.clone(memory_format=torch.contiguous_format).T,
    "with gaps": lambda t: t.new_zeros(len(t) + 1, 2 * t.shape[1])[1:, ::2].copy_(t),
}


def outcome(function, x, y, device="cpu", layout=torch.clone, order=0):
    """The result, what is left in the arguments, and derivatives of all those."""
    leaves = [t.detach().to(device).requires_grad_(order > 0) for t in (x, y)]
    given = [layout(leaf) for leaf in leaves]
    # Saved copies let PyTorch differentiate a body that overwrites what it has saved, as an op can.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        result = function(*given, torch.tensor([5, 0, 2], device=device), torch.tensor([3, 1, 3, 4], device=device))
    found = last = [*given, *([] if result is None else [result])]
    for step in range(order):
        loss = sum((t * t).mul(torch.arange(t.numel()).view(t.shape).to(t).cos()).sum() for t in last)
        last = torch.autograd.grad(loss, leaves, create_graph=step + 1 < order, materialize_grads=True)
        found = [*found, *last]
    return [tensor.detach().cpu() for tensor in found]


def assert_updates_conform(text, device, dtype=torch.float32, tolerance=2e-5, **options):
    body, (x, y) = formula(text, "x, y, i, j"), torch.randn(2, 9, 20).to(dtype)
    launches = ow.cache_info().launches
    got = outcome(ow.op(body), x, y, device, **options)
    assert ow.cache_info().launches > launches or ":0]" in text
    for ours, exact in zip(got, outcome(body, x.double(), y.double(), **options), strict=True):
        assert ours.dtype is dtype
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance * (1 + exact.abs().max().item()))


@pytest.mark.parametrize("text", WHOLE + PARTS)
def test_arguments_and_results_match_eager(text, device):
    assert_updates_conform(text, device)


@pytest.mark.parametrize("text", (WHOLE + PARTS)[::5])
def test_gradients_match_eager(text, device):
    assert_updates_conform(text, device, layout=_LAYOUTS["with gaps"], order=1)


@pytest.mark.thorough
@pytest.mark.parametrize("text", WHOLE + PARTS)
def test_other_layouts_dtypes_and_second_derivatives(text, device):
    assert_updates_conform(text, device, layout=_LAYOUTS["transposed"], order=2, tolerance=1e-4)
    assert_updates_conform(text, device, torch.bfloat16, 2e-2, layout=_LAYOUTS["with gaps"], order=1)


def test_a_loop_over_time_reads_and_leaves_its_state_in_place(device):
    def body(state, history, xs, index):
        xs[2] = state
        last, ys = ow.scan(lambda h, x: (h / 2 + x, h.tanh()), state, xs)
        state.copy_(last)
        history[index] = ys

    given = [torch.randn(20), torch.randn(40, 20), torch.randn(9, 20), torch.randperm(40)[:9]]
    moved = [tensor.to(device, copy=True) for tensor in given]
    ow.op(body)(*moved)
    with eager.forced():
        body(*given)
    torch.testing.assert_close([tensor.cpu() for tensor in moved], given)


def test_the_last_write_to_a_repeated_index_wins(device):
    table, index = torch.zeros(50, 33, device=device), torch.randint(50, (400,))
    rows = torch.arange(400.0)[:, None].expand(400, 33)
    ow.op(lambda table, index, rows: table.index_copy_(0, index, rows))(table, index.to(device), rows.to(device))
    last = torch.zeros(50).scatter_reduce(0, index, rows[:, 0], "amax")
    assert torch.equal(table.cpu(), last[:, None].expand(50, 33))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float16, torch.float64])
def test_every_kind_of_dtype_is_written(dtype, device):
    def body(x, y, index):
        x[index] = y[:2]
        x[:, 1] = 1
        y[3:] = y[:-3].clone()

    x, y, index = (
        (torch.rand(9, 19) * 4).floor().to(dtype),
        (torch.rand(9, 19) * 4).floor().to(dtype),
        torch.tensor([7, 2]),
    )
    moved = [t.to(device, copy=True) for t in (x, y, index)]
    ow.op(body)(*moved), body(x, y, index)
    assert torch.equal(moved[0].cpu(), x) and torch.equal(moved[1].cpu(), y)


@pytest.mark.parametrize(
    "make",
    [lambda: nn.BatchNorm2d(5, momentum=0.3), lambda: nn.InstanceNorm2d(5, affine=True, track_running_stats=True)],
)
def test_a_layer_keeps_its_running_statistics(make, device):
    plain = make().double()
    layer = copy.deepcopy(plain).float().to(device)
    fused = ow.op(lambda x: layer(x).relu())
    for is_training in (True, True, False, True):
        x = torch.randn(4, 5, 3, 7) + 2
        layer.train(is_training), plain.train(is_training)
        got, wanted = fused(x.to(device)), plain(x.double()).relu()
        got.square().sum().backward(), wanted.square().sum().backward()
        torch.testing.assert_close(got.cpu(), wanted.float())
    for ours, exact in zip([*layer.buffers(), layer.weight.grad], [*plain.buffers(), plain.weight.grad], strict=True):
        assert not ours.requires_grad
        torch.testing.assert_close(ours.cpu(), exact, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_a_count_on_the_host_is_updated_beside_tensors_on_a_device(device):
    step, x = torch.tensor(0.0), torch.zeros(5, device=device)
    advance = ow.op(lambda step, x: x.add_(step.add_(1)))
    for _ in range(3):
        assert advance(step, x) is x
    assert step.item() == 3 and x.tolist() == [6] * 5


def test_a_list_of_tensors_is_lowered_once(device, monkeypatch):
    @ow.op
    def sgd(weights, gradients, velocities, rates):
        torch._foreach_mul_(velocities, 0.9)
        torch._foreach_add_(velocities, gradients)
        for weight, velocity, rate in zip(weights, velocities, rates, strict=True):
            weight.sub_(velocity, alpha=rate)

    lowered = []
    monkeypatch.setattr(kernels, "lower", lambda *given, lower=kernels.lower: lowered.append(1) or lower(*given))
    lists = [[torch.randn(40 + n, 7) for n in range(12)] for _ in range(3)]
    moved, rates = [[t.to(device, copy=True) for t in tensors] for tensors in lists], [n / 10 for n in range(12)]
    sgd(*moved, rates)
    assert len(lowered) <= 3
    sgd.reference(*lists, rates)
    torch.testing.assert_close([[t.cpu() for t in tensors] for tensors in moved], lists)


@pytest.mark.parametrize(
    "text",
    table("""
        torch._foreach_norm([x, y]) ~ torch._foreach_addcdiv([x], [y], [y * y + 1], [0.5])
        torch._foreach_pow(2, [x, y])
        torch._foreach_maximum([x, y], 0.5) ~ torch._foreach_lerp([x], [y], 0.25)
        torch._foreach_add([x], [y], alpha=2)
    """),
)
def test_operators_on_lists(text):
    body, (x, y) = formula(text), torch.randn(2, 7)
    torch.testing.assert_close(ow.op(body)(x, y), body(x, y))
