import copy
import pickle
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from needs import needs_fork
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as ow


@ow.op
def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha


@ow.op
def normed(x, weight, scale=2.0):
    return F.layer_norm(x, x.shape[-1:], weight).softmax(-1) * scale


@ow.op
def pairwise(x, weight):
    squared = ((x[:, None] - (x * weight)[None]) ** 2).sum(-1)
    return torch.exp(-squared).sum(0), squared.min(1).values, squared.argmax(1)


OPS = [snake, normed, pairwise]


def arguments(dtype=torch.float64):
    return torch.randn(6, 5, dtype=dtype, requires_grad=True), (torch.rand(5, dtype=dtype) + 0.5).requires_grad_()


def loss_of(function):
    def loss(*args):
        result = function(*args)
        return sum(part.sin().sum() for part in (result[:2] if isinstance(result, tuple) else [result]))

    return loss


@pytest.mark.parametrize("f", OPS)
def test_first_and_second_derivatives_match_finite_differences(f):
    assert gradcheck(f, arguments(), check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(f, arguments(), check_fwd_over_rev=True)


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(loss_of(f), (0, 1)),
    "jacrev": lambda f: torch.func.jacrev(loss_of(f), (0, 1)),
    "jacfwd": lambda f: torch.func.jacfwd(loss_of(f), (0, 1)),
    "hessian": lambda f: torch.func.hessian(loss_of(f), 1),
    "forward over forward": lambda f: torch.func.jacfwd(torch.func.jacfwd(loss_of(f), 1), 1),
    "reverse over forward": lambda f: torch.func.jacrev(torch.func.jacfwd(loss_of(f), 1), 1),
    "vmap": lambda f: lambda x, w: torch.func.vmap(f, (2, None))(torch.stack([x, x + 1, x * x], 2), w),
    "vmap of one": lambda f: lambda x, w: torch.func.vmap(f, (None, 0))(x, w[None]),
    "vmap twice": lambda f: (
        lambda x, w: torch.func.vmap(torch.func.vmap(f, (0, None)), (None, 0))(
            torch.stack([x, -x]), torch.stack([w] * 3)
        )
    ),
    "per-sample gradients": lambda f: (
        lambda x, w: torch.func.vmap(torch.func.grad(loss_of(f), 1), (0, None))(torch.stack([x, x * x]), w)
    ),
    "gradient through vmap": lambda f: (
        lambda x, w: torch.autograd.grad(torch.func.vmap(loss_of(f), (0, None))(torch.stack([x, x * x]), w).sum(), w)
    ),
    "vectorised jacobian": lambda f: lambda *args: torch.autograd.functional.jacobian(loss_of(f), args, vectorize=True),
}


@pytest.mark.parametrize("f", [snake, pairwise])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_what_they_give_for_the_body(f, name):
    args = arguments()
    assert_close(TRANSFORMS[name](f)(*args), TRANSFORMS[name](f.reference)(*args))


def test_jacobian_and_tangent_of_a_doubling():
    double, x = ow.op(lambda x: 2 * x), torch.tensor([1.0, 2.0])
    assert torch.func.jacrev(double)(x).tolist() == [[2, 0], [0, 2]]
    assert torch.func.jvp(double, (x,), (torch.ones(2),))[1].tolist() == [2, 2]


def test_a_warm_op_still_sees_a_dual_tensor():
    x = torch.tensor([1.0, 2.0])
    ow.cube(x), ow.cube(x)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(ow.cube(forward_ad.make_dual(x, torch.ones(2)))).tangent.tolist() == [3, 12]


def test_grad_modes_are_followed_call_by_call():
    args = arguments()
    for _ in range(2):
        assert snake(*args).requires_grad
        with torch.no_grad():
            assert not snake(*args).requires_grad
        with torch.inference_mode():
            result = snake(*args)
            assert result.is_inference()
        assert_close(result, snake.reference(*args).detach())


def test_an_op_first_called_in_inference_mode_trains_later():
    f, x = ow.op(lambda x: x * x), torch.tensor([3.0], requires_grad=True)
    with torch.inference_mode():
        f(x)
    f(x).backward()
    assert x.grad.tolist() == [6]


def test_only_results_that_depend_on_a_trained_input_require_grad():
    f = ow.op(lambda a, b: (a * 2, b * 2, a > 0, a.detach()))
    assert [out.requires_grad for out in f(torch.ones(2, requires_grad=True), torch.ones(2))] == [True] + [False] * 3


def test_an_unused_result_adds_nothing_to_the_gradient():
    x = torch.tensor([-1.0, 4.0], requires_grad=True)
    ow.op(lambda x: (x * 3, x.sqrt()))(x)[0].sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_an_unused_argument_has_no_gradient():
    a, b = arguments()
    ow.op(lambda a, b: a * 2)(a, b).sum().backward()
    assert b.grad is None


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: x * w,
        lambda x, w: (x * w).sum(0) + x.prod(0),
        lambda x, w: F.layer_norm(x, (5,), w).softmax(0),
        lambda x, w: torch.cat([x, w[None]]),
        lambda x, w: x.T @ x + w[:0].sum(),
        lambda x, w: F.pad(x, (0, 0, 1, 1)).flatten()[:5] * w,
    ],
)
def test_an_empty_batch_has_gradients(body):
    args = torch.empty(0, 5, requires_grad=True), torch.randn(5, requires_grad=True)
    found, expected = ow.op(body)(*args), body(*args)
    assert_close((found, torch.autograd.grad(found.sum(), args)), (expected, torch.autograd.grad(expected.sum(), args)))


def test_changing_a_saved_input_before_backward_raises():
    x = arguments()[0] * 1
    result = ow.cube(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_an_input_that_backward_does_not_read_may_change():
    leaf = arguments()[0]
    x = leaf * 1
    result = ow.op(lambda x: x * 3)(x)
    x.add_(1)
    result.mul_(2).sum().backward()
    assert_close(leaf.grad, torch.full_like(leaf, 6))


def test_swapping_a_saved_tensor_for_a_smaller_one_raises():
    x = torch.randn(1000, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t[:3]):
        result = ow.cube(x)
    with pytest.raises(RuntimeError, match=r"shape \[1000\]"):
        result.sum().backward()


def test_a_tensor_whose_storage_was_freed_raises():
    x = torch.randn(1000)
    ow.cube(x), ow.cube(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        ow.cube(x)


def test_lazy_negations_and_zeros_are_read_as_their_values():
    x = torch.randn(7)
    ow.cube(x), ow.cube(x)
    assert_close(ow.cube(torch.complex(x, x).conj().imag), -(x**3))
    assert_close(ow.cube(torch._efficientzerotensor(7)), torch.zeros(7))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_the_op(use_reentrant):
    args = arguments()
    expected = torch.autograd.grad(normed.reference(*args).sin().sum(), args)
    checkpoint(normed, *args, use_reentrant=use_reentrant).sin().sum().backward()
    assert_close([arg.grad for arg in args], list(expected))


def test_autocast_applies_to_the_body_as_in_pytorch():
    f = ow.op(lambda x, w: (x * w, (x @ x.T).relu()))
    args = arguments(torch.float32)
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            found, expected = f(*args), f.reference(*args)
        assert_close(found, expected)
    with torch.autocast("cpu"):
        assert torch.autograd.grad(f(*args)[1].sum(), args[0])[0].dtype is torch.float32


def test_an_autocast_block_inside_a_body_is_obeyed():
    def body(x):
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        with torch.autocast("cpu", torch.float16):
            return exact, x @ x

    x = torch.randn(4, 4)
    with torch.autocast("cpu"):
        assert_close(ow.op(body)(x), body(x))


def test_a_sparse_gradient_is_accepted():
    x = torch.randn(4, 6, requires_grad=True)
    F.embedding(torch.tensor([0, 1]), ow.cube(x), sparse=True).sum().backward()
    assert_close(x.grad, 3 * x**2 * torch.tensor([[1], [1], [0], [0]]))


def test_a_subclass_is_kept_and_its_overrides_are_obeyed():
    class Tagged(torch.Tensor):
        pass

    class Contrary(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(torch.cos if func is torch.sin else func, types, args, kwargs)

    f, x = ow.op(lambda x: torch.sin(x)), torch.zeros(3)
    assert [type(f(x.as_subclass(Tagged))) for _ in range(2)] == [Tagged] * 2
    with pytest.warns(UserWarning, match="subclass Contrary"):
        assert f(x.as_subclass(Contrary)).tolist() == [1] * 3


def test_the_default_dtype_is_followed():
    f, x = ow.op(lambda x: x / 2), torch.arange(3)
    assert f(x).dtype is f(x).dtype is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert f(x).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_meta_tensors_give_shapes_and_compile_nothing():
    x, weight = (torch.empty(shape, device="meta", requires_grad=True) for shape in ((7, 5), (5,)))
    before = ow.cache_info()
    results = pairwise(x, weight)
    results[0].sum().backward()
    assert [(r.device.type, r.shape, r.dtype) for r in results[1:]] == [
        ("meta", (7,), x.dtype),
        ("meta", (7,), torch.int64),
    ]
    assert weight.grad.shape == (5,)
    assert ow.cache_info() == before


def test_meta_and_cpu_tensors_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        snake(torch.empty(3, device="meta"), torch.ones(3))


def test_without_a_back_end_the_body_runs_in_pytorch_with_one_warning():
    f, sparse = ow.op(lambda x: x * 2), torch.eye(3).to_sparse()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [f(sparse) for _ in range(3)]
    assert [str(warning.message)[:24] for warning in caught] == ["Opwright has no back end"]
    assert_close(results[-1].to_dense(), 2 * torch.eye(3))


def test_another_device_runs_the_body_in_pytorch():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(), pytest.warns(UserWarning, match="the device cuda"):
        assert ow.op(lambda x: x * 2)(torch.empty(3, device="cuda")).device.type == "cuda"


def test_results_and_gradients_follow_their_inputs_layout():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    result = ow.cube(x)
    assert result.stride() == x.stride()
    assert torch.autograd.grad(result, x, torch.ones(result.shape))[0].stride() == x.stride()
    assert ow.op(lambda x: (x * 2).contiguous())(x).is_contiguous()


def scaled(x, scale):
    return x * scale


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.rand(5) + 0.5)
        self.by_name, self.by_function, self.by_method = snake, ow.op(scaled), ow.op(self.shifted)

    def shifted(self, x):
        return x + self.alpha

    @ow.op
    def method(self, x):
        return x * self.alpha

    def forward(self, x):
        return self.method(self.by_method(self.by_function(self.by_name(x, self.alpha), 2.0)))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copied_module_uses_its_own_parameters(clone):
    layer, x = Layer(), torch.randn(4, 5)
    layer(x)
    copied = clone(layer)
    with torch.no_grad():
        copied.alpha.add_(1)
    assert_close(copied(x), (snake.reference(x, copied.alpha) * 2 + copied.alpha) * copied.alpha)
    copied(x).sum().backward()
    assert layer.alpha.grad is None
    assert copied.alpha.grad is not None


def test_threads_may_compile_and_call_one_op_at_once():
    f = ow.op(lambda x, k: (x.softmax(-1) * k).sin())
    failures, barrier = [], threading.Barrier(6)

    def work(number):
        try:
            barrier.wait()
            for size in (5, 40 + number, 9000):
                x = torch.randn(8, size, requires_grad=True)
                found, expected = f(x, number % 2 + 1), f.reference(x, number % 2 + 1)
                assert_close(found, expected)
                assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), x))
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


@needs_fork
def test_forked_dataloader_workers_may_call_and_compile_ops():
    items = [torch.full((300_000,), float(n)) for n in range(4)]
    ow.cube(items[0])  # the parent has used its threads before it forks
    fresh = ow.op(lambda x: x.mean() + 0.25)
    loader = torch.utils.data.DataLoader(
        items, None, num_workers=2, collate_fn=lambda x: fresh(ow.cube(x)), timeout=120, multiprocessing_context="fork"
    )
    assert [float(item) for item in loader] == [0.25, 1.25, 8.25, 27.25]
