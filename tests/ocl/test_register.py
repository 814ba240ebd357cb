import inspect
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opwright as ow
from opwright.ocl import register

CALLS = Counter()


@pytest.fixture(autouse=True)
def _fresh():
    CALLS.clear()
    yield
    torch.compiler.reset()


def relu(x):
    CALLS["forward"] += 1
    return x.clamp(min=0)


def relu_backward(grad, x):
    CALLS["backward"] += 1
    return grad * (x > 0)


def linear(x, weight, bias):
    CALLS["forward"] += 1
    return F.linear(x.cpu(), weight.cpu(), bias.cpu()).to("ocl")


def linear_backward(grad, x, weight, bias):
    CALLS["backward"] += 1
    grad = grad.cpu()  # on the host, which compiles no kernels
    return [found.to("ocl") for found in (grad @ weight.cpu(), grad.t() @ x.cpu(), grad.sum(0))]


def pool(x, kernel_size, stride, padding, dilation, ceil_mode):
    CALLS["forward"] += 1
    assert (kernel_size, padding, dilation, ceil_mode) == ([2, 2], [0, 0], [1, 1], False)
    return ow.Saved(*F.max_pool2d(x, kernel_size, return_indices=True))


def pool_backward(grad, x, *settings, saved):
    CALLS["backward"] += 1
    return torch.zeros_like(x).flatten(2).scatter(2, saved[0].flatten(2), grad.flatten(2)).view(x.shape)


CASES = {
    "relu": (relu, relu_backward, torch.relu, [(3, 4)]),
    "linear": (linear, linear_backward, F.linear, [(3, 4), (4, 4), (4,)]),
    "max_pool2d": (pool, pool_backward, lambda x: F.max_pool2d(x, 2), [(1, 2, 4, 4)]),
}
EACH_CASE = pytest.mark.parametrize("name", CASES)
EACH_GRADIENT = pytest.mark.parametrize("count", [1, 2], ids=["derived", "given"])


def derivatives(function, inputs, device, order):
    dtype = torch.float64 if device == "cpu" else torch.float32
    inputs = [tensor.to(device, dtype).requires_grad_(order > 0) for tensor in inputs]
    found = [function(*inputs)]
    for step in range(order):
        loss = sum(t.cpu().square().sum() for t in found[-len(inputs) :])
        found += torch.autograd.grad(loss, inputs, create_graph=step + 1 < order)
    return [tensor.detach().cpu().float() for tensor in found]


def assert_like_cpu(function, name, order=1):
    inputs = [torch.randn(shape) for shape in CASES[name][3]]
    expected = derivatives(CASES[name][2], inputs, "cpu", order)
    assert_close(derivatives(function, inputs, "ocl", order), expected, rtol=1e-4, atol=1e-3)


@EACH_CASE
@EACH_GRADIENT
def test_it_runs_in_training_and_inference_until_it_is_removed(name, count):
    function = CASES[name][2]
    with register(f"aten::{name}", *CASES[name][:count]):
        assert_like_cpu(function, name)
        assert Counter(forward=1, backward=count - 1) == CALLS
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_like_cpu(function, name, order=0)
    assert_like_cpu(function, name)
    assert Counter(forward=3, backward=count - 1) == CALLS


@EACH_CASE
@EACH_GRADIENT
@pytest.mark.parametrize("backend", [pytest.param("eager", marks=pytest.mark.slow), "aot_eager", "opwright"])
def test_it_runs_under_torch_compile(name, count, backend):
    function = CASES[name][2]
    with register(f"aten::{name}", *CASES[name][:count]):
        compiled = torch.compile(lambda *args: function(*args) * 1, backend=backend, fullgraph=True, dynamic=count > 1)
        assert_like_cpu(compiled, name)
        assert Counter(forward=1, backward=count - 1) == CALLS
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                assert_like_cpu(compiled, name, order=0)
        assert CALLS["forward"] == 3


@pytest.mark.parametrize("name", ["relu", pytest.param("max_pool2d", marks=pytest.mark.slow)])
def test_torch_compile_needs_no_back_end_to_be_named(name):
    with register(f"aten::{name}", *CASES[name][:2]):
        assert_like_cpu(torch.compile(lambda x: CASES[name][2](x) * 1, mode="reduce-overhead", fullgraph=True), name)
    assert Counter(forward=1, backward=1) == CALLS


def test_only_graphs_on_the_device_are_taken_from_inductor(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda *args, **kwargs: lambda x: [x - 1])
    assert torch.compile(lambda x: x + 1)(torch.ones(1)).item() == 0
    assert torch.compile(lambda x: x.to("ocl") + 1)(torch.ones(1)).item() == 2


@pytest.mark.parametrize("name", ["relu", pytest.param("linear", marks=pytest.mark.slow)])
def test_second_derivatives_and_transforms_use_pytorchs_formulas(name):
    function, inputs = CASES[name][2], [torch.randn(shape) for shape in CASES[name][3]]
    with register(name, *CASES[name][:2]):
        assert_like_cpu(function, name, order=2)
        gradient = torch.func.grad(lambda *args: function(*args).sum())
        assert_close(gradient(*(tensor.to("ocl") for tensor in inputs)).cpu(), gradient(*inputs))


def test_the_users_gradient_is_used_and_the_latest_registration_wins():
    x = torch.tensor([-1.0, 2], device="ocl", requires_grad=True)
    first = register("aten::relu", relu, lambda grad, x: grad * 5)
    with register(torch.ops.aten.relu.default, relu, lambda grad, x: grad * 7):
        first.remove()
        assert torch.autograd.grad(x.relu().sum(), x, create_graph=True)[0].tolist() == [7, 7]
        CALLS.clear()
        assert torch.relu(torch.ones(1)).item() == 1 and not CALLS
    assert torch.autograd.grad(x.relu().sum(), x)[0].tolist() == [0, 1]


@pytest.mark.parametrize(("name", "function"), [("relu", torch.relu), ("square", torch.square)])
@EACH_GRADIENT
def test_a_forward_may_call_the_operator_that_it_replaces(name, function, count):
    with register(name, *(lambda x: function(x) + 1, lambda grad, x: grad)[:count]):
        assert function(torch.ones(2, device="ocl", requires_grad=True)).tolist() == [2, 2]
        with torch.inference_mode():
            assert function(torch.ones(2, device="ocl")).tolist() == [2, 2]


def test_defaults_are_filled_in_and_numbers_arrive_as_tensors():
    seen, x = [], torch.ones(2, device="ocl", requires_grad=True)

    def subtract(a, b, *, alpha):
        seen.append((b.dtype, b.device.type, alpha))
        return a + -alpha * b

    with register("aten::sub.Tensor", subtract, lambda grad, a, b, alpha: (grad, -alpha * grad)):
        (x - 3).sum().backward()
        torch.sub(x, x, alpha=3).sum().backward()
    assert seen == [(torch.float32, "ocl", 1), (torch.float32, "ocl", 3)] and x.grad.tolist() == [-1, -1]


@pytest.mark.parametrize(("dtype", "number"), [(torch.float16, 1e5), (torch.int8, 300)])
def test_a_number_keeps_a_value_that_the_tensors_dtype_cannot_hold(dtype, number):
    x = torch.tensor([100], dtype=dtype)
    with register("aten::div.Tensor", lambda a, b: (a.cpu() / b.cpu()).to("ocl")):
        assert_close((x.to("ocl") / number).cpu(), x / number)


def test_a_0d_result_on_the_cpu_raises():
    with register("aten::sum", lambda x, dtype: x.cpu().sum()), pytest.raises(RuntimeError, match="a CPU tensor"):
        torch.ones(2, device="ocl").sum()


def test_a_result_may_be_a_view_of_a_temporary_and_every_argument_may_have_a_gradients_place():
    def forward(x, *settings):
        return x.cpu().amax((2, 3)).to("ocl")[..., None, None]

    x = torch.ones(1, 1, 2, 2, device="ocl", requires_grad=True)
    with register("aten::max_pool2d", forward, lambda grad, x, *settings: (grad.expand_as(x), *[None] * 5)):
        F.max_pool2d(x, 2).mul_(3).backward()
    assert x.grad.tolist() == [[[[3, 3], [3, 3]]]]


def test_an_operator_that_went_through_the_host_gets_a_kernel(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "error")
    with register("aten::linalg_qr", lambda a, mode: [t.to("ocl") for t in torch.linalg.qr(a.cpu(), mode)]):
        assert torch.linalg.qr(torch.eye(2).to("ocl")).R.tolist() == [[1, 0], [0, 1]]


def test_lists_several_results_and_writes_in_place():
    x = torch.tensor([[1.0, 5], [4, 2]], device="ocl", requires_grad=True)
    with register("aten::cat", torch.cat, lambda grad, tensors, dim: [2 * g for g in grad.chunk(2, dim)]):
        assert torch.autograd.grad(torch.cat([x, x]).sum(), x)[0].tolist() == [[4, 4]] * 2
    with register("aten::max.dim", torch.max, lambda grad, _, x, dim, keepdim: grad[:, None].expand(2, 2)):
        values, indices = x.max(1)
        assert indices.tolist() == [1, 0] and torch.autograd.grad(values.sum(), x)[0].tolist() == [[1, 1]] * 2
    with register("aten::relu_", lambda x: x.add_(1)):
        assert x.clone().relu_().tolist() == [[2, 6], [5, 3]]
    with register("aten::relu_", lambda x: x + 1), pytest.raises(RuntimeError, match="marked"):
        x.clone().relu_()


@pytest.mark.slow
def test_a_derived_gradient_updates_no_statistics_and_draws_no_second_mask():
    norm, x = torch.nn.BatchNorm1d(2).to("ocl"), torch.ones(3, 2, device="ocl", requires_grad=True)
    with register("aten::batch_norm", torch.batch_norm):
        norm(x).sum().backward()
    assert_close(norm.running_mean.cpu(), torch.full((2,), 0.1))
    with register("aten::dropout", torch.dropout), pytest.raises(ow.OpwrightError, match="random numbers"):
        F.dropout(x).sum().backward()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("aten::rellu", relu), r"(?s)no operator named.*aten::relu\(Tensor self\) -> Tensor"),
        (("aten::add", relu), r"(?s)overloads.*aten::add.Tensor\(Tensor self, Tensor other"),
        (("aten::linear", relu), r"(?s)forward\(x\) cannot.*aten::linear\(Tensor input, Tensor weight, Tensor\? bias"),
        (("aten::relu", linear), r"(?s)missing.*aten::relu\(Tensor self\)"),
        (("aten::relu", relu, linear_backward), r"(?s)backward\(grad, x, weight, bias\) cannot.*aten::relu\("),
        (("aten::relu", relu, lambda: None), "1 output gradient"),
        (("aten::relu_", relu, relu_backward), "Leave it out"),
        (("aten::reshape", torch.reshape), "made of other operators"),
        (("aten::relu", None), "must be a function"),
    ],
)
def test_a_misfit_is_refused_with_the_schema_and_changes_nothing(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register(*arguments)
    assert torch.ones(1, device="ocl").relu().item() == 1 and not CALLS


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x, "aliases an input"),
        (lambda x: x[:], "aliases an input"),
        (lambda x: ow.Saved(x.detach(), 1), "aliases an input"),
        (lambda x: x.cpu(), "CPU tensor"),
        (lambda x: None, "must return a tensor"),
    ],
)
@EACH_GRADIENT
def test_a_result_against_the_schema_raises_at_the_call(forward, message, count):
    with register("aten::relu", *(forward, relu_backward)[:count]):
        for mode in torch.enable_grad, torch.inference_mode:
            with mode(), pytest.raises(RuntimeError, match=message):
                torch.ones(2, device="ocl", requires_grad=True).relu()


def test_the_signature():
    assert list(inspect.signature(register).parameters) == ["name", "forward", "backward"]
