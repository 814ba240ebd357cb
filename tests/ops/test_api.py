import gc
import inspect
import os
import subprocess
import sys
import types
import weakref

import pytest
import torch
from torch.autograd import gradcheck
from torch.testing import assert_close

import opwright as ow


def gradient(f, *args, **kwargs):
    return torch.autograd.grad(f(*args, **kwargs).sum(), [a for a in args if getattr(a, "requires_grad", False)])


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


@pytest.fixture(params=["compiled", "eager"])
def either_mode(request, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_EAGER", str(int(request.param == "eager")))


def test_an_op_keeps_its_functions_name_signature_and_docstring():
    assert (ow.leaky_relu.__name__, ow.leaky_relu.__doc__) == ("leaky_relu", ow.leaky_relu.reference.__doc__)
    assert inspect.signature(ow.leaky_relu).parameters["alpha"].default == 0.02


def test_a_body_with_no_source_file_compiles():
    names = {"torch": torch}
    exec("def f(x):\n    return torch.sin(x) * 2", names)
    x = torch.randn(9)
    assert_close(ow.op(names["f"])(x), x.sin() * 2)


def test_builtins_modules_and_ops_without_tensors_compile():
    x, layer = torch.randn(3, 4), torch.nn.Linear(4, 2)
    assert_close(ow.op(torch.tanh)(x), x.tanh())
    assert_close(ow.op(layer)(x), layer(x))
    assert_close(ow.op(lambda n, step: torch.arange(n) * step)(4, 0.5), torch.arange(4) * 0.5)


def test_results_never_share_memory_with_arguments_or_each_other():
    x = torch.randn(4)
    results = ow.op(lambda x: (x, x, x[1:], x * 2, x * 2))(x)
    assert_close(results, (x, x, x[1:], x * 2, x * 2))
    assert len({t.untyped_storage().data_ptr() for t in (x, *results)}) == 6


@pytest.mark.usefixtures("either_mode")
class TestRegisteredBackward:
    def test_replaces_the_derived_gradient(self):
        f = ow.op(lambda x, y, k=2.0: (x * y).round())
        f.register_backward(lambda g, x, y, k: (g * y * k, None))
        x, y = leaf(1.0, 2.0), leaf(3.0, 4.0)
        f(x, y, k=10.0).sum().backward()
        assert (x.grad.tolist(), y.grad) == ([30, 40], None)

    def test_holds_inside_another_op_at_every_use(self):
        inner = ow.op(lambda x: x * x)
        inner.register_backward(lambda g, x: g * (x + 10))
        assert gradient(ow.op(lambda x: inner(inner(x)) + x), leaf(2.0))[0].item() == 14 * 12 + 1

    def test_gets_a_gradient_for_each_result(self):
        f = ow.op(lambda x: (x + 1, x + 2))
        f.register_backward(lambda g0, g1, x: g0 * 3 + g1 * 5)
        assert gradient(lambda x: f(x)[1], leaf(1.0))[0].item() == 5

    def test_is_summed_to_a_broadcast_arguments_shape(self):
        f = ow.op(lambda x, bias, scale=None: x + bias)
        f.register_backward(lambda g, x, bias, scale=None: (g, 2 * g))
        assert gradient(f, torch.ones(3, 2), leaf(0.0, 0.0))[0].tolist() == [6, 6]

    def test_leaves_captured_tensors_their_derived_gradient(self):
        weight, x = leaf(3.0), leaf(2.0)
        f = ow.op(lambda x: x * weight)
        f.register_backward(lambda g, x: g * 100)
        f(x).backward()
        assert (x.grad.item(), weight.grad.item()) == (100, 2)

    def test_is_differentiated_for_second_derivatives(self):
        f = ow.op(lambda x: x + 0)
        f.register_backward(lambda g, x: g * x**3)
        x = leaf(2.0)
        assert torch.autograd.grad(torch.autograd.grad(f(x), x, create_graph=True)[0], x)[0].item() == 12

    def test_may_call_its_own_op(self):
        f = ow.op(lambda x: x.exp())
        f.register_backward(lambda g, x: 2 * g * f(x))
        assert gradient(f, leaf(0.0))[0].item() == 2

    @pytest.mark.parametrize(
        "backward",
        [
            lambda g, x, b, a: g * b,
            lambda g, x, *, b: g * b,
            lambda g, x, **rest: g * rest["b"],
            lambda g, first, second, third: g * third,
            lambda g, *args: g * args[2],
        ],
    )
    def test_gets_arguments_by_name_or_in_order(self, backward):
        f = ow.op(lambda x, a=2.0, b=1.0: x * a * b)
        f.register_backward(backward)
        assert gradient(f, leaf(1.0), b=5.0, a=3.0)[0].item() == 5
        assert torch.func.grad(f)(torch.tensor(1.0)).item() == 1

    def test_that_is_not_implemented_raises_only_in_backward(self):
        def refuse(g, x):
            raise NotImplementedError("no gradient")

        inner = ow.op(lambda x: x.round())
        inner.register_backward(refuse)
        result = ow.op(lambda x: inner(x) + x)(leaf(1.25))
        assert result.item() == 2.25
        with pytest.raises(NotImplementedError, match="no gradient"):
            result.backward()

    def test_must_give_one_gradient_for_each_tensor(self):
        f = ow.op(lambda x, y: x * y)
        f.register_backward(lambda g, x, y: g)
        with pytest.raises(RuntimeError, match="1 gradients for 2 tensor arguments"):
            gradient(f, leaf(1.0), leaf(2.0))


def test_a_registered_backward_is_compiled_and_works_under_transforms():
    f = ow.op(lambda x, w: (x * w).sum(-1))
    f.register_backward(lambda g, x, w: (g[..., None] * w, g[..., None] * x))
    args = torch.randn(6, 7).double().requires_grad_(), torch.randn(7).double().requires_grad_()
    assert gradcheck(f, args, check_forward_ad=True)
    assert gradcheck(torch.func.vmap(f, (0, None)), args)
    result, before = f(*args).sum(), ow.cache_info().launches
    result.backward()
    assert ow.cache_info().launches == before + 1


def test_a_registered_gradient_of_the_wrong_shape_is_refused():
    f = ow.op(lambda x: x * 2)
    f.register_backward(lambda g, x: g[1:])
    with pytest.raises(RuntimeError, match=r"shape \[2\] for an argument of \[3\]"):
        f(leaf(1.0, 2.0, 3.0))


def test_eager_mode_runs_the_body_on_real_tensors(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_EAGER", "1")
    before = ow.cache_info()
    assert ow.op(lambda x: x * x.sum().item())(torch.ones(2)).tolist() == [2, 2]
    assert ow.cache_info() == before


class TestCheck:
    def test_passes_a_right_op_and_leaves_its_arguments_alone(self):
        x = torch.randn(5, 7, requires_grad=True)
        for tensor in (x, x.detach().half(), x.detach().double(), x[:0], x[0, 0]):
            ow.check(ow.op(lambda x, k: torch.where(x > 0, x.sqrt(), x) * k), tensor, k=2.0)
        assert x.grad is None

    def test_names_the_worst_element_of_a_wrong_gradient(self):
        f = ow.op(lambda x: x * x)
        f.register_backward(lambda g, x: torch.where(x == 7, g * 1000, 2 * g * x))
        with pytest.raises(ow.CheckError, match=r"gradient of `x` is wrong in 1 of 12.*\[1, 3\]"):
            ow.check(f, torch.arange(12.0).view(3, 4))

    def test_finds_a_small_error(self):
        f = ow.op(lambda x: x * x)
        f.register_backward(lambda g, x: g * x * 2.0001)
        with pytest.raises(ow.CheckError):
            ow.check(f, torch.randn(50))

    def test_finds_a_missing_gradient(self):
        f = ow.op(lambda x, y: x * y)
        f.register_backward(lambda g, x, y: (g * y, None))
        with pytest.raises(ow.CheckError, match="gradient of `y`"):
            ow.check(f, torch.randn(5), torch.randn(5))

    def test_finds_a_value_that_is_wrong_only_for_strided_arguments(self):
        with pytest.raises(ow.CheckError, match="output 0"):
            ow.check(ow.op(lambda x: x + x.is_contiguous()), torch.randn(6, 6).T)

    @pytest.mark.parametrize(
        ("body", "backward"),
        [
            (lambda x: torch.where(x > 0, x.sqrt(), x), lambda g, x: torch.where(x > 0, g * 0.5 / x.sqrt(), 7 * g)),
            (lambda x: x.exp(), lambda g, x: torch.where(x > 0, g * x.exp(), 0)),
        ],
    )
    def test_finds_errors_beside_nans_and_huge_values(self, body, backward):
        f = ow.op(body)
        f.register_backward(backward)
        with pytest.raises(ow.CheckError):
            ow.check(f, torch.linspace(-20, 20, 1000))

    @pytest.mark.parametrize(
        "body",
        [
            lambda x, w: (x * w).softmax(-1).sum(-1),
            lambda x, w: (x - x.mean(-1, keepdim=True)).sum(-1),
            lambda x, w: torch.nn.functional.cross_entropy(x, torch.arange(64), weight=w.abs()),
            lambda x, w: x.exp().mul_(w),
            lambda x, w: (x.view(torch.int32) & -65536).view(torch.float32) * w,
        ],
    )
    def test_passes_ops_that_cancel_or_that_pytorch_cannot_fully_differentiate(self, body):
        ow.check(ow.op(body), torch.randn(64, 300), torch.randn(300))

    def test_takes_only_ops(self):
        with pytest.raises(TypeError, match="Decorate"):
            ow.check(torch.sin, torch.ones(1))


def test_explain_tells_the_kernels_and_what_is_saved():
    text = ow.op(lambda x: x / x.sum(-1, keepdim=True)).explain(torch.randn(30, 200))
    assert "forward: 1 kernel\n  1. Row" in text
    assert "backward: 1 kernel\n  1. Row" in text
    assert "saved for backward: x float32[30, 200], `x.sum(-1, keepdim=True)`, the result of a sum, float32[30]" in text
    assert "backward: none" in ow.op(lambda x: x > 0).explain(torch.randn(3))


def test_source_is_valid_llvm_and_holds_nothing_of_the_ops_name():
    from llvmlite import binding

    def body(x):
        return x + 1

    body.__name__ = 'x"\n@evil ../..'
    f, before = ow.op(body), ow.cache_info()
    text = f.source(torch.arange(5))
    binding.parse_assembly(text).verify()
    assert "evil" not in text
    assert ow.cache_info() == before
    assert f(torch.arange(2)).tolist() == [1, 2]
    with pytest.raises(ow.OpwrightError, match="no target 'metal'"):
        f.source(torch.arange(5), target="metal")


def test_a_method_is_inspected_with_its_object_and_dies_with_it():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(5))

        @ow.op
        def forward(self, x):
            return x * self.weight

    layer, x = Layer(), torch.randn(5)
    assert_close(layer(x), layer.forward.reference(x))
    assert "Map" in layer.forward.explain(x)
    ow.check(layer.forward, x)
    reference = weakref.ref(layer)
    del layer
    gc.collect()
    assert reference() is None


def test_objects_made_for_one_call_are_not_kept():
    f, references = ow.op(lambda batch: batch.x * 2), []
    for _ in range(40):
        x = torch.randn(5)
        f(types.SimpleNamespace(x=x))
        references.append(weakref.ref(x))
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 10


def test_a_tensor_given_twice_takes_the_warm_path(monkeypatch):
    f, x = ow.op(lambda a, b: a * b), torch.randn(5)
    f(x, x)
    monkeypatch.setattr(f._caller, "call", None)
    assert_close((f(x, x), f(x, x + 1)), (x * x, x * (x + 1)))


def test_errors_name_the_users_file_and_line():
    def clipped(x):
        if x > 0:
            return x
        return -x

    with pytest.raises(
        ow.TraceError, match=rf"test_api.py:{clipped.__code__.co_firstlineno + 1}, in clipped.*torch.where"
    ):
        ow.op(clipped)(torch.ones(1))


def test_a_first_gradient_does_not_import_dynamo():
    program = (
        "import sys, torch, opwright as ow; ow.cube(torch.ones(3, requires_grad=True)).sum().backward();"
        "print(sorted({'torch._dynamo', 'sympy', 'rich'} & set(sys.modules)))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PATH": ""}, capture_output=True, text=True
    )
    assert done.stdout.strip() == "[]", done.stderr
