"""What only a real GPU can show: streams, graphs, threads, cuBLAS and failed checks."""

import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opwright as ow
from opwright.cli import main


def gated_norm(x, weight):
    return F.rms_norm(x * x.sigmoid(), x.shape[-1:], weight, 1e-5)


def arguments(dtype=torch.float32):
    return [torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in [(300, 520), (520,)]]


def step(function, given):
    result = function(*given)
    return result, *torch.autograd.grad(result.square().sum(), given)


def assert_step(found, given, function=gated_norm, tolerance=1e-4):
    exact = step(function, [tensor.detach().double().requires_grad_() for tensor in given])
    for ours, theirs in zip(found, exact, strict=True):
        assert_close(ours.double(), theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


def kernel_names(run):
    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def test_an_op_is_one_kernel_of_ours():
    f, given = ow.op(gated_norm), arguments()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_step(step(f, given), given)
    (name,) = kernel_names(lambda: f(*given))
    assert name.startswith("kernel_")


def test_a_warm_call_uses_the_current_stream_and_does_not_wait():
    f, given = ow.op(gated_norm), arguments()
    step(f, given)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        late = [tensor.detach().clone().requires_grad_() for tensor in given]
        step(f, late)
        torch.cuda._sleep(1 << 30)
        with torch.no_grad():
            late[0].mul_(2)
        found = step(f, late)
        assert not stream.query()
    stream.synchronize()
    assert_step(found, late)


def test_forward_and_backward_can_be_captured_in_a_graph():
    f, given = ow.op(gated_norm), arguments()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(f, given)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(f, given)
    with torch.no_grad():
        given[0].normal_()
    graph.replay()
    assert_step(found, given)


def test_random_ops_follow_the_generator_and_draw_anew_in_a_graph():
    f, x = ow.op(lambda x: F.dropout(x, 0.5)), torch.ones(4096, device="cuda")
    torch.manual_seed(1)
    first = f(x)
    torch.manual_seed(1)
    assert torch.equal(first, f(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = f(x)
    graph.replay()
    before = drawn.clone()
    graph.replay()
    assert not torch.equal(before, drawn) and 0.9 < drawn.mean() < 1.1


def test_a_new_thread_can_launch():
    f, x, found = ow.op(lambda x: x * 3), torch.ones(8, device="cuda"), []
    f(x)
    thread = threading.Thread(target=lambda: found.append(f(x)))
    thread.start()
    thread.join()
    assert found[0].tolist() == [3] * 8


def test_a_scalar_tensor_on_the_cpu_gets_its_gradient():
    x, scale = torch.ones(5, device="cuda"), torch.tensor(2.0, requires_grad=True)
    result = ow.op(lambda x, scale: x * scale)(x, scale)
    result.sum().backward()
    assert result.tolist() == [2] * 5 and scale.grad == 5 and scale.grad.is_cpu
    with pytest.raises(RuntimeError, match="same device"):
        ow.op(torch.add)(x, torch.ones(5))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_large_products_go_to_cublas(dtype, tolerance):
    def layer(x, w):
        return F.gelu(x @ w.T / 16)

    f = ow.op(layer)
    given = [
        torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True) for shape in [(4, 128, 256), (384, 256)]
    ]
    assert_step(step(f, given), given, layer, tolerance)
    assert f.explain(*given).count("BLAS") == 3


def test_a_kernel_takes_more_than_4096_bytes_of_arguments():
    tensors = [torch.full((8,), n, device="cuda") for n in range(600)]
    assert ow.op(lambda tensors: sum(tensors))(tensors).tolist() == [600 * 599 // 2] * 8


def test_scans_pass_check_at_any_alignment():
    x = torch.randn(37 * 512 + 1, device="cuda")[1:].view(37, 512)
    ow.check(ow.op(lambda x: (x.cumsum(-1), x.logcumsumexp(0), x.cummax(1).values)), x)


def test_a_sparse_layer_moves_to_the_gpu_and_never_waits():
    layer = ow.sparse.StaticSparseLinear.from_linear(torch.nn.Linear(64, 96), 8, 0.3)
    x = torch.randn(5, 64)
    expected = layer(x), *torch.autograd.grad(layer(x).square().sum(), layer.values)
    layer, x = layer.to("cuda"), x.to("cuda")
    layer(x).square().sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = layer(x), *torch.autograd.grad(layer(x).square().sum(), layer.values)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("command", [["tune", "--seconds", "2"], ["bench", "--rounds", "1"]], ids=["tune", "bench"])
def test_the_command_line_reaches_the_gpu(command, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("OPWRIGHT_TUNING_FILE", str(tmp_path / "tuning.json"))
    assert not main([*command, "rms_norm", "--shape", "512,1024", "--shape", "1024", "--device", "cuda"])
    assert "backward" in capsys.readouterr().out


def test_autocast_is_followed():
    f, x = ow.op(lambda x: (x @ x).relu()), torch.randn(8, 8, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert_close(f(x), f.reference(x), rtol=2e-2, atol=2e-2)
    assert f(x).dtype is torch.float32


@pytest.mark.parametrize("backend", ["aot_eager", "opwright"])
def test_under_torch_compile(backend):
    from opwright.dynamo.backend import compile_graph

    f, given = ow.op(gated_norm), arguments()
    compiled = torch.compile(lambda x, w: f(x, w).tanh(), backend=compile_graph if backend == "opwright" else backend)
    before = ow.cache_info().launches
    assert_step(step(compiled, given), given, lambda x, w: gated_norm(x, w).tanh())
    assert ow.cache_info().launches > before


def test_an_index_out_of_range_stops_at_the_next_synchronisation():
    program = (
        "import torch, opwright as ow\n"
        "ow.op(lambda x, i: x[i])(torch.ones(4, device='cuda'), torch.tensor([1, 2**32], device='cuda'))\n"
        "print('queued', flush=True)\n"
        "torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1 and "queued" in done.stdout
    assert "device-side assert" in done.stderr and "index is out of range" in done.stderr


def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB")
    a = torch.ones(58256, 36864, device="cuda", dtype=torch.bfloat16)
    a[-1, -1] = 2
    result = ow.swiglu(a, a)
    assert_close(result[-1], F.silu(a[-1].float()).mul(a[-1]).bfloat16())
    assert ow.op(lambda a: a.argmax())(a) == a.numel() - 1
