import bisect
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from library.comparison import launches, quick

import opwright as ow

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str)
FORMATS = [(1, 0), (2, 1), (4, 3), (5, 2), (5, 10), (8, 0), (8, 7), (8, 22), (8, 23)]
EVERY_FORMAT = [(e, m) for e in range(1, 9) for m in range(24)]


class Values:
    """The format's non-negative values in order, each decoded from its bit pattern. All are exact as Python floats."""

    def __init__(self, exponent_bits, mantissa_bits):
        self.exponent_bits, self.mantissa_bits = exponent_bits, mantissa_bits

    def __len__(self):
        return 2 ** (self.exponent_bits + self.mantissa_bits)

    def __getitem__(self, code):
        field, mantissa = divmod(code, 2**self.mantissa_bits)
        fraction, bias = mantissa / 2**self.mantissa_bits, 2 ** (self.exponent_bits - 1)
        return math.ldexp(1 + fraction, field - bias) if field else math.ldexp(fraction, 1 - bias)

    def around(self, magnitude):
        above = min(bisect.bisect_left(self, magnitude), len(self) - 1)
        return self[above if self[above] <= magnitude else above - 1], self[above]

    def largest_in(self, dtype):
        candidate = self.around(torch.finfo(dtype).max)[0]
        rounded = torch.tensor(candidate, dtype=torch.float64).to(dtype)
        return (rounded if rounded.item() <= candidate else rounded.nextafter(torch.zeros_like(rounded))).item()

    def neighbours(self, x):
        top = self.largest_in(x.dtype)
        return [(value, *self.around(value)) for value in x.double().abs().clamp(max=top).tolist()]

    def nearest(self, x):
        found = [a if 2 * Fraction(v) <= Fraction(a) + Fraction(b) else b for v, a, b in self.neighbours(x)]
        return torch.tensor(found, dtype=torch.float64).copysign(x.double())


def hard_inputs(values, dtype):
    """Values of the format and ties between them, the floats on either side of both, and the ends of the ranges."""
    last, normal, info = len(values) - 1, 2**values.mantissa_bits, torch.finfo(dtype)
    codes = [0, 1, 2, normal - 1, normal, 2 * normal - 1, last - 1, last, *torch.randint(last, (24,)).tolist()]
    special = [values[code] for code in codes] + [(values[code] + values[code + 1]) / 2 for code in codes]
    x = torch.tensor([*special, info.max, info.tiny, info.tiny * info.eps, math.inf], dtype=torch.float64).to(dtype)
    x = torch.cat([x, x.nextafter(torch.zeros_like(x)), x.nextafter(torch.full_like(x, math.inf))])
    return torch.cat([x, -x, torch.randn(32).to(dtype)])


def assert_nearest(quantise, bits, dtype):
    values = Values(*bits)
    x = hard_inputs(values, dtype)
    found, expected = quantise(x, *bits, "nearest"), values.nearest(x)
    assert found.dtype is dtype
    assert found.tolist() == expected.tolist() and torch.equal(found.signbit(), x.signbit())


def test_the_table_of_e2m1():
    assert [Values(2, 1)[code] for code in range(8)] == [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]


def test_known_values():
    assert ow.quantise_fpx(torch.tensor(0.2), exponent_bits=2, mantissa_bits=1, rounding="nearest").item() == 0.25
    assert ow.quantise_fpx(torch.tensor([1e9, -math.inf]), 5, 2).tolist() == [57344, -57344]
    assert ow.quantise_fpx(torch.tensor([0.125, 1.75, -2.5]), 2, 1, "nearest").tolist() == [0, 1.5, -2]


@DTYPES
@pytest.mark.parametrize("bits", FORMATS, ids=str)
def test_nearest_matches_the_table_of_values(bits, dtype):
    assert_nearest(ow.quantise_fpx, bits, dtype)


@pytest.mark.slow
@DTYPES
def test_nearest_matches_the_table_in_every_format(dtype):
    for bits in EVERY_FORMAT:
        assert_nearest(ow.quantise_fpx, bits, dtype)


@DTYPES
@pytest.mark.parametrize("bits", FORMATS, ids=str)
def test_the_body_is_exact_in_pytorch_too(bits, dtype, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_EAGER", "1")
    count, _ = launches(lambda: assert_nearest(ow.quantise_fpx.reference, bits, dtype))
    assert count == 0


@quick
@given(st.sampled_from(EVERY_FORMAT), st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]))
def test_stochastic_rounding_gives_a_neighbour(bits, dtype):
    values = Values(*bits)
    x = hard_inputs(values, dtype)
    found = ow.quantise_fpx(x, *bits)
    assert all(q in pair for q, (_, *pair) in zip(found.abs().tolist(), values.neighbours(x), strict=True))
    assert torch.equal(found.signbit(), x.signbit())


@DTYPES
def test_stochastic_rounding_is_unbiased(dtype):
    x, draws = torch.tensor([0.001, 0.2, -0.6, 1.0, 1.0078125, -1.99, 2.9]).to(dtype), 200_000
    means = ow.quantise_fpx(x[:, None].expand(-1, draws), 2, 1).double().mean(1).abs().tolist()
    for mean, (value, below, above) in zip(means, Values(2, 1).neighbours(x), strict=True):
        assert abs(mean - value) <= 5 * math.sqrt((value - below) * (above - value) / draws)


def test_stochastic_rounding_follows_the_seed():
    x = torch.rand(500)
    torch.manual_seed(1)
    first, second = ow.quantise_fpx(x, 2, 1), ow.quantise_fpx(x, 2, 1)
    torch.manual_seed(1)
    assert torch.equal(ow.quantise_fpx(x, 2, 1), first) and not torch.equal(first, second)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_every_nan_stays_nan(rounding):
    patterns = torch.tensor([0x7FC00000, 0x7F800001, 0x7FFFFFFF, -1] * 5, dtype=torch.int32)
    assert ow.quantise_fpx(patterns.view(torch.float32), 4, 3, rounding).isnan().all()


def test_an_empty_tensor():
    assert ow.quantise_fpx(torch.empty(0, 3), 4, 3).shape == (0, 3)


@pytest.mark.parametrize(
    ("f", "options", "rounds_value", "rounds_gradient"),
    [
        (ow.quantise_fpx_ste, {}, True, False),
        (ow.quantise_fpx_grad, {}, False, True),
        (ow.quantise_fpx, {"bwd": True}, True, True),
        (ow.quantise_fpx, {"fwd": False, "bwd": False}, False, False),
    ],
)
def test_the_value_and_the_gradient_are_rounded_as_asked(f, options, rounds_value, rounds_gradient):
    x, upstream, values = (torch.randn(50) * 3).requires_grad_(), torch.randn(50) * 3, Values(2, 1)
    y = f(x, 2, 1, "nearest", **options)
    y.backward(upstream)
    assert y.tolist() == (values.nearest(x.detach()) if rounds_value else x).tolist()
    assert x.grad.tolist() == (values.nearest(upstream) if rounds_gradient else upstream).tolist()
    ow.check(f, x, 2, 1, "nearest", **options)


def test_a_stochastic_gradient_is_unbiased_and_independent_of_the_value():
    x = torch.full((100_000,), 1.25, requires_grad=True)
    y = ow.quantise_fpx(x, 2, 1, bwd=True)
    y.backward(x.detach())
    assert x.grad.unique().tolist() == [1, 1.5]
    assert x.grad.mean().item() == pytest.approx(1.25, abs=0.005)
    assert (x.grad == y).float().mean().item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("eager", ["0", "1"])
@pytest.mark.parametrize("wrap", [lambda f: f, ow.op], ids=["alone", "inside an op"])
def test_without_bwd_the_gradient_stops(wrap, eager, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_EAGER", eager)
    x = torch.ones(6, requires_grad=True)
    y = wrap(lambda x: ow.quantise_fpx(2 * x, 2, 1, "nearest") + x)(x)
    y.sum().backward()
    assert y.tolist() == [3] * 6 and x.grad.tolist() == [1] * 6


@pytest.mark.parametrize("fwd", [True, False])
def test_without_bwd_backward_runs_and_leaves_no_gradient(fwd):
    x = torch.ones(6, requires_grad=True)
    ow.quantise_fpx(x, 4, 3, fwd=fwd).sum().backward()
    assert x.grad is None
    (ow.quantise_fpx(x, 4, 3, fwd=fwd).sum() + x.sum()).backward()
    assert x.grad.tolist() == [1] * 6
    ow.check(ow.quantise_fpx, x, 4, 3, "nearest", fwd)


def test_without_bwd_other_tensors_of_the_op_still_have_gradients():
    w = torch.ones(3, requires_grad=True)
    ow.op(lambda x, w: ow.quantise_fpx(x, 2, 1, "nearest") * w)(torch.full((3,), 0.2), w).sum().backward()
    assert w.grad.tolist() == [0.25] * 3


def test_it_fuses_into_another_op():
    f, x = ow.op(lambda x: ow.quantise_fpx_ste(x * 8, 4, 3) / 8), torch.randn(40, requires_grad=True)
    forward, y = launches(lambda: f(x))
    backward, _ = launches(lambda: y.backward(torch.ones(40)))
    assert (forward, backward) == (1, 1) and x.grad.tolist() == [1] * 40


@pytest.mark.parametrize("f", [ow.quantise_fpx, ow.quantise_fpx_ste, ow.quantise_fpx_grad], ids=repr)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("exponent_bits", bits) for bits in (9, 0, 2.5)),
        *(("mantissa_bits", bits) for bits in (24, -1)),
        ("rounding", "up"),
    ],
)
def test_a_bad_setting_is_quoted(f, name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        f(torch.ones(3), **{"exponent_bits": 4, "mantissa_bits": 3, name: value})


def test_integers_are_refused():
    with pytest.raises(TypeError, match="floating-point"):
        ow.quantise_fpx(torch.arange(3), 4, 3)
