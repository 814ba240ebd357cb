"""Autograd, optimizers, attention and mixed precision on the device."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as ow

slow = pytest.mark.slow


def leaf():
    return torch.ones(1000, device="ocl", requires_grad=True)


def backward(y):
    y.backward(torch.ones_like(y))


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: {}["mine"])


@pytest.mark.parametrize("place", ["tensor", "leaf", "accumulated", "node", "before node", "function", "nested"])
def test_an_error_in_backward_reaches_the_caller(place):
    def fail(*_):
        raise KeyError("mine")

    x = leaf()
    y = x * 2.0
    if place in ("function", "nested"):
        y = Failing.apply(y) if place == "function" else checkpoint(Failing.apply, y, use_reentrant=True)
    else:
        hooks = {"tensor": y.register_hook, "leaf": x.register_hook, "node": y.grad_fn.register_hook}
        hooks |= {"accumulated": x.register_post_accumulate_grad_hook, "before node": y.grad_fn.register_prehook}
        hooks[place](fail)
    with pytest.raises(KeyError, match="mine"):
        backward(y)
    x = leaf()
    x.register_hook(lambda grad: grad * 3.0)
    backward(x * 2.0)
    assert x.grad.tolist() == [6] * 1000


def test_gradients_cross_between_the_cpu_and_the_device():
    x = torch.ones(1000, requires_grad=True)
    ((x.to("ocl") * 2.0).cpu() * 3).sum().backward()
    assert x.grad.tolist() == [6] * 1000


def test_threads_share_the_device():
    results = {}

    def work(n):
        x = leaf()
        for _ in range(50):
            backward(x * float(n))
        results[n] = set(x.grad.tolist())

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {n: {50 * n} for n in range(4)}


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("where", ["cpu", "ocl"])
def test_checkpointing_draws_the_same_mask_again(use_reentrant, where):
    x = torch.ones(28, 64, device=where, requires_grad=True)
    y = checkpoint(F.dropout, x, 0.1, use_reentrant=use_reentrant)
    backward(y)
    assert torch.equal(x.grad.cpu(), y.detach().cpu())
    assert 0.05 < (x.grad.cpu() == 0).float().mean() < 0.15


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("AdamW", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        pytest.param("AdamW", {"fused": True, "amsgrad": True}, marks=slow),
        pytest.param("Adam", {"weight_decay": 0.1, "maximize": True, "amsgrad": True}, marks=slow),
        pytest.param("Adam", {"betas": (0.0, 0.5), "weight_decay": 0}, marks=slow),
        pytest.param("Adam", {"fused": True, "lr": torch.tensor(0.01)}, marks=slow),
        pytest.param("SGD", {}, marks=slow),
        pytest.param("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True, "fused": True}, marks=slow),
    ],
)
def test_a_step_is_one_launch_for_each_parameter(kind, options):
    launches = compare_optimizer(kind, options)
    counts_steps_on_device = kind != "SGD" and options.get("fused")
    assert launches == (9 if counts_steps_on_device else 3)


@slow
@pytest.mark.parametrize("kind", ["Adadelta", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop", "Adafactor"])
def test_other_optimizers_follow_the_cpu(kind):
    assert compare_optimizer(kind, {}) > 0


def compare_optimizer(kind, options):
    """Gives the launches of the last step."""
    start = [torch.randn(shape) for shape in ((100,), (10, 12), (4, 5, 6))]
    ours, theirs = [nn.Parameter(t.to("ocl")) for t in start], [nn.Parameter(t.double()) for t in start]
    optimizers = [getattr(torch.optim, kind)(params, **{"lr": 0.01} | options) for params in (theirs, ours)]
    for _ in range(5):
        for mine, other in zip(ours, theirs, strict=True):
            grad = torch.randn(mine.shape)
            mine.grad, other.grad = grad.to("ocl"), grad.double()
        before, version = ow.cache_info().launches, ours[0]._version
        for optimizer in optimizers:
            optimizer.step()
    assert ours[0]._version > version
    checks = {"check_device": False, "check_dtype": False, "rtol": 1e-5, "atol": 1e-6}
    assert_close(ours, theirs, **checks)
    assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers), **checks)
    return ow.cache_info().launches - before


@slow
def test_gradients_are_clipped():
    grads = [torch.randn(n + 2, 3) for n in range(10)]
    results = []
    for where in ("cpu", "ocl"):
        params = [nn.Parameter(torch.zeros_like(grad, device=where)) for grad in grads]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(where, copy=True)
        results.append([nn.utils.clip_grad_norm_(params, 0.5), *(param.grad for param in params)])
    assert_close(*results, check_device=False)


@slow
@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (4, {}),
        (2, {"enable_gqa": True, "is_causal": True, "scale": 0.3}),
        (4, {"attn_mask": torch.ones(6, 9).triu(4).bool()}),  # the last row is masked out altogether
        (4, {"attn_mask": torch.linspace(-2, 2, 18).view(2, 1, 1, 9)}),
        (1, {}),
    ],
)
def test_attention_matches_the_cpu(heads, options):
    tensors, results = [torch.randn(2, 4, 6, 8), *torch.randn(2, 2, heads, 9, 8)], []
    for where in ("cpu", "ocl"):
        leaves = [tensor.to(where, copy=True).requires_grad_() for tensor in tensors]
        moved = {name: value.to(where) if torch.is_tensor(value) else value for name, value in options.items()}
        result = F.scaled_dot_product_attention(*leaves, **moved)
        results.append([result, *torch.autograd.grad(result, leaves, leaves[0].detach())])
    assert_close(*results, check_device=False, rtol=1e-4, atol=1e-5)


def test_attention_saves_no_weights():
    query, saved = torch.randn(4, 7, 2, 16).to("ocl").requires_grad_().transpose(1, 2), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        F.scaled_dot_product_attention(query, query, query, is_causal=True)
    assert saved
    assert (4, 2, 7, 7) not in saved


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_products_and_widens_reductions(dtype):
    layer, x = nn.Linear(32, 16), torch.randn(8, 32)
    expected = layer(x).softmax(1)
    layer.to("ocl")
    with torch.autocast("ocl", dtype):
        scores = layer(x.to("ocl"))
        shares = scores.softmax(1)
        dtypes = scores.dtype, scores.relu().dtype, scores.sum(dtype=dtype).dtype, shares.dtype
    shares[0, 0].backward()
    assert (*dtypes, layer.weight.grad.dtype) == (dtype, dtype, dtype, torch.float32, torch.float32)
    assert_close(shares.cpu(), expected, rtol=0.05, atol=0)


def test_autocast_leaves_other_operators_and_devices_alone():
    x = torch.ones(1000, device="ocl")
    with torch.autocast("ocl"):
        assert (x + x).dtype == (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
        assert (x.new_empty(0, 3) @ x.new_empty(3, 0)).dtype == torch.float16


@slow
@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_skips_an_overflow_and_grows_again(fused):
    histories = []
    for where in ("cpu", "ocl"):
        weight, history = nn.Parameter(torch.ones(100, device=where)), []
        optimizer = torch.optim.AdamW([weight], lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(where, init_scale=4.0, growth_interval=2)
        for factor in (1.0, float("inf"), 2.0, 3.0, 1.0):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((scaler.get_scale(), weight[0].item()))
        histories.append(history)
    assert_close(*histories, rtol=1e-5, atol=0)


def test_a_graph_break_does_not_make_dynamo_compile_the_device_itself(monkeypatch):
    from torch._dynamo import convert_frame

    files, compile_frame = set(), convert_frame._compile

    def noting(code, *args, **kwargs):
        files.add(code.co_filename)
        return compile_frame(code, *args, **kwargs)

    def step(x):
        y = x * 2
        y.backward(torch.ones_like(y))
        torch.ocl.synchronize()
        return repr(copy.deepcopy(x.grad)), y[0].item()

    monkeypatch.setattr(convert_frame, "_compile", noting)
    x, layer = torch.ones(2, device="ocl", requires_grad=True), torch.nn.ReLU()
    assert torch.compile(step, backend="eager")(x) == ("tensor([2., 2.], device='ocl:0')", 2)
    layer.compile(backend="eager")  # Dynamo passes over PyTorch's own layer, and would stop at the kernel below it
    assert layer(x).tolist() == [1, 1]
    assert __file__ in files
    assert not [file for file in files if file.startswith((ow.__path__[0], "<opwright>"))]


@pytest.mark.parametrize(
    ("fill", "masked", "dtype"),
    [
        (0, torch.finfo(torch.float32).min, torch.float32),
        (0, -1e9, torch.float32),
        (0, -1e5, torch.float32),
        (0, torch.finfo(torch.bfloat16).min, torch.bfloat16),
        (8192, None, torch.float32),
    ],
)
def test_large_scores_do_not_absorb_the_sum_of_attention_weights(fill, masked, dtype):
    query, key = (torch.full((1, 1, count, 4), fill, dtype=dtype).to("ocl") for count in (1, 4))
    value = torch.ones(1, 1, 4, 4, dtype=dtype).to("ocl").requires_grad_()
    mask = masked and torch.full((1, 4), masked, dtype=dtype).to("ocl")
    F.scaled_dot_product_attention(query, key, value, mask).sum().backward()
    assert_close(value.grad.cpu(), torch.full((1, 1, 4, 4), 0.25, dtype=dtype))


def test_attention_over_padded_rows_has_the_gradients_of_its_formula():
    tensors, mask = torch.randn(3, 2, 2, 9, 8), torch.zeros(9, 9)
    mask[6:] = mask[:, 6:] = torch.finfo(torch.float32).min
    exact, moved = tensors.double().requires_grad_(), tensors.to("ocl").requires_grad_()
    ((exact[0] @ exact[1].mT / 8**0.5 + mask).softmax(-1) @ exact[2]).square().sum().backward()
    F.scaled_dot_product_attention(*moved, mask.to("ocl")).square().sum().backward()
    assert_close(moved.grad.cpu(), exact.grad.float(), rtol=1e-4, atol=1e-5)
