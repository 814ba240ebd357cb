"""`explain` and `profile`."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opwright as ow
from opwright.cli.peak_memory import peak_bytes
from opwright.ops.reports import peaks
from opwright.plan.memory import MemoryChoice


def meta(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype, device="meta")


def figure(text, before):
    number, prefix = re.search(rf"{before}([\d.]+) ?([kMGT]?)", text).groups()
    return float(number) * 1000 ** " kMGT".index(prefix or " ")


@pytest.fixture
def in_chunks(monkeypatch):
    """Wherever a limit makes them a candidate, whatever they are estimated to cost."""
    cheapest = MemoryChoice.cheapest
    monkeypatch.setattr(
        MemoryChoice, "cheapest", lambda self, found: cheapest(self, [c for c in found if c.rule.in_chunks] or found)
    )


def mlp(x, first, second):
    hidden = x @ first
    active = hidden.tanh()
    return active @ second


def linear_cross_entropy(x, w, target):
    logits = x @ w.T
    return F.cross_entropy(logits, target)


def test_tensors_have_the_names_of_the_bodys_arguments_and_variables():
    text = ow.op(mlp).explain(meta(64, 128), meta(128, 96), meta(96, 80))
    assert "x, first -> hidden" in text and "hidden, the result of a sum, float32[64, 96]" in text
    assert all(f"grad({name})" in text for name in ("x", "first", "second", "hidden", "result"))
    assert "active[i0, i1] = tanh(hidden[i0, i1])" in text
    assert not re.search(r"\b(in|out|tmp|saved|grad)\d", text)


def test_names_follow_helpers_tuples_containers_and_modules():
    def centred(x):
        return x - x.mean(-1, keepdim=True)

    layers = nn.Sequential(nn.Linear(20, 20), nn.Tanh())

    @ow.op
    def f(inputs, *rest):
        x = centred(inputs["x"])
        x = layers(x) * rest[0]
        largest, place = x.max(-1)
        return largest, place

    definition = f.explain({"x": torch.ones(9, 20)}, torch.ones(20)).partition("definition:")[2]
    assert all(name in definition for name in ("inputs['x'][", "rest[0][", "layers[0].weight[", " x[", " x#2["))
    assert definition.endswith("return largest, place")


def test_a_body_without_source_is_named_by_its_lines():
    text = ow.op(eval("lambda x: x / x.sum(-1, keepdim=True)")).explain(meta(30, 200))
    assert "sum at line 1, the result of a sum" in text


@pytest.mark.parametrize("target", ["cpu", "opencl", "cuda"])
def test_names_reach_no_generated_code(target):
    def one(größe):
        peculiar = größe.exp()
        return peculiar / peculiar.sum()

    def other(x):
        y = x.exp()
        return y / y.sum()

    assert "peculiar" in ow.op(one).explain(meta(500))
    assert ow.op(one).source(meta(500), target=target) == ow.op(other).source(meta(500), target=target)


def test_a_product_and_a_convolution_have_their_textbook_counts():
    text = ow.op(lambda a, b: a @ b).explain(meta(100, 200), meta(200, 50)).partition("saved for")[0]
    assert "2 M operations, 140 kB read and written" in text
    text = ow.op(F.conv2d).explain(meta(10, 50, 22, 22), meta(100, 50, 3, 3)).partition("saved for")[0]
    assert "PyTorch's convolution: args[0], args[1] -> result\n       360 M operations, 2.75 MB" in text


def test_a_gather_reads_only_the_rows_that_it_takes():
    text = ow.op(lambda table, rows: table[rows]).explain(meta(10**6, 100), meta(10, dtype=torch.int64))
    assert figure(text, "operations, ") == 4000 + 80 + 4000


def test_a_sum_whose_length_is_read_from_data_has_only_an_upper_bound():
    f = ow.op(lambda x, w, choice: torch.einsum("td,tde->te", x, w[choice]))
    forward, _, backward = f.explain(meta(2048, 128), meta(8, 128, 256), meta(2048, dtype=torch.int64)).partition(
        "saved"
    )
    assert "at most" in backward and "at most" not in forward


def test_a_pairwise_sum_that_is_too_large_to_save_is_said_to_be_recomputed():
    @ow.op
    def f(x, y):
        distances = (x[:, None] - y).square().sum(-1)
        return distances.neg().exp().sum(-1)

    text = f.explain(meta(30000, 8), meta(30000, 8))
    assert re.search(r"distances is computed [23] times: 1 in forward, [12] in backward", text)
    assert "recomputed: nothing" in ow.op(lambda a, b: a @ b).explain(meta(100, 200), meta(200, 50))


@pytest.mark.parametrize("limit", [None, 600_000])
def test_the_kernels_and_the_peak_are_those_of_a_real_step(limit, monkeypatch, in_chunks):
    monkeypatch.setenv("OPWRIGHT_RECYCLE", "0")
    f = ow.op(lambda *args: mlp(*args).square().sum(), memory_limit=limit)
    args = [torch.randn(shape, requires_grad=True) for shape in ((1000, 32), (32, 400), (400, 32))]
    text, before = f.explain(*args), ow.cache_info().launches
    torch.autograd.grad(f(*args), args)
    assert ow.cache_info().launches - before == sum(map(int, re.findall(r"ward: (\d+) kernel", text)))
    predicted = figure(text, "gradients: ") + figure(text, "beyond the gradients: ")
    measured = peak_bytes(lambda: torch.autograd.grad(f(*args), args), torch.device("cpu"))
    assert predicted == pytest.approx(measured, rel=0.01)
    assert ("Loop over 1000 rows" in text) == (limit is not None)


def test_a_loop_shows_its_trips_and_its_body_at_any_size(in_chunks):
    f = ow.op(linear_cross_entropy, memory_limit=1 << 34)
    text = f.explain(meta(10**7, 256), meta(128256, 256), meta(10**7, dtype=torch.int64))
    trips, step = map(int, re.search(r"Loop over 10000000 rows, in (\d+) trips of (\d+)", text).groups())
    assert (trips - 1) * step < 10**7 <= trips * step
    assert f"logits is a temporary float32[{step}, 128256]" in text
    assert re.search(r"\n +\d\.1\. .*x, w -> logits", text)


def test_gradients_that_forward_takes_and_backward_scales_in_place_count_once():
    text = ow.op(linear_cross_entropy).explain(meta(8192, 4096), meta(128256, 4096), meta(8192, dtype=torch.int64))
    assert figure(text, "gradients: ") == pytest.approx((8192 + 128256) * 4096 * 4, rel=0.01)
    assert figure(text, "beyond the gradients: ") < 1e9
    assert "unscaled grad(w)" in text and "grad(w) in place" in text


@pytest.fixture
def quick_peaks(monkeypatch):
    monkeypatch.setattr(peaks, "_SIDES", (64,))
    monkeypatch.setattr(peaks, "_WORKING_SETS", (1 << 16,))
    monkeypatch.setattr(peaks, "_SECONDS", 0.001)
    yield
    peaks._product_rate.cache_clear()
    peaks._stream_rate.cache_clear()


@pytest.mark.parametrize("limit", [None, 600_000])
def test_profile_has_a_timed_row_for_each_step_of_explain(device, limit, in_chunks, quick_peaks):
    f = ow.op(lambda *args: mlp(*args).square().sum(), memory_limit=limit)
    args = [torch.randn(shape).to(device) for shape in ((1000, 32), (32, 400), (400, 32))]
    text, steps = f.profile(*args), r"\n +((?:\d+\.)+ \w+)"
    assert re.findall(steps, text) == re.findall(steps, f.explain(*args))
    rows = text.partition("\n\n")[2].splitlines()[1:]
    assert [row.split()[0] for row in rows if row[0] != " "] == ["forward", "backward"]
    assert all(re.search(r"( +[\d.]+ [um]s){3} +\d+% +(memory|arithmetic)", row) for row in rows)


def test_profile_changes_no_gradient_argument_or_generator(quick_peaks):
    class Noisy(nn.Linear):
        @ow.op
        def forward(self, x):
            return F.dropout(x, 0.5) @ self.weight.T

    layer, x = Noisy(8, 8), torch.randn(5, 8, requires_grad=True)
    before, state = x.detach().clone(), torch.get_rng_state()
    assert "self.weight" in layer.forward.profile(x)
    assert x.grad is None and layer.weight.grad is None
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), state)


def test_profile_takes_empty_tensors_and_ops_without_gradients(quick_peaks):
    assert "backward" not in ow.op(lambda x: x > 0).profile(torch.ones(3))
    assert "forward" in ow.op(lambda x: x * 2).profile(torch.ones(0, 3))


def test_profile_sends_meta_tensors_to_explain():
    with pytest.raises(ow.OpwrightError, match="explain"):
        ow.cube.profile(meta(3))
