import copy
import pickle
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import opwright as ow

CALLS = Counter()


@pytest.fixture(autouse=True)
def _fresh():
    CALLS.clear()
    yield
    torch.compiler.reset()


def body(x, w, scale=2.0):
    return (x * w).sin() * scale


def forward(x, w, scale):
    CALLS["forward"] += 1
    angle = x.cpu() * w.cpu()  # on the host, which compiles no kernels
    return ow.Saved((angle.sin() * scale).to(x.device), angle, {"note": 7})


def backward(grad, x, w, scale, *, saved):
    CALLS["backward"] += 1
    angle, more = saved
    assert more == {"note": 7}
    slope = grad.cpu() * angle.cos() * scale
    return (slope * w.cpu()).to(x.device), (slope * x.cpu()).sum(0).to(x.device)


def registered(device, *functions):
    f = ow.op(body)
    f.register_kernel(device, *functions)
    return f


def leaves(device, rows=3):
    return [torch.randn(shape).to(device).requires_grad_() for shape in ((rows, 4), (4,))]


def assert_like_body(f, inputs, *args, order=1):
    results = []
    for function, tensors in (f, inputs), (body, [t.detach().cpu().double().requires_grad_() for t in inputs]):
        found = [function(*tensors, *args)]
        for step in range(order):
            loss = sum(t.cpu().square().sum() for t in found[-2:])
            found += torch.autograd.grad(loss, tensors, create_graph=step + 1 < order)
        results.append([t.detach().cpu().float() for t in found])
    assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("functions", [(forward,), (forward, backward)], ids=["derived", "given"])
def test_the_kernels_run_cold_and_warm_and_have_second_derivatives(device, functions):
    f, inputs = registered(device, *functions), leaves(device)
    for scale in 2.0, 3.0:
        assert_like_body(f, inputs, scale)
    assert Counter(forward=2, backward=2 * len(functions[1:])) == CALLS
    assert_like_body(f, inputs, order=2)
    with torch.inference_mode():
        assert_close(f(*inputs), body(*inputs))
    assert CALLS["forward"] == 4


def test_a_kernel_is_for_one_device_type_and_replaces_a_warm_body(device):
    f, inputs = registered("cuda" if device == "cpu" else "cpu", forward), leaves(device)
    f(*inputs), f(*inputs)
    assert not CALLS
    f.register_kernel(device, forward)
    f(*inputs)
    assert CALLS == {"forward": 1}


def test_a_kernel_may_call_its_own_op_and_return_its_input():
    f, x = ow.op(lambda x: x + 0), torch.ones(2, requires_grad=True)
    f.register_kernel("cpu", lambda x: f(x) * 2)
    assert [f(x).tolist() for _ in range(3)] == [[2, 2]] * 3
    f.register_kernel("cpu", lambda x: x)
    assert f(x).add_(1).tolist() == [2, 2] and x.tolist() == [1, 1]


def test_transforms_other_bodies_and_export_use_the_body():
    f, (x, w) = registered("cpu", forward, backward), leaves("cpu")
    f(x, w)
    assert_close(torch.func.jacfwd(f)(x, w), torch.func.jacfwd(body)(x, w))
    assert_close(ow.op(lambda x, w: f(x, w) + 1)(x, w), body(x, w) + 1)
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x, w: f(x, w)})()
    assert_close(torch.export.export(module, (x, w)).module()(x, w), body(x, w))
    assert CALLS == {"forward": 1}
    jacobians = [torch.autograd.functional.jacobian(g, (x, w), vectorize=True) for g in (f, body)]
    assert_close(*jacobians)


def test_a_gradient_may_have_the_shape_that_its_argument_was_broadcast_to():
    f, inputs = ow.op(torch.add), leaves("cpu")
    f.register_kernel("cpu", torch.add, lambda grad, x, w: (grad, grad))
    for g in f, torch.compile(lambda x, w: f(x, w), backend="aot_eager"):
        assert_close(torch.autograd.grad(g(*inputs).sum(), inputs), (torch.ones(3, 4), torch.full((4,), 3.0)))


def test_results_keep_the_bodys_structure_and_captured_tensors_get_gradients():
    weight, x = torch.tensor(3.0, requires_grad=True), torch.tensor([1.0, 2], requires_grad=True)
    f = ow.op(lambda x: {"y": x * weight, "best": x.argmax()})
    f.register_kernel("cpu", lambda x: (x * weight, x.argmax()), lambda grad, _, x: grad * 10)
    result = f(x)
    result["y"].sum().backward()
    assert (result["best"].item(), x.grad.tolist(), weight.grad.item()) == (1, [10, 10], 3)


def test_a_methods_kernel_reaches_objects_that_have_already_run():
    class Layer:
        factor = 2

        @ow.op
        def scale(self, x):
            return x * self.factor

    layer = Layer()
    assert layer.scale(torch.ones(1)).item() == 2
    Layer.scale.register_kernel("cpu", lambda self, x: x * self.factor + 1)
    assert layer.scale(torch.ones(1)).item() == 3
    with pytest.raises(TypeError, match="through the class"):
        layer.scale.register_kernel("cpu", lambda x: x)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_copy_keeps_its_kernels(clone):
    f = ow.op(torch.nn.ReLU())
    f.register_kernel("cpu", torch.neg)
    assert clone(f)(torch.ones(1)).item() == -1


def test_a_derived_gradient_cannot_know_a_kernels_random_numbers():
    f = ow.op(lambda x: x * torch.rand_like(x))
    f.register_kernel("cpu", f.reference)
    with pytest.raises(ow.OpwrightError, match="random numbers"):
        f(torch.ones(2, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("result", [lambda x: x[1:], lambda x: x.double(), lambda x: (x, x), lambda x: None])
def test_a_result_unlike_the_bodys_raises(result):
    with pytest.raises(RuntimeError, match=r"must return torch.float32\[3, 4\] on cpu"):
        registered("cpu", lambda x, w, scale: result(x))(*leaves("cpu"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("opencl", forward), "no device type"), (("cpu", "text"), "function"), (("cpu", lambda x: x), "cannot take")],
)
def test_a_bad_registration_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        registered(*arguments)


def test_check_tests_the_kernels_against_the_body(device):
    inputs = leaves(device)
    ow.check(registered(device, forward, backward), *inputs)
    assert CALLS == {"forward": 2, "backward": 2}
    with pytest.raises(ow.CheckError, match="output 0 is wrong"):
        ow.check(registered(device, lambda x, w, scale: forward(x, w, scale * 1.001), backward), *inputs)
    with pytest.raises(ow.CheckError, match="gradient of `x` is wrong"):
        ow.check(registered(device, forward, lambda grad, x, w: (grad, None)), *inputs)
    with pytest.raises(ow.CheckError, match="non-contiguous"):
        ow.check(registered(device, lambda x, w, s: forward(x.as_strided((3, 4), (4, 1)), w, s), backward), *inputs)


def test_check_reaches_tensors_that_a_body_captures_on_a_device(device):
    weight = torch.randn(4).to(device).requires_grad_()
    ow.check(ow.op(lambda x: x * weight + torch.ones(4, device=device)), torch.randn(4).to(device))


@pytest.mark.parametrize("functions", [(forward,), (forward, backward)], ids=["derived", "given"])
@pytest.mark.parametrize("backend", ["aot_eager", "opwright", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_kernels_run_in_a_full_graph_at_any_size(device, functions, backend):
    f = registered(device, *functions)
    compiled = torch.compile(lambda x, w: f(x, w), backend=backend, fullgraph=True, dynamic=True)
    for rows in 3, 5:
        assert_like_body(compiled, leaves(device, rows))
    assert Counter(forward=2, backward=2 * len(functions[1:])) == CALLS
    with torch.no_grad():
        compiled(*leaves(device))
    assert CALLS["forward"] == 3


def test_a_kernel_registered_after_compiling_is_seen():
    f = ow.op(lambda x: x + 1)
    compiled = torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == 2
    for step in 2, 3:
        f.register_kernel("cpu", lambda x, step=step: x + step)
        assert compiled(torch.ones(1)).item() == 1 + step
