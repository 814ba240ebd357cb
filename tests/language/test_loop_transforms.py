"""PyTorch's transforms through a scan."""

import io

import pytest
import torch
from language.loops import arguments, assert_scans, loop, nested, recurrent_layer
from torch.testing import assert_close

import opwright as ow

thorough = pytest.mark.thorough


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def gated(scan, x, h, w):
    def step(carry, x):
        h, total = carry
        h = (h * w[0].sigmoid() + x).tanh()
        return (h, total + h.square().sum(-1)), h * x

    (h, total), ys = scan(step, (h, h[:, 0]), x, reverse=True)
    return ys + h * total[:, None]


def both(transform, *given):
    return [transform(lambda *args, scan=scan: gated(scan, *args))(*given) for scan in (ow.scan, loop)]


@pytest.mark.parametrize("body", [gated, *(pytest.param(body, marks=thorough) for body in (recurrent_layer, nested))])
def test_second_derivatives(body):
    assert_scans(body, *arguments(dtype=torch.float64), order=2)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return SineBackward.apply(gradient, *ctx.saved_tensors)


class SineBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gradient, x):
        ctx.save_for_backward(gradient, x)
        return gradient * x.cos()

    @staticmethod
    def backward(ctx, outer):
        gradient, x = ctx.saved_tensors
        return outer * x.cos(), -outer * (2 * gradient) * x.sin()  # not the true one, so that ignoring it shows


class SineOnce(Sine):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize(("function", "order"), [(SineOnce, 1), (Sine, 2)])
def test_a_step_may_apply_a_function_whose_backward_has_a_gradient_rule(function, order):
    def body(scan, x, h, w):
        return scan(lambda h, x: (function.apply(h * w[0] + x), h), h, x)

    assert_scans(body, *arguments(dtype=torch.float64), order=order)


@pytest.mark.parametrize("in_dims", [(1, None, None), pytest.param((None, 0, 2), marks=thorough)])
def test_vmap(in_dims):
    given = [
        x if dim is None else torch.stack([x, -x, x / 2], dim) for x, dim in zip(arguments(), in_dims, strict=True)
    ]
    assert_close(*both(lambda f: torch.vmap(f, in_dims), *given))


def test_jvp():
    given, tangents = (tuple(arguments(dtype=torch.float64)) for _ in range(2))
    assert_close(*both(lambda f: lambda *primals: torch.func.jvp(f, primals, tangents), *given))


@thorough
def test_gradients_for_each_sample_and_a_hessian():
    x, h, w = arguments(dtype=torch.float64)

    def gradient(f):
        return torch.func.grad(lambda *args: f(*args).sin().sum(), 2)

    assert_close(*both(lambda f: torch.vmap(gradient(f), (0, None, None)), torch.stack([x, x.cos()]), h, w))
    assert_close(*both(lambda f: torch.func.jacfwd(gradient(f), 2), x, h, w))


class Layer(torch.nn.Module):
    """A scan on its own, whose step is a closure over a tensor, a function, a float and the layer."""

    def __init__(self, scan):
        super().__init__()
        self.scan, self.decay = scan, torch.nn.Parameter(torch.linspace(0.1, 0.9, 4))

    def squash(self, h):
        return (h * self.decay).tanh()

    def forward(self, x):
        gate, half = x[0].sigmoid(), 0.5

        def mix(h, x, share=half):
            return self.squash(h) * gate + x * share

        h, ys = self.scan(lambda h, x: (mix(h, x), h), torch.zeros_like(gate), x)
        return ys + h


def result_and_gradients(function, module, x):
    return (result := function(x)), torch.autograd.grad(result.sin().sum(), [x, *module.parameters()])


def assert_like_the_loop(function, module):
    for length in 5, 9:
        x, plain, before = torch.randn(length, 3, 4, requires_grad=True), Layer(loop), ow.cache_info().launches
        assert_close(result_and_gradients(function, module, x), result_and_gradients(plain, plain, x))
        assert ow.cache_info().launches > before


@pytest.mark.parametrize(
    ("backend", "is_op"),
    [
        ("aot_eager", False),
        *(pytest.param(*pair, marks=thorough) for pair in [("aot_eager", True), ("opwright", False)]),
    ],
)
def test_torch_compile_keeps_it_in_one_graph(backend, is_op):
    layer = Layer(ow.scan)
    function = ow.op(layer) if is_op else layer
    assert_like_the_loop(torch.compile(lambda x: function(x), backend=backend, fullgraph=True, dynamic=True), layer)


def test_torch_compile_follows_a_step_that_is_made_outside_it():
    compiled = torch.compile(lambda step, x: ow.scan(step, x[0], x)[0], backend="eager", fullgraph=True)

    def weighted(w):
        return lambda h, x: (h * w + x, None)

    for w in torch.rand(3, 4):
        x = torch.randn(5, 4)
        assert_close(compiled(weighted(w), x), loop(weighted(w), x[0], x)[0])


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=thorough)])
def test_an_exported_scan_trains_at_other_lengths(strict):
    shapes, saved = [{0: torch.export.Dim("length", min=2)}], io.BytesIO()
    exported = torch.export.export(Layer(ow.scan), (torch.randn(6, 3, 4),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(exported, saved)
    saved.seek(0)
    module = torch.export.load(saved).module()
    assert_like_the_loop(module, module)
