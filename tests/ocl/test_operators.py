"""The forms of an operator: functional, in place and `out=`; scalars, generators and the fall-back."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opwright as ow


def agree(function, *tensors, **tolerances):
    """Results, and the arguments afterwards."""
    moved, own = [t.to("ocl") for t in tensors], [t.clone() for t in tensors]
    actual, expected = function(*moved), function(*own)
    assert all(t.device.type == "ocl" for t in ([actual] if isinstance(actual, torch.Tensor) else actual))
    assert_close((actual, moved), (expected, own), check_device=False, equal_nan=True, **tolerances)


def launches_of(function):
    before = ow.cache_info().launches
    function()
    return ow.cache_info().launches - before


def compiles_of(function):
    def built():
        return ow.cache_info().compiles + ow.cache_info().disk_hits

    before = built()
    function()
    return built() - before


def test_each_form_is_one_launch_and_returns_the_right_tensor():
    x, y = torch.randn(1000), torch.randn(1000)
    a, b, out = x.to("ocl"), y.to("ocl"), torch.empty(1000, device="ocl")
    assert launches_of(lambda: (a + b, torch.add(a, b, out=out), a.add_(b))) == 3
    assert_close((out.cpu(), a.cpu()), (x + y, x + y))
    assert a.add_(b) is a
    assert torch.add(a, b, out=out) is out
    assert a._version == 2


def test_out_is_resized_with_a_warning_unless_it_is_empty():
    x, out = torch.ones(1000, device="ocl"), torch.empty(0, device="ocl")
    with warnings.catch_warnings(action="error"):
        assert torch.add(x, x, out=out).tolist() == [2] * 1000
    with pytest.warns(UserWarning, match="resized"):
        assert torch.add(x[:900], x[:900], out=out).shape == (900,)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda x, i: i.add_(x), "can't be cast"),
        (lambda x, i: torch.add(x, x, out=i), "can't be cast"),
        (lambda x, i: x.new_ones(1).add_(x), "doesn't match the broadcast shape"),
        (lambda x, i: x[:1].expand(1000).add_(x), "more than one element"),
        (lambda x, i: x[:1].expand(1000).copy_(x), "more than one element"),
        (lambda x, i: x[1:].add_(x[:-1]), "some elements of the input"),
        (lambda x, i: x[1:].copy_(x[:-1]), "some elements of the input"),
        (lambda x, i: x + x[:7], "must match"),
        (lambda x, i: x.copy_(x.new_ones(7)), "must match"),
        (lambda x, i: torch.cat([x] * 5 + [x[None]]), "must match|same number"),
        (lambda x, i: torch.stack([x] * 5 + [x[:7]]), "equal size"),
    ],
)
@pytest.mark.parametrize("where", ["cpu", "ocl"])
def test_what_pytorch_refuses_is_refused(bad, message, where):
    with pytest.raises(RuntimeError, match=message):
        bad(torch.ones(1000, device=where), torch.ones(1000, dtype=torch.int32, device=where))


def test_arguments_may_share_memory_with_the_target():
    agree(lambda x: x.add_(x), torch.randn(1000))
    agree(lambda x: x[:500].add_(x[500:]), torch.randn(1000))
    agree(lambda x, y: torch.add(x, y, out=y), torch.randn(1000), torch.randn(1000))
    agree(lambda x: x.fill_(x[3]), torch.randn(1000))


@pytest.mark.slow
def test_an_overlap_that_pytorch_cannot_see_reads_the_old_values():
    x = torch.arange(100.0)
    moved = x.to("ocl")
    moved[2::2].add_(moved[:-2:2])
    assert torch.equal(moved[2::2].cpu(), x[2::2] + x[:-2:2])


@pytest.mark.parametrize(
    "mixed",
    [
        lambda x, host: x + host,
        lambda x, host: host.add_(x),
        lambda x, host: host[0, 0].add_(x[0, 0]),
        lambda x, host: x @ host,
        lambda x, host: torch.cat([x] * 5 + [host]),
        lambda x, host: torch.add(x, x, out=host),
        lambda x, host: torch.equal(x, host),
        lambda x, host: torch.linalg.solve_triangular(x, host, upper=True),
    ],
)
def test_mixed_devices_raise(mixed):
    with pytest.raises(RuntimeError, match="same device"):
        mixed(torch.ones(2, 2, device="ocl"), torch.ones(2, 2))


def test_a_0d_cpu_tensor_goes_with_the_device():
    agree(lambda x: x * torch.tensor(3.0), torch.randn(1000))


def test_new_numbers_sizes_and_ranks_compile_nothing():
    def run(n):
        x = torch.randn(n, 100)
        agree(lambda x: x * (n / 7), x)
        agree(lambda x: x.view(n, 10, 10) * n, x)
        agree(lambda i: i + n, x.long())
        agree(lambda x: torch.arange(n, 50 * n, device=x.device), x)

    run(20)
    assert compiles_of(lambda: [run(n) for n in (21, 22, 37)]) == 0


def test_a_function_that_branches_on_a_float_follows_it():
    for exponent in (2.0, 1.7, 2, 2.3, 2.0):
        agree(lambda x, exponent=exponent: x**exponent, torch.rand(1000))
    out = torch.empty(0, device="ocl")
    assert [len(torch.arange(0.0, end, 1.0, out=out.resize_(0))) for end in (30.0, 40.0)] == [30, 40]


@pytest.mark.slow
def test_scalars_keep_their_kind_and_their_digits():
    i = torch.tensor([2**53 + 1, -3, 0])
    for function in (lambda i: i + (2**53 + 1), lambda i: i * -7, lambda i: i * 2.0, lambda i: (i > 0) + 2):
        agree(function, i)
    agree(lambda i: i.int()[1] + 5, i)
    torch.set_default_dtype(torch.float64)
    try:
        agree(lambda i: i * 2.0, i)
    finally:
        torch.set_default_dtype(torch.float32)


def test_many_tensors_are_joined_without_a_kernel():
    parts = [torch.randn(n % 3, 4) for n in range(200)]
    assert launches_of(lambda: agree(lambda *parts: torch.cat(parts), *parts)) == 0
    assert launches_of(lambda: agree(lambda *parts: torch.stack(parts[1::3]), *parts)) == 0


@pytest.mark.slow
def test_many_tensors_are_joined_along_any_dimension_and_promoted():
    parts = [torch.randn(3, n + 1).to(torch.float64 if n == 2 else torch.float32) for n in range(6)]
    agree(lambda *parts: torch.cat(parts, -1), torch.empty(0), *parts)
    agree(lambda *parts: torch.stack(parts, -1), *[torch.randn(3, 2) for _ in range(6)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.roll(1, 1),
        lambda x: x.softmax(1),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.conv2d(x, x[:, :, :2, :2]),
        lambda x: F.layer_norm(x.transpose(2, 3), (4,)),
        lambda x: torch.cat([x, x], 1),
        lambda x: x.transpose(0, 3).exp(),
    ],
)
def test_results_are_laid_out_as_pytorch_lays_them_out(function):
    for x in (torch.randn(2, 3, 4, 6), torch.randn(2, 3, 4, 6).contiguous(memory_format=torch.channels_last)):
        assert_close(function(x.to("ocl")).cpu(), function(x), check_stride=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: (x.index_select(0, i), x.gather(1, i.expand(4, 3)), x[i], x[i, i], x[:, i.cpu()]),
        lambda x, i: (torch.where(x > 0, x, -1), x.sin(), x.cos(), x.atan2(x.t()), x.abs().pow(x), F.logsigmoid(x)),
        lambda x, i: (x.fmod(0.3), x.remainder(x.t()), torch.linspace(0, 1, 5, device=x.device), x.amax(0)),
        lambda x, i: ((x > 0).any(), (x > 0).all(1), torch.isin(i, i[:1]), x.relu().count_nonzero()),
        lambda x, i: torch.mm(x, x.t(), out=x.new_empty(0)),
        lambda x, i: torch.max(x, 1, out=(x.new_empty(0), i.new_empty(0))),
        lambda x, i: torch.sort(x, out=(x.new_empty(0), i.new_empty(0))),
    ],
)
def test_operators_that_people_miss_run_on_the_device(function):
    agree(function, torch.randn(4, 4), torch.tensor([3, 0, 2]))


def test_an_index_out_of_range_raises_at_the_next_wait_and_only_once():
    table, index = torch.ones(20, 16, device="ocl"), torch.full((4, 7), 20, device="ocl")
    for wait in (torch.ocl.synchronize, table.cpu):
        F.embedding(index, table)
        with pytest.raises(IndexError):
            wait()
        wait()


def test_random_numbers_follow_the_devices_seed_and_leave_the_cpus_alone():
    def draw(**options):
        return torch.rand(1000, device="ocl", **options).cpu()

    torch.manual_seed(1)
    host, state = torch.get_rng_state(), torch.ocl.get_rng_state()
    first, second = draw(), draw()
    assert not torch.equal(first, second)
    assert abs(first.mean() - 0.5) < 0.05
    torch.ocl.set_rng_state(state)
    with torch.random.fork_rng(device_type="ocl"):
        assert torch.equal(draw(), first)
    generator = torch.Generator().manual_seed(1)
    assert torch.equal(draw(generator=generator), first)
    assert torch.equal(draw(generator=generator), second)
    assert torch.equal(draw(), first)
    assert torch.equal(torch.get_rng_state(), host)


def test_a_random_operator_on_the_host_draws_from_the_devices_generator(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "silent")
    rates, host = torch.full((100,), 5.0, device="ocl"), torch.get_rng_state()
    draws = []
    for seed in (1, 1, 2):
        torch.ocl.manual_seed(seed)
        draws.append(torch.poisson(rates).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert torch.equal(torch.get_rng_state(), host)


def test_the_fallback_warns_once_and_counts_each_call(monkeypatch):
    monkeypatch.delenv("OPWRIGHT_FALLBACK")
    with warnings.catch_warnings(record=True, action="always") as warned:
        for _ in range(3):
            agree(torch.linalg.qr, torch.randn(4, 3))
    assert [("aten::linalg_qr" in str(warning.message), warning.filename) for warning in warned] == [(True, __file__)]
    assert torch.ocl.fallbacks() == {"aten::linalg_qr": 3}


def test_the_fallback_can_be_silent_or_an_error(monkeypatch):
    x = torch.eye(3).to("ocl")
    with pytest.raises(NotImplementedError, match=r"aten::linalg_qr.*OPWRIGHT_FALLBACK"):
        torch.linalg.qr(x)
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "silent")
    with warnings.catch_warnings(action="error"):
        torch.linalg.qr(x)
    assert torch.ocl.fallbacks() == {"aten::linalg_qr": 1}
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "quiet")
    with pytest.raises(ow.OpwrightError, match="warn, error, silent"):
        torch.linalg.qr(x)


def test_a_dtype_without_kernels_falls_back_in_every_form(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "silent")
    z = torch.randn(3, 2, dtype=torch.complex64)
    agree(lambda z: (z * 2, z[1:].mul_(1j), torch.add(z, z, out=z.new_empty(0)), 1 - z), z)
    assert {"aten::mul", "aten::mul_", "aten::add"} <= torch.ocl.fallbacks().keys()


def test_a_users_cpu_operator_falls_back(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "silent")
    library = torch.library.Library("fallback_test", "DEF")
    library.define("swap(Tensor(a!) target, Tensor source) -> Tensor")
    library.impl("swap", lambda target, source: (target.clone(), target.copy_(source))[0], "CPU")
    agree(torch.ops.fallback_test.swap, torch.randn(3), torch.randn(3))
    assert torch.ocl.fallbacks() == {"fallback_test::swap": 1}


def test_operators_that_would_read_the_device_from_the_host_do_not():
    x = torch.ones(4, 6, device="ocl")
    assert torch._reshape_from_tensor(x, torch.tensor([8, 3], device="ocl")).shape == (8, 3)
    for call in (
        lambda: torch.choose_qparams_optimized(x[0], 6, 10, 0.1, 8),
        lambda: torch._saturate_weight_to_fp16(x),
        lambda: torch._sobol_engine_initialize_state_(torch.zeros(2, 30, dtype=torch.int64, device="ocl"), 2),
    ):
        with pytest.raises(NotImplementedError, match="Move its tensors to the CPU"):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("sizes_on", ["cpu", "ocl"])
def test_a_packed_sequence_trains_wherever_its_batch_sizes_are(sizes_on):
    layer, found = torch.nn.GRU(3, 2), []
    packed = torch.nn.utils.rnn.pack_sequence([torch.randn(3, 3), torch.randn(2, 3)])
    for where, sizes in ("cpu", packed.batch_sizes), ("ocl", packed.batch_sizes.to(sizes_on)):
        start, weights = torch.zeros(1, 2, 2, device=where), list(layer.to(where).parameters())
        last = torch.gru(packed.data.to(where), sizes, start, weights, True, 1, 0.0, True, False)[1]
        found.append([t.cpu() for t in (last, *torch.autograd.grad(last.sum(), layer.weight_ih_l0))])
    assert_close(*found)
