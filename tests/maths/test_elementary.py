import math

import numpy as np
import pytest
import torch
from maths.oracle import TARGETS, assert_within, edges, interpreted, samples

import opwright as ow
from opwright.codegen.maths import expand
from opwright.ir import elementary
from opwright.ir.dtypes import FLOAT32
from opwright.ir.expressions import Apply, Scalar
from opwright.ir.interpreter import evaluate
from opwright.ir.node import postorder
from opwright.ir.primitives import cast

UNARY = [
    *("exp", "exp2", "expm1", "sigmoid", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
]
OPERANDS = dict.fromkeys(UNARY, 1) | dict.fromkeys(["pow", "atan2", "hypot", "fmod", "nextafter"], 2)

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def exact(name, *inputs):
    """PyTorch in float64, except where that overflows or underflows on the way."""
    if name == "nextafter":
        return torch.nextafter(*inputs).double()
    wide = [x.double() for x in inputs]
    if name == "sigmoid":
        return torch.where(wide[0] < -40, wide[0].exp(), wide[0].sigmoid())
    if name in ("fmod", "sinh", "cosh", "log1p", "tan"):
        with np.errstate(all="ignore"):
            return torch.from_numpy(getattr(np, name)(*(x.numpy() for x in wide)))
    return getattr(torch, name)(*wide)


def compiled(name):
    function = getattr(torch, name)
    return ow.op(lambda *operands: function(*operands))


def limit(name):
    return 0 if name in ("fmod", "nextafter") else 4


@each_dtype
@pytest.mark.parametrize("name", OPERANDS)
def test_compiled_function_is_within_four_ulp(name, dtype):
    inputs = samples(dtype, 20_000, OPERANDS[name])
    assert_within(limit(name), compiled(name)(*inputs), exact(name, *inputs), *inputs)


@each_target
@each_dtype
@pytest.mark.parametrize("name", [name for name in OPERANDS if name != "pow"])
def test_expansion_for_any_target_is_within_four_ulp(name, dtype, target):
    inputs = samples(dtype, 5_000 if dtype is torch.float32 else 25, OPERANDS[name])
    assert_within(limit(name), interpreted(name, target, *inputs), exact(name, *inputs), *inputs)


def powers_across_the_range(dtype, count):
    """Bases and exponents whose powers run from underflow to overflow, where an error in y ln x counts most."""
    uniform = torch.rand(2, count, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    base = (2 ** (uniform[0] * 4 - 2)).to(dtype)
    return base, ((uniform[1] * 2.2 - 1.2) * math.log(torch.finfo(dtype).max) / base.log()).to(dtype)


@each_dtype
def test_pow_is_accurate_for_large_exponents(dtype):
    inputs = powers_across_the_range(dtype, 200_000)
    assert_within(2, compiled("pow")(*inputs), exact("pow", *inputs), *inputs)


@each_target
@each_dtype
def test_pow_for_any_target(dtype, target):
    inputs = powers_across_the_range(dtype, 20_000 if dtype is torch.float32 else 200)
    assert_within(2, interpreted("pow", target, *inputs), exact("pow", *inputs), *inputs)


@each_dtype
@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, 3.0, 0.5, -0.5, -1.0, -2.0, 4.0, -3.0, 1.5, math.inf, math.nan])
def test_pow_with_a_float_argument(exponent, dtype):
    (x,) = samples(dtype, 2_000)
    expected = exact("pow", x, torch.full_like(x, exponent)) if abs(exponent) != 0.5 else x.double() ** exponent
    assert_within(4, compiled("pow")(x, exponent), expected, x)


def test_results_that_float32_can_hold_are_exact():
    base, exponent = torch.meshgrid(torch.arange(-10.0, 11), torch.arange(8.0), indexing="ij")
    assert torch.equal(compiled("pow")(base, exponent), base.long().pow(exponent.long()).float())
    whole = torch.arange(-149.0, 128)
    assert torch.equal(compiled("exp2")(whole), whole.double().exp2().float())
    assert torch.equal(compiled("log2")(whole.double().exp2().float()), whole)
    assert compiled("log10")(torch.tensor([10.0**n for n in range(11)])).tolist() == list(range(11))


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_trigonometry_is_accurate_beside_multiples_of_half_pi(name):
    x = (torch.arange(400_000, dtype=torch.float64) * (math.pi / 2)).float()
    assert_within(4, compiled(name)(x), exact(name, x), x)


@pytest.mark.parametrize("name", ["tanh", "erf", "sigmoid"])
def test_bounded_functions_reach_one_and_stay_there(name):
    y = compiled(name)(torch.linspace(2, 40, 100_000))
    assert y.max() == 1
    assert (y[50_000:] == 1).all()


@pytest.mark.parametrize("name", ["sin", "log", "exp"])
def test_an_unusual_lane_does_not_change_its_neighbours(name):
    x = torch.linspace(0.1, 50, 8 * len(edges(torch.float32)))
    mixed = x.clone()
    mixed[::8] = edges(torch.float32)
    assert torch.equal(compiled(name)(mixed).view(-1, 8)[:, 1:], compiled(name)(x).view(-1, 8)[:, 1:])


@each_target
def test_sin_and_cos_share_nearly_all_their_work(target):
    x = cast(Scalar(0), FLOAT32)
    sine, cosine = (set(postorder([expand(f(x), target)])) for f in (elementary.sin, elementary.cos))
    assert sum(isinstance(node, Apply) for node in cosine - sine) < 10


@each_target
def test_exp_of_a_masked_score_has_no_subnormal_step(target):
    scores = np.array([-math.inf, -1e30, -1e4, -200, -105, -80, -1, 0])
    for node in postorder([expand(elementary.exp(cast(Scalar(0), FLOAT32)), target)]):
        if isinstance(node, Apply) and node.dtype is FLOAT32:
            size = abs(evaluate(node, {Scalar(0): scores}))
            assert not ((size > 0) & (size < np.finfo(np.float32).tiny)).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY)
def test_every_float32_is_within_four_ulp(name):
    function = compiled(name)
    for start in range(-(2**31), 2**31, 2**20):
        x = torch.arange(start, start + 2**20).int().view(torch.float32)
        assert_within(4, function(x), exact(name, x), x)
