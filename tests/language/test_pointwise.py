"""Pointwise operators give PyTorch's values, dtypes and derivatives, at corners and special values too."""

import math
import sys

import pytest
import torch
from oracle import assert_all_conform, batches, formula, table

import opwright as ow

SMOOTH = table("""
    x.exp() ~ x.exp2() ~ x.expm1() ~ x.log() ~ x.log2() ~ x.log10() ~ x.log1p() ~ x.sqrt() ~ x.rsqrt() ~ x.reciprocal()
    x.sin() ~ x.cos() ~ x.tan() ~ x.asin() ~ x.acos() ~ x.atan() ~ x.sinh() ~ x.cosh() ~ x.tanh() ~ x.asinh()
    (x + 1).acosh() ~ x.atanh() ~ x.erf() ~ x.erfc() ~ x.sigmoid() ~ x.logit() ~ x.sinc() ~ x.deg2rad() ~ x.rad2deg()
    x.square() ~ x ** 3 ~ x ** 4 ~ x ** 7 ~ x ** -1 ~ x ** -2 ~ x ** 0.5 ~ x ** -0.5 ~ x ** 1.5 ~ x ** 0 ~ 2 ** x
    x + y ~ x - y ~ x * y ~ x / y ~ x ** y ~ 3 ** x ~ 1 - x ~ 2 / x ~ torch.add(x, y, alpha=2) ~ torch.rsub(x, y)
    x.atan2(y) ~ x.hypot(y) ~ x.logaddexp(y) ~ x.logaddexp2(y) ~ x.xlogy(y) ~ torch.special.xlog1py(x, y)
    x.lerp(y, 0.25) ~ x.lerp(y, x) ~ x.addcmul(x, y, value=2) ~ x.addcdiv(x, y, value=2) ~ x.float_power(2.5)
    F.silu(x) ~ F.gelu(x) ~ F.gelu(x, approximate="tanh") ~ F.mish(x) ~ F.softplus(x) ~ F.softplus(x, 2, 1)
    F.logsigmoid(x) ~ F.softsign(x) ~ F.tanhshrink(x)
""")
CORNERED = table("""
    x.abs() ~ -x ~ x.sign() ~ x.floor() ~ x.ceil() ~ x.trunc() ~ x.round() ~ x.round(decimals=1) ~ x.frac() ~ x.angle()
    x.maximum(y) ~ x.minimum(y) ~ x.fmax(y) ~ x.fmin(y) ~ x.clamp(-1, 1) ~ x.clamp(min=0) ~ x.clamp(max=y)
    x.clamp(y, y + 1) ~ x.clamp(1, -1) ~ x.copysign(y) ~ x.nan_to_num() ~ x.nan_to_num(1, 2, 3) ~ x.logit(0.25)
    F.relu(x) ~ F.relu6(x) ~ F.leaky_relu(x, 0.25) ~ F.elu(x) ~ F.selu(x) ~ F.celu(x, 2) ~ F.hardtanh(x) ~ F.rrelu(x)
    F.hardsigmoid(x) ~ F.hardswish(x) ~ F.hardshrink(x) ~ F.softshrink(x) ~ F.threshold(x, 1, 5)
    torch.where(x > 0, x, y) ~ x.where(x < y, 2.0) ~ x.masked_fill(y > 0, -1) ~ x % y ~ x.fmod(y)
    x.div(y, rounding_mode="floor") ~ x.div(y, rounding_mode="trunc")
""")
WITHOUT_GRADIENT = table("""
    x == y ~ x != y ~ x < y ~ x <= y ~ x > 0.5 ~ x >= y ~ x.isnan() ~ x.isinf() ~ x.isfinite() ~ x.isposinf()
    x.isneginf() ~ x.signbit() ~ x.isclose(y, 0.5, equal_nan=True) ~ x.logical_and(y) ~ x.logical_or(y) ~ x.bool()
    x.logical_xor(y) ~ x.logical_not() ~ x // y ~ x.heaviside(y) ~ x.half() ~ x.bfloat16() ~ x.double() ~ x.frexp()
    x.ldexp(y.nan_to_num(0, 0, 0).round())
""")
if sys.platform == "win32":  # C leaves the exponent of an infinity open, and Microsoft's library alone makes it -1
    WITHOUT_GRADIENT[WITHOUT_GRADIENT.index("x.frexp()")] = "x.frexp()[0], x.nan_to_num(0, 0, 0).frexp()"
INTEGER = table("""
    x + y ~ x - y ~ x * y ~ x / y ~ x // y ~ x % y ~ x.fmod(y) ~ x.div(y, rounding_mode="trunc") ~ -x ~ x.abs()
    x.sign() ~ x ** 3 ~ x ** (y & 3) ~ x & y ~ x | y ~ x ^ y ~ ~x ~ x << (y & 3) ~ x >> (y & 3) ~ x << y ~ x >> y
    x.maximum(y) ~ x.clamp(1, 9) ~ x.relu() ~ x.floor() ~ x < y ~ x == 3 ~ x + 200 ~ x * 0.5 ~ x.sqrt() ~ x.bool()
    x.to(torch.int8) ~ x.float() ~ x.isclose(y, 0.5) ~ x.gcd(y) ~ x.lcm(y) ~ 7 // y ~ 1 << (y & 3) ~ x > -1 ~ x < 300
""")
BOOLEAN = table("""
    x + y ~ x * y ~ x & y ~ x | y ~ x ^ y ~ ~x ~ x == y ~ x < y ~ x >= y ~ x.maximum(y) ~ x.minimum(y) ~ x + 1 ~ x * 0.5
    x / y ~ x.exp() ~ x.long() ~ torch.where(x, y, ~y) ~ x.masked_fill(y, True) ~ x.sign() ~ x.square() ~ x.signbit()
""")
CORNERS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, 3.0, -3.0, 6.0, 0.25, -7.25]
SPECIALS = [math.inf, -math.inf, math.nan, 100.0, -100.0, 0.0, -0.0, 1.0, -1.0, 0.5]
HALVES = [torch.bfloat16, torch.float16]


def first(formulas):
    return formulas[0]


def pairs(values, dtype):
    """Every value against every other, flat so that each pair's gradient stays apart."""
    return torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).T.contiguous()


@pytest.mark.parametrize("formulas", batches(SMOOTH), ids=first)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_smooth_operators_and_their_gradients(formulas, dtype):
    assert_all_conform(formulas, *(torch.rand(2, 37) * 0.9 + 0.05).to(dtype))


@pytest.mark.parametrize("formulas", batches(SMOOTH), ids=first)
def test_second_derivatives_of_smooth_operators(formulas):
    assert_all_conform(formulas, *(torch.rand(2, 19, dtype=torch.float64) * 0.9 + 0.05), order=2)


@pytest.mark.parametrize("formulas", batches(CORNERED), ids=first)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_corners_and_ties_take_pytorchs_side(formulas, dtype):
    assert_all_conform(formulas, *pairs(CORNERS, dtype))


@pytest.mark.parametrize("formulas", batches(SMOOTH + CORNERED + WITHOUT_GRADIENT, 24), ids=first)
def test_values_at_infinities_and_nans(formulas):
    assert_all_conform(formulas, *pairs(SPECIALS, torch.float32), order=0)


@pytest.mark.parametrize("dtype", [torch.float64, *HALVES], ids=str)
def test_comparisons_and_casts(dtype):
    assert_all_conform(WITHOUT_GRADIENT, *pairs(CORNERS + SPECIALS, dtype), order=0)


def test_the_sign_of_zero_is_kept():
    text = "-x, x.abs(), x * 2, x.ceil(), x.round(), x.trunc(), x.sqrt(), x.sin(), x.tanh(), x.expm1(), x.copysign(y)"
    x, y = pairs([0.0, -0.0, 0.25, -0.25], torch.float32)
    for got, expected in zip(ow.op(formula(text))(x, y), formula(text)(x, y), strict=True):
        assert torch.equal(got.signbit() | got.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_integer_operators_wrap_and_round_as_in_pytorch(dtype):
    x, y = pairs([-100, -7, -2, 1, 2, 3, 8, 64, 127], torch.int64).to(dtype)
    assert_all_conform(INTEGER, x, y, order=0)


def test_boolean_operators():
    assert_all_conform(BOOLEAN, *pairs([False, True], torch.bool), order=0)


@pytest.mark.parametrize(
    ("left", "right"),
    [("int32", "float16"), ("uint8", "int8"), ("bfloat16", "float16"), ("float32", "float64"), ("bool", "int16")],
)
def test_type_promotion_ranks_tensors_then_0d_tensors_then_numbers(left, right):
    formulas = table("x + y ~ x * y[1] ~ x[1] * y ~ x[1] / y[1] ~ x + 2 ~ x * 2.5 ~ torch.where(x > 1, x, y[1])")
    x, y = (torch.arange(1, 5).to(getattr(torch, name)) for name in (left, right))
    assert_all_conform([*formulas, "torch.cat([x, y])"], x, y, order=0)


def test_the_second_derivative_of_elu_at_zero_is_pytorchs():
    assert_all_conform(
        table("F.elu(x) ~ F.celu(x, 2.0) ~ F.selu(x)"), torch.tensor([0.0, -1, 1]), order=2, parameters="x"
    )


@pytest.mark.parametrize(("text", "reach", "allowed"), [("F.mish(x)", 25, 5e-7), ("x.sinc()", 1, 4e-6)])
def test_derivatives_do_not_cancel(text, reach, allowed):
    def derivatives(function, x):
        (first,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
        return torch.stack([first, *torch.autograd.grad(first.sum(), x)]).double()

    body, x = formula(text, "x"), torch.linspace(-reach, reach, 1000)
    assert (derivatives(ow.op(body), x.clone()) - derivatives(body, x.double())).abs().max() < allowed


def test_clamp_follows_pytorch_for_every_order_of_a_value_and_its_bounds():
    formulas = table("x.clamp(y, z) ~ x.clamp(0, 0) ~ x.clamp(1, -1) ~ x.clamp_min(y) ~ x.clamp_max(1)")
    levels = torch.tensor([-1.0, 0.0, 1.0])
    assert_all_conform(formulas, *torch.cartesian_prod(levels, levels, levels).T, parameters="x, y, z")
    with pytest.raises(RuntimeError, match="least one of"):
        ow.op(lambda x: x.clamp(None, None))(levels)
