import copy
import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from dynamo.comparison import assert_matches, assert_near, compiled, randn, watched
from torch import nn
from torch.utils.checkpoint import checkpoint

from opwright.dynamo import roles, torch_internals


@pytest.fixture
def blocks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("blocks")


@pytest.mark.thorough
def test_the_back_end_needs_no_import_and_no_compiler():
    program = (
        "import torch; x = torch.randn(9, requires_grad=True); "
        "torch.compile(lambda x: x.sin() * 2, backend='opwright')(x).sum().backward(); "
        "torch.testing.assert_close(x.grad, 2 * x.cos()); "
        "import opwright; assert opwright.cache_info().launches == 2"
    )
    subprocess.run([sys.executable, "-c", f"import os; os.environ['PATH'] = ''; {program}"], check=True)


@pytest.mark.parametrize("key", torch_internals.NAMES)
def test_pytorch_has_the_private_name(key):
    assert torch_internals.private(key) is not None


def test_a_transformer_block_is_all_kernels(blocks):
    assert_matches(blocks.Gpt(32, 2), randn(2, 16, 32))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT", "Llama"])
def test_transformer_blocks_on_every_device(blocks, name, device):
    assert_matches(blocks.BLOCKS[name](32, 2).to(device), randn(2, 16, 32, device=device))


def test_spelled_out_layers_fuse(blocks):
    work = assert_matches(blocks.Llama(32, 2), randn(2, 16, 32))
    assert any({"pow", "mean", "rsqrt", "mul"} <= set(region) for region in work.regions)
    assert any({"masked_fill", "_softmax"} <= set(region) for region in work.regions)


def test_more_layers_need_no_more_kernels():
    def network(depth):
        return nn.Sequential(*(nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 24), nn.Mish()) for _ in range(depth)))

    few, many = (assert_matches(network(depth), randn(10, 24), tolerance=1e-4) for depth in (2, 5))
    assert many.launches > few.launches
    assert many.new_kernels == 0


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network_trains_its_statistics(memory_format):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Linear(32, 5)).to(memory_format=memory_format)
    x = torch.randn(4, 3, 10, 10).to(memory_format=memory_format)
    assert_matches(network, x, left={"convolution", "convolution_backward"})
    assert network[1].num_batches_tracked == 1


def test_a_language_model_s_ends():
    def loss(table, tokens, labels):
        return F.cross_entropy(F.embedding(tokens, table).tanh() @ table.T, labels, ignore_index=3)

    assert_matches(loss, randn(20, 8), torch.randint(20, (30,)), torch.randint(20, (30,)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_product_takes_its_activation_with_it(dynamic):
    def layer(x, w, gain):
        y = F.linear(x, w) * gain
        return y * y.sigmoid()

    with torch.no_grad():
        work = assert_matches(layer, randn(3, 40, 24), randn(32, 24), randn(32), dynamic=dynamic)
    assert work.launches == 1


def test_thin_products_fuse_with_their_operands():
    def correlation(a, b):
        return torch.einsum("bct,bctw->bwt", a, b.unfold(2, 9, 1))

    assert assert_matches(correlation, randn(2, 6, 20, grad=False), randn(2, 6, 28, grad=False)).launches == 1


def test_what_the_table_lacks_is_left_to_pytorch():
    def spectrum(x):
        return torch.fft.rfft(x.sin() * 2).abs().square().mean(-1) + x.amax(-1)

    work = assert_matches(spectrum, randn(4, 16, grad=False), left={"_fft_r2c", "abs"})
    assert len(work.regions) == 2


def test_an_operator_that_a_user_has_replaced_is_called(monkeypatch):
    monkeypatch.setattr(roles, "REPLACED", {(torch.ops.aten.sin.default, "cpu")})
    assert_matches(lambda x: (x + 1).sin() * 2, randn(3), left={"sin"})


def test_a_graph_break_gives_two_graphs():
    def stepped(x):
        y = x.exp()
        return y * 2 if y.sum().item() > 0 else y

    assert_matches(stepped, randn(5), fullgraph=False)


def test_activation_checkpointing():
    def network(x, w):
        return checkpoint(lambda x: (x @ w).sigmoid() @ w, x, use_reentrant=False).sin()

    assert_matches(network, randn(6, 8), randn(8, 8))


def test_autocast_gives_pytorch_s_dtypes():
    network, x = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16)), randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = compiled(network)(x), network(x)
    assert got.dtype == wanted.dtype
    assert_near(got, wanted, 0.03)
    assert_near(*(torch.autograd.grad(y[:, 0].sum(), x) for y in (got, wanted)), 0.03)


def test_an_index_out_of_range_raises():
    lookup = compiled(lambda table, index: table[index] * 2)
    assert lookup(torch.ones(4), torch.tensor([3, -4])).tolist() == [2, 2]
    with pytest.raises(IndexError):
        lookup(torch.ones(4), torch.tensor([3, 4]))


def test_modes_are_accepted_and_options_refused():
    assert_matches(torch.cos, randn(3), mode="reduce-overhead")
    with pytest.raises(Exception, match="has no options"):
        compiled(torch.cos, options={"epilogue_fusion": True})(torch.ones(3))


def test_the_eager_switch_runs_no_kernels(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_EAGER", "1")
    assert assert_matches(lambda x: x.sin() + 1, randn(3)).launches == 0


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, 0.1, foreach=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 0.1, centered=True, foreach=True),
    "Adam with a tensor rate": lambda p: torch.optim.Adam(p, torch.tensor(0.1), amsgrad=True, foreach=False),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_steps_each_parameter_in_one_pass(name, device):
    if device != "cpu" and name != "AdamW":
        pytest.skip("one optimizer is enough for a slow driver")
    ours = nn.ParameterList(torch.randn(shape) for shape in [(6, 7), (7,), (9, 8)])
    theirs = copy.deepcopy(ours).double()
    steps = compiled(OPTIMIZERS[name](ours.to(device)).step, fullgraph=False), OPTIMIZERS[name](theirs).step
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            b.grad = torch.randn(b.shape).double()
            a.grad = b.grad.to(a)
        with watched() as work:
            for step in steps:
                step()
        assert not work.left
        assert_near(list(ours), list(theirs))
    assert len(ours) <= work.launches <= 2 * len(ours)  # the second kernel counts the step


def test_clipping_gradients_does_not_tie_the_parameters_together():
    def clip(gradients):
        total = torch.stack(torch._foreach_norm(gradients)).norm()
        torch._foreach_mul_(gradients, (1 / total).clamp(max=1))

    work = assert_matches(clip, [randn(5 + n, grad=False) for n in range(12)])
    assert max(map(len, work.regions)) < 8
