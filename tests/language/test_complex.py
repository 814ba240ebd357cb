"""Complex tensors as arguments, results, captured tensors and intermediates."""

import math
from functools import lru_cache

import numpy as np
import pytest
import torch
from oracle import assert_all_conform, assert_conforms, batches, formula, table
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opwright as ow

# z and w are complex, and x is real. All have one shape.
POINTWISE = table("""
    z + w ~ z - w ~ z * w ~ z / w ~ -z ~ z * x ~ x - z ~ x / z ~ z / x ~ 1j * x ~ (2 - 1j) / z ~ 1 - z ~ z / 3
    z.add(w, alpha=2j) ~ torch.addcmul(z, w, x * 1j, value=0.5) ~ torch.addcdiv(z, w, z, value=1j) ~ z.lerp(w, 0.25)
    z.abs() ~ z.angle() ~ z.sgn() ~ z.conj() * w ~ z.conj_physical() ~ z.real * w.imag ~ z.conj().imag ~ z.conj()
    z.exp() ~ z.expm1() ~ z.exp2() ~ z.log() ~ z.log1p() ~ z.log2() ~ z.log10() ~ z.sqrt() ~ z.rsqrt() ~ z.reciprocal()
    z.sin() ~ z.cos() ~ z.tan() ~ z.sinh() ~ z.cosh() ~ z.tanh() ~ z.sigmoid() ~ z.square()
    z ** 3 ~ z ** -2 ~ z ** 0.5 ~ z ** 1.7 ~ z ** w ~ 2 ** z ~ x.abs() ** 1j ~ z ** 0
    torch.polar(x.abs(), x * 3) ~ torch.complex(x, x[0]) ~ 1j * torch.arange(z.shape[1]) * z
    torch.where(x > 0, z, w) ~ torch.where(x > 0, x, 1j) ~ z.masked_fill(x > 0, 2j) ~ z.detach() * w
    z == w ~ z != z ~ z.isnan() ~ z.isfinite() ~ z.isinf() ~ (z * 0).isreal() ~ torch.isclose(z, w, atol=1.5) ~ z.bool()
    z.to(torch.complex128) * x ~ x.cdouble() * z ~ x.type_as(z) ~ z * x.double() ~ z * x.long() ~ z[0, 0] * x.double()
""")
MOVES = table("""
    z.T ~ z.mH ~ z.H @ w ~ z[1:, ::2] ~ z[-1, None] ~ z.flatten() ~ z.reshape(-1, 2) ~ z.conj()[:, 1].unsqueeze(0)
    z.unbind(0) ~ z.split([1, 3], 1) ~ z[:1].expand(3, 4) ~ z.diagonal(1) ~ z.unfold(1, 2, 1) ~ x.view_as(z)
    torch.view_as_real(z * w) ~ torch.view_as_complex(x.view(3, 2, 2)) * z[:, :2] ~ z.conj().resolve_conj()
    torch.cat([z, x, w.conj()], 1) ~ torch.stack([z, w], -1) ~ z.flip(0).roll(1, 1) ~ z.repeat(2, 1) ~ z.tril()
    F.pad(z, (1, 2), value=1) ~ F.pad(z, (2, 0), 'circular') ~ z.diff() ~ z[0].diag() ~ torch.broadcast_tensors(x, z[0])
    z[x.argmax(0)] ~ z.gather(1, x.argmax(1, True)) ~ z.index_add(0, torch.tensor([2, 0, 2]), w) ~ z.conj().contiguous()
    torch.zeros_like(z) + w ~ z.new_ones(4) * w ~ torch.full((4,), 1j) * z ~ torch.tensor([1, 2j, 3, 4]) * x
    torch.eye(4, dtype=torch.cfloat)[:3] * z ~ torch.ones_like(z, dtype=torch.float32) * x
    torch.linspace(0, 3j, 4) * z
    y = z.clone(); y[0] = w[1]; y[1, :2] = 1j; y[2] *= x[0]; y ~ y = z * w; y.real.mul_(x); y.imag[0] = 2; y
    y = z.clone(); v = y.conj()[1]; v += w[0]; y.T[0] = 0; y, v * 2
    y = z.clone(); y.real += x; y.imag = 2; y ~ y = z.clone(); y.real = x[0]; y
    y = x * 2; torch.view_as_complex(y.view(3, 2, 2)).mul_(z[:, :2]); y
    y = z.clone(); y[x > 0] = 0; y.div_(w) ~ torch.empty_like(z).copy_(w[0])
    y = z.clone(); torch.view_as_real(y)[0] = 1; y
""")
REDUCTIONS = table("""
    z.sum() ~ z.sum(0, True) ~ z.mean(1) ~ (z * w.conj()).sum(-1).abs() ~ z.trace() ~ z.sum(0, dtype=torch.cdouble)
    z.prod() ~ z.prod(0) ~ z.prod(1, True) ~ z.cumsum(0) ~ z.cumprod(0) ~ z.conj().cumprod(1) ~ z[0, 1:].cumprod(0)
    z.norm() ~ torch.linalg.vector_norm(z, 1, 0) ~ z.var(0) ~ torch.std_mean(z) ~ F.normalize(z) ~ z.count_nonzero()
    z @ w.mT ~ z.T @ w[:, 0] ~ torch.vdot(z[0], w[0]) ~ torch.linalg.vecdot(z, w) ~ torch.outer(z[0], x[1])
    F.linear(z, w, z[:, 0]) ~ torch.addmm(z[:, 0], z, w.T, beta=1j, alpha=2)
    torch.kron(z, z.cos()) ~ torch.tensordot(z, w)
    torch.einsum('ij,kj,ik->j', z, w, z[:, :3]) ~ torch.einsum('...i,...i', z, w) ~ torch.einsum('ij->j', z)
    torch.einsum('ij,ij->ij', x, z) ~ F.conv1d(z[None], w[None, :, :2], z[0, :1]) ~ torch.linalg.cross(z.T, w.T)
""")


def operands(dtype=torch.complex64, shape=(3, 4)):
    return torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype.to_real())


FORMULAS = POINTWISE + MOVES + REDUCTIONS


@pytest.mark.parametrize("formulas", batches(FORMULAS[::5], 8), ids=lambda formulas: formulas[0])
def test_values_and_gradients_of_a_sample(formulas):
    assert_all_conform(formulas, *operands(), parameters="z, w, x")


@pytest.mark.thorough
@pytest.mark.parametrize("formulas", batches(FORMULAS), ids=lambda formulas: formulas[0])
def test_values_and_gradients(formulas):
    assert_all_conform(formulas, *operands(), parameters="z, w, x")


@pytest.mark.thorough
@pytest.mark.parametrize("formulas", batches(FORMULAS), ids=lambda formulas: formulas[0])
def test_second_derivatives_in_double_precision_of_conjugated_and_strided_tensors(formulas):
    z, w, x = operands(torch.complex128)
    assert_all_conform(formulas, z.conj(), w.T.contiguous().T, x, parameters="z, w, x", order=2)


@pytest.mark.thorough
def test_gradients_on_the_axes_and_at_zero():
    z = torch.tensor([2, -2, 3j, -3j, 1, 1e-3 + 1e-3j])
    formulas = table("z.sqrt() ~ z.log() ~ 1 / z ~ z.sgn() ~ z.sigmoid() ~ z ** 2.5 ~ (z * -1).angle() ~ z.tanh()")
    assert_all_conform(formulas, z, parameters="z", order=2)
    formulas = table("z.abs() ~ z.angle() ~ z.sgn() ~ z ** 2 ~ z.prod() ~ z.cumprod(0) ~ z.norm()")
    assert_all_conform(formulas, torch.tensor([1j, 0, 2 - 1j]), parameters="z")
    assert_all_conform(["z.abs()"], torch.tensor([1j, 0, 2 - 1j]), parameters="z", order=2)


def test_nothing_overflows_or_cancels_on_the_way():
    large, small = torch.tensor([3e30 + 4e30j, 1e-30 - 2e-30j]), torch.tensor([1e-6 + 2e-6j, -3e-4j])
    far = torch.tensor([200 + 1j, -200 + 2j, -30 + 1j])
    for text, z in [
        *((text, large) for text in ("z / z.flip(0).reciprocal()", "z.abs()", "z.sqrt()", "z.log()")),
        *((text, small) for text in ("z.expm1()", "z.log1p()", "z.tanh()")),
        *((text, far) for text in ("z.tanh()", "z.sigmoid()")),
    ]:
        body = formula(text, "z")
        found = ow.op(body)(z)
        assert_close(found, body(z.cdouble()).to(found.dtype), atol=0, rtol=1e-6, msg=text)


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (5, 37)])
def test_shapes(shape):
    formulas = table("z * w.exp() + x ~ z.sum() ~ (1 + z / 16).prod() ~ (1 + z / 16).cumprod(-1) ~ z[None]")
    assert_all_conform(formulas, *operands(shape=shape), parameters="z, w, x")


def test_lazy_conjugates_and_negations_are_told_apart(device):
    op, z = ow.op(lambda z: z * (1 + 2j)), torch.randn(9, dtype=torch.complex64)
    there = z.to(device)
    for _ in range(3):
        for view in (lambda t: t, torch.conj, torch._neg_view, lambda t: t.conj().imag, lambda t: t[1::2].conj()):
            assert_close(op(view(there)).cpu(), view(z) * (1 + 2j))


def rotary(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


def test_a_rotary_embedding_is_one_kernel_each_way(device):
    x, turns = torch.randn(2, 33, 48, requires_grad=True), torch.exp(1j * torch.randn(33, 24))
    there, moved = x.detach().to(device).requires_grad_(), turns.to(device)
    before = ow.cache_info().launches
    y = ow.op(rotary)(there, moved)
    (found,) = torch.autograd.grad(y, there, y)
    assert ow.cache_info().launches - before == 2
    assert_close(y.cpu(), rotary(x, turns))
    assert_close(found.cpu(), x)


@pytest.mark.thorough
def test_a_long_loop():
    def recurrence(decay, inputs):
        state, states = torch.zeros_like(decay), []
        for step in inputs:
            state = decay * state + step
            states.append(state.real)
        return torch.stack(states), state

    assert_conforms(recurrence, torch.polar(torch.rand(19), torch.randn(19)), torch.randn(24, 19))


def test_a_scan_has_complex_carries_inputs_and_outputs():
    def recurrence(decay, inputs):
        def step(state, x):
            state = decay * state + x
            return state.conj(), (state, state.abs())

        return ow.scan(step, inputs[0].conj(), inputs.conj(), dim=0)

    def looped(decay, inputs):
        state, states = inputs[0].conj(), []
        for x in inputs.conj():
            states.append(decay * state + x)
            state = states[-1].conj()
        return state, (torch.stack(states), torch.stack(states).abs())

    arguments = torch.polar(torch.rand(19), torch.randn(19)), torch.randn(40, 19, dtype=torch.complex64)
    arguments = [tensor.requires_grad_() for tensor in arguments]
    results = [f(*arguments) for f in (looped, recurrence, ow.op(recurrence))]
    gradients = [torch.autograd.grad((last * ys).imag.sum() + sizes.sum(), arguments) for last, (ys, sizes) in results]
    for found in (1, 2):
        assert_close(results[found], results[0], atol=1e-4, rtol=1e-4)
        assert_close(gradients[found], gradients[0], atol=1e-3, rtol=1e-3)


@pytest.mark.thorough
def test_captured_tensors_and_caches():
    @lru_cache
    def turns(n):
        return torch.exp(1j * torch.arange(n)).conj()

    layer, x = torch.nn.Linear(4, 3, dtype=torch.complex64), torch.randn(5, 4)
    op = ow.op(lambda x: layer(x * turns(4) * np.complex128(2j)).abs())
    for _ in range(3):
        assert_close(op(x), layer(x * torch.exp(-1j * torch.arange(4)) * 2j).abs())
    assert_close(turns(4), torch.exp(-1j * torch.arange(4)))
    ow.check(op, x)


def test_floats_and_sizes_stay_symbolic_beside_complex_numbers():
    def wave(x, rate):
        return torch.exp((0.1 - 2j * math.pi * rate) / x.shape[0] * x) * (1j * rate).imag

    op = ow.op(wave)
    op(torch.randn(70), 0.5)
    before, x = ow.cache_info().compiles, torch.randn(90)
    assert_close(op(x, 3.0), wave(x, 3.0))
    assert ow.cache_info().compiles == before


def test_repeated_calls_give_the_same_gradients():
    op, (z, w, x) = ow.op(lambda z, x: (z * x).conj()), operands()
    z.requires_grad_()
    for _ in range(3):
        assert_close(torch.autograd.grad(op(z.conj(), x), z, w)[0], w * x)
        with torch.no_grad():
            assert not op(z, x).requires_grad


def test_a_complex_argument_is_compiled_in():
    op, x = ow.op(lambda x, c: (x * torch.tensor(c).angle(), c)), torch.ones(2)
    for c in 2 * [1j, complex(-1, 0.0), complex(-1, -0.0)]:
        assert_close(op(x, c), (x * np.angle(c), c))


def test_random_numbers_have_unit_variance():
    z = ow.op(lambda x: torch.randn_like(x, dtype=torch.complex64))(torch.empty(40_000))
    assert_close(torch.view_as_real(z).T.cov(), torch.eye(2) / 2, atol=0.02, rtol=0)


def test_arguments_are_updated_in_place():
    def step(state, z):
        state[0] = 1j
        return state.mul_(z)

    op, z = ow.op(step), torch.randn(4, dtype=torch.complex64)
    for view in 2 * [lambda t: t, torch.conj]:
        ours, theirs = (view(z.flip(0)) for _ in range(2))
        assert op(ours, z) is ours
        assert_close(ours, step(theirs, z))


class Turned(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, x):
        ctx.save_for_backward(y := (z * x).conj())
        return y, z.exp()

    @staticmethod
    def backward(ctx, grad, unused):
        return (grad * ctx.saved_tensors[0]).conj() + unused, grad.imag


@pytest.mark.thorough
def test_gradients_that_are_given_by_hand():
    inner = ow.op(lambda z, x: z.conj() * x)
    inner.register_backward(lambda grad, z, x: ((grad * z).conj(), grad.imag))
    z, w, x = operands()
    assert_conforms(lambda z, x: Turned.apply(z.conj(), x)[0].sin(), z, x, order=2)
    assert_conforms(lambda z, w: checkpoint(lambda z: (z @ w.mH).sin() @ w, z, use_reentrant=False), z / 2, w / 2)
    z, x = z.requires_grad_(), x.requires_grad_()
    assert_close(torch.autograd.grad(inner(z.conj(), x), (z, x), w), (w * z.conj(), w.imag))


def mixed(z, x):
    return (z * x).exp().conj(), z.abs().sum()


@pytest.mark.thorough
@pytest.mark.cpu_only
def test_transforms_compile_and_export():
    op, (z, w, x) = ow.op(mixed), operands(torch.complex128)
    assert torch.autograd.gradcheck(op, (z[0].requires_grad_(), x[0].requires_grad_()), check_forward_ad=True)
    assert_close(torch.vmap(op, (1, None))(z, x[:, 0]), torch.vmap(mixed, (1, None))(z, x[:, 0]))
    assert_close(torch.func.jvp(op, (z, x), (w, x)), torch.func.jvp(mixed, (z, x), (w, x)))
    assert_close(torch.compile(lambda z, x: op(z * 2, x), backend="aot_eager", fullgraph=True)(z, x), mixed(z * 2, x))
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, z, x: op(z, x)})()
    assert_close(torch.export.export(model, (z, x)).module()(w, x), mixed(w, x))
    assert op(z.to("meta"), x.to("meta"))[0].dtype is torch.complex128


@pytest.mark.thorough
@pytest.mark.cpu_only
def test_an_op_between_complex_operators_under_the_compile_back_end():
    def loss(f, z, x):
        turned, size = f(z.conj(), x * 2)
        return (turned * 2j).imag.sum() + size

    op, (z, _, x) = ow.op(mixed), (tensor.requires_grad_() for tensor in operands())
    ours = torch.compile(lambda z, x: loss(op, z, x), backend="opwright", fullgraph=True)(z, x)
    assert_close(*(torch.autograd.grad(result, (z, x)) for result in (ours, loss(mixed, z, x))))


@pytest.mark.thorough
@pytest.mark.cpu_only
def test_check_explain_and_profile():
    op, (z, _, x) = ow.op(mixed), operands()
    ow.check(op, z.conj(), x)
    assert "grad(z)" in op.explain(z, x) and "grad(z)" in op.profile(z, x)
    wrong = ow.op(lambda z: z * z)
    wrong.register_backward(lambda grad, z: grad * 2 * z)  # it lacks the conjugate
    with pytest.raises(ow.CheckError, match="gradient"):
        ow.check(wrong, z)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("z.amax()", ow.TraceError, "`amax` is not supported for complex"),
        ("z.view(torch.float32)", ow.TraceError, "view_as_real"),
        ("x.half() * 1j", ow.TraceError, "float16"),
        ("z.scatter(0, x.long(), w, reduce='multiply')", ow.TraceError, "overwrite or to add"),
        ("z @ x.T", RuntimeError, "one dtype"),
        ("x.clone().mul_(z)", RuntimeError, "can't be cast"),
        ("y = x.clone(); y[0] = z[0]; y", RuntimeError, "complex"),
        ("x.imag", RuntimeError, "non-complex"),
        ("torch.view_as_complex(x)", RuntimeError, "size 2"),
        ("z + w.T", RuntimeError, "must match"),
    ],
)
def test_refusals(text, error, message):
    with pytest.raises(error, match=message):
        ow.op(formula(text, "z, w, x"))(*operands())
