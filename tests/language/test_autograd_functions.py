"""`torch.autograd.Function` and checkpoints in a body. Most backwards here are not the true derivative."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_conforms
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import opwright as ow


def function(forward, backward=None, **more):
    members = {"forward": forward, **({"backward": backward} if backward else {}), **more}
    return type("Custom", (Function,), {name: staticmethod(member) for name, member in members.items()})


def saving(forward, choose):
    """A forward that saves `choose(result, *arguments)`."""

    def saves(ctx, *args):
        result = forward(*args)
        ctx.save_for_backward(*choose(result, *args))
        return result

    return saves


class Surrogate(Function):
    @staticmethod
    def forward(ctx, x, slope, mode):
        if x.requires_grad:
            ctx.save_for_backward(x, None)
        ctx.slope, ctx.mode = slope, mode
        return (x > 0).to(x)

    @staticmethod
    def backward(ctx, grad):
        x, nothing = ctx.saved_tensors
        assert ctx.mode == "fast" and nothing is None
        return grad / (1 + ctx.slope * x * x), None, None


class Scaled(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight, power=2):
        return x * weight, x.sum(-1), x.argmax(-1), "a note"

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, weight, ctx.power = inputs
        ctx.save_for_backward(x, weight)

    @staticmethod
    def backward(ctx, grad, of_sum, of_place, of_note):
        x, weight = ctx.saved_tensors
        assert of_note is None
        return (
            grad * weight**ctx.power + (of_sum + of_place)[:, None] if ctx.needs_input_grad[0] else None,
            grad * x.sin() if ctx.needs_input_grad[1] else None,  # autograd sums it to the weight's shape
            None,
        )


class Marked(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.y, ctx.between, ctx.shape = x, x.exp(), x.cos(), x.shape
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(extra := x * 3)
        return ctx.y, extra

    @staticmethod
    def backward(ctx, grad, of_extra):
        assert of_extra is None
        return grad * ctx.x * ctx.y * ctx.between / ctx.shape.numel()


class Dirty(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.clamp_(min=0))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0] > 1] = 0.25
        return grad * ctx.saved_tensors[0].cos()


class Reversed(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -2 * Reversed.apply(grad)


surrogate = Surrogate.apply  # bound before any trace
Softmax = function(
    saving(lambda x: x.softmax(-1), lambda y, x: [y]),
    lambda ctx, g: 2 * (y := ctx.saved_tensors[0]) * (g - (g * y).sum(-1, True)),
)
Twice = function(lambda ctx, x: (y := x * 2, y, x.view_as(x)), lambda ctx, a, b, c: a + 10 * b + 100 * c)
Listed = function(lambda ctx, x, others: x * others[0], lambda ctx, g: (3 * g, None, None))


def dirty(x, y):
    h = x * y
    row = h[1]
    Dirty.apply(h[:2])
    return h * x, row * 2


BODIES = {
    "a surrogate gradient": lambda x, y: surrogate(x * y, 2.5, "fast") * x,
    "setup_context": lambda x, y: [part * part for part in Scaled.apply(x, y)[:3]],
    "an unused result": lambda x, y: Scaled.apply(x, y, 3)[1].sin(),
    "one tensor twice": lambda x, y: Scaled.apply(x, x)[0],
    "attributes": lambda x, y: torch.mul(*Marked.apply(x * y)),
    "a saved result": lambda x, y: Softmax.apply(x * y).sin(),
    "mark_dirty": dirty,
    "a backward that applies itself": lambda x, y: Reversed.apply(x * y).sin() + x,
    "a list, which has no gradient": lambda x, y: Listed.apply(x, [y]).sin(),
    "no_grad": lambda x, y: torch.no_grad()(Reversed.apply)(x * 2) * y,
    "a loop": lambda x, y: Softmax.apply(Softmax.apply(Softmax.apply(x) * y) + x),
}


@pytest.mark.parametrize("name", BODIES)
def test_values_and_two_derivatives_are_pytorchs(name):
    assert_conforms(BODIES[name], torch.randn(3, 5), torch.randn(5), order=2)


def test_a_tensor_that_is_returned_twice_has_two_gradients():
    x = torch.ones(3, requires_grad=True)
    ow.op(lambda x: sum(n * part for n, part in enumerate(Twice.apply(x), 1)))(x).sum().backward()
    assert x.grad.tolist() == [321] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    assert_conforms(BODIES["setup_context"], torch.randn(3, 5).to(dtype), torch.randn(5).to(dtype))


def test_a_function_is_fused_with_its_neighbours(device):
    x = torch.randn(64, 33).to(device).requires_grad_()
    op = ow.op(lambda x: surrogate(x.sin(), 2.0, "fast") * x)
    before = ow.cache_info().launches
    (found,) = torch.autograd.grad(op(x), x, x)
    assert ow.cache_info().launches - before == 2
    x = x.detach().cpu()
    assert_close(found.cpu(), x * (x.sin() > 0) + x * x * x.cos() / (1 + 2 * x.sin() ** 2))


def derivative(y, x, order):
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y


def test_a_saved_result_has_four_derivatives_and_then_raises():
    exp = function(saving(torch.exp, lambda y, x: [y]), lambda ctx, g: 2 * g * ctx.saved_tensors[0])
    x = torch.randn(5, requires_grad=True)
    fourth = derivative(ow.op(exp.apply)(x), x, 4)
    assert_close(fourth, 16 * x.exp())
    with pytest.raises(NotImplementedError, match="only 4 derivatives"):
        derivative(fourth, x, 1)


def test_once_differentiable_is_not_differentiated_twice():
    once = function(saving(torch.sin, lambda y, x: [x]), once_differentiable(lambda ctx, g: g * ctx.saved_tensors[0]))
    x = torch.randn(5, requires_grad=True)
    first = derivative(ow.op(lambda x: once.apply(x) + x**3)(x), x, 1)
    assert_close(first, x + 3 * x * x)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        derivative(first, x, 1)


def test_a_backward_that_refuses_one_argument_still_serves_the_others():
    def backward(ctx, grad):
        if ctx.needs_input_grad[1]:
            raise AssertionError
        return grad * 5, None

    op, x = ow.op(function(lambda ctx, x, y: x * y, backward).apply), torch.ones(3, requires_grad=True)
    assert derivative(op(x, torch.ones(3)), x, 1).tolist() == [5] * 3
    with pytest.raises(NotImplementedError, match="detach that argument"):
        derivative(op(x, x), x, 1)


def test_a_function_without_a_backward_runs_forward():
    x = torch.ones(3, requires_grad=True)
    y = ow.op(function(lambda ctx, x: x + 1).apply)(x)
    assert y.tolist() == [2] * 3
    with pytest.raises(NotImplementedError, match="backward is missing"):
        y.sum().backward()


def test_a_backward_may_overwrite_what_it_is_given():
    overwriting = function(saving(torch.exp, lambda y, x: [x]), lambda ctx, g: g.mul_(ctx.saved_tensors[0].add_(1)))
    x = torch.randn(5, requires_grad=True)
    y = ow.op(lambda x: overwriting.apply(x) + x)(x)
    assert_close(y, x.exp() + x)
    assert_close(derivative(y, x, 1), x + 2)


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda ctx, g: g, RuntimeError, "incorrect number of gradients"),
        (lambda ctx, g: (g, g), RuntimeError, "argument 1, which is no tensor"),
        (lambda ctx, g: (1.0, None), TypeError, "tensors or None"),
        (lambda ctx, g: (g[1:], None), RuntimeError, r"shape \[2\] for an argument of \[3\]"),
        (lambda ctx, g: (g * g.max().item(), None), ow.TraceError, r"test_autograd_functions.py.*item"),
    ],
)
def test_a_faulty_backward_is_reported(backward, error, message):
    with pytest.raises(error, match=message):
        ow.op(function(lambda ctx, x, n: x * n, backward).apply)(torch.ones(3), 2)


def test_captured_tensors_and_changed_state_are_seen():
    class Gain(Function):
        gain = 2.0

        @staticmethod
        def forward(ctx, x):
            return x + offset

        @staticmethod
        def backward(ctx, grad):
            return grad * Gain.gain

    x, offset = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    op = ow.op(lambda x: Gain.apply(x) + Gain.apply(offset))

    def gradients():
        return [g.tolist() for g in torch.autograd.grad(op(x).sum(), (x, offset))]

    assert gradients() == gradients() == [[2] * 3] * 2
    Gain.gain = 3.0
    assert gradients() == [[3] * 3] * 2
    Gain.backward = staticmethod(lambda ctx, grad: -grad)
    assert gradients() == [[-1] * 3] * 2
    Gain.forward = staticmethod(lambda ctx, x: x * 7)
    assert op(x).tolist() == [14] * 3


def test_a_float_argument_does_not_compile_again():
    op, x = ow.op(lambda x, slope: surrogate(x, slope, "fast")), torch.randn(9, requires_grad=True)
    derivative(op(x, 2.0), x, 1)
    before = ow.cache_info().compiles
    assert_close(derivative(op(x, 3.0), x, 1), 1 / (1 + 3 * x * x))
    assert ow.cache_info().compiles == before


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_decorated", [False, True])
def test_autocast_reaches_backward_only_through_custom_bwd(is_decorated):
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x @ w

    def backward(ctx, grad):
        seen.append((grad.float() @ ctx.saved_tensors[0].T).dtype)
        return grad.float() @ ctx.saved_tensors[0].T, None

    seen, x, w = [], torch.randn(4, 8, requires_grad=True), torch.randn(8, 3)
    if is_decorated:
        forward = torch.amp.custom_fwd(forward, device_type="cpu")
        backward = torch.amp.custom_bwd(backward, device_type="cpu")
    product = function(forward, backward)
    with torch.autocast("cpu"):
        ours, theirs = ow.op(product.apply)(x, w), product.apply(x, w)
    assert_close(derivative(ours, x, 1), derivative(theirs, x, 1), atol=0.02, rtol=0.02)
    assert set(seen) == {torch.bfloat16 if is_decorated else torch.float32}


@pytest.mark.cpu_only
def test_torch_func_uses_the_backward():
    def body(x, y):
        return Scaled.apply(x, y)[0].sin().sum()

    x, y = torch.randn(2, 3, 5), torch.randn(5)
    ours, theirs = (torch.vmap(torch.func.grad(f, (0, 1)), (0, None))(x, y) for f in (ow.op(body), body))
    assert_close(ours, theirs)
    # PyTorch itself refuses a function without `setup_context` here.
    ours, halved = (torch.func.jvp(f, (y,), (y,))[1] for f in (ow.op(Softmax.apply), torch.nn.Softmax(0)))
    assert_close(ours, 2 * halved)


@pytest.mark.cpu_only
def test_other_threads_and_later_calls_keep_pytorchs_own():
    def elsewhere():
        x = torch.ones(2, requires_grad=True)
        found.append(derivative(checkpoint(Reversed.apply, x, use_reentrant=False), x, 1).tolist())

    def forward(ctx, x):
        thread.start()
        thread.join()
        return x * 2

    found, thread = [], threading.Thread(target=elsewhere)
    ow.op(function(forward).apply)(torch.ones(2))
    elsewhere()
    assert found == [[-2, -2]] * 2
    assert not any("apply" in vars(kind) for kind in Function.__mro__[1:2])


def layer(x, w, gain=1.0):
    return (x @ w).tanh() @ w.T * gain


def saved_elements(op, *args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.numel()), t)[1], lambda t: t):
        op(*args)
    return sum(sizes)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_keeps_the_gradients_and_saves_nothing_from_inside(use_reentrant):
    x, w = torch.randn(16, 8, requires_grad=True), torch.randn(8, 12, requires_grad=True)
    op = ow.op(lambda x, w: checkpoint(lambda x: layer(x, w), x, use_reentrant=use_reentrant))
    assert saved_elements(op, x, w) == x.numel() + w.numel() < saved_elements(ow.op(layer), x, w)
    assert_close(*(torch.autograd.grad(f(x, w), (x, w), x) for f in (op, layer)), atol=1e-4, rtol=1e-4)


def test_a_checkpoint_may_return_what_it_has_updated_and_its_views():
    def body(x, w, cache):
        def stored(x):
            y = layer(x, w)
            return cache.copy_(y.detach()), y, y[0]

        kept, y, row = checkpoint(stored, x, use_reentrant=False)
        y.mul_(2)
        return kept + row

    x, w, ours, theirs = torch.randn(4, 6), torch.randn(6, 5), torch.zeros(4, 6), torch.zeros(4, 6)
    assert_close(ow.op(body)(x, w, ours), body(x, w, theirs))
    assert_close(ours, theirs)


def test_functions_in_the_step_of_a_scan():
    def step(potential, current):
        potential = Softmax.apply(potential) + current
        spike = surrogate(potential - 0.5, 2.0, "fast")
        return potential * (1 - spike), spike

    def looped(currents):
        potential, spikes = currents[0], []
        for current in currents:
            potential, spike = step(potential, current)
            spikes.append(spike)
        return torch.stack(spikes)

    currents = torch.randn(30, 3, 5, dtype=torch.float64, requires_grad=True)
    results = ow.scan(step, currents[0], currents, dim=0)[1], looped(currents)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result, currents, currents) for result in results))


@pytest.mark.thorough
def test_checkpoints_nest_and_have_second_derivatives():
    def inner(x, w):
        y = checkpoint(layer, x, w, gain=0.5, use_reentrant=False)
        return {"y": Softmax.apply(y), "top": y.amax(-1), "place": y.argmax(-1), "same": x}

    def body(x, w):
        return checkpoint(inner, x, w, use_reentrant=False)

    assert_conforms(body, torch.randn(4, 6).double(), torch.randn(6, 5).double(), order=2)


def test_a_checkpoint_draws_the_same_numbers_again():
    layers = [torch.nn.Softmax(-1), torch.nn.Dropout(), torch.nn.Identity(), torch.nn.Identity()]
    x = torch.randn(8, 40, requires_grad=True)
    y = ow.op(lambda x: checkpoint_sequential(layers, 2, x, use_reentrant=False))(x)
    expected = F.softmax(x, -1) * (y != 0) * 2
    assert_close(*(torch.autograd.grad(result, x, x) for result in (y, expected)))


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_checkpoint_in_a_body_does_not_import_dynamo():
    program = (
        "import sys, torch, opwright as ow; from torch.utils.checkpoint import checkpoint;"
        "ow.op(lambda x: checkpoint(torch.sin, x, use_reentrant=False))(torch.ones(3));"
        "print('torch._dynamo' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == "False", done.stderr
