import math
from functools import partial

import pytest
import torch
from maths.oracle import TARGETS, interpreted
from torch import special
from torch.testing import assert_close

import opwright as ow
from opwright.ir.expressions import PRIMITIVES

# The interval of each operand.
DIFFERENTIABLE = {
    "gammaln": [(-12, 40)],
    "digamma": [(-12, 40)],
    "erfinv": [(-1, 1)],
    "erfcx": [(-6, 40)],
    "ndtr": [(-10, 10)],
    "ndtri": [(0, 1)],
    "log_ndtr": [(-40, 10)],
    "entr": [(0, 5)],
    **dict.fromkeys(["i0", "i0e", "i1", "i1e"], ((-20, 20),)),
    "zeta": [(1.1, 12), (0.1, 30)],
    **dict.fromkeys(["gammainc", "gammaincc"], ((0.01, 40), (0.01, 60))),
}
DOMAINS = DIFFERENTIABLE | {
    **dict.fromkeys(["bessel_j0", "bessel_j1", "spherical_bessel_j0", "airy_ai"], ((-30, 30),)),
    **dict.fromkeys(["modified_bessel_i0", "modified_bessel_i1"], ((-20, 20),)),
    **dict.fromkeys(["bessel_y0", "bessel_y1", "modified_bessel_k0", "modified_bessel_k1"], ((0, 12),)),
    **dict.fromkeys(["scaled_modified_bessel_k0", "scaled_modified_bessel_k1"], ((0, 12),)),
}
PRIMITIVE_OF = {name: name for name in DOMAINS if name in PRIMITIVES} | {
    "gammaln": "lgamma",
    "gammainc": "igamma",
    "gammaincc": "igammac",
    **{f"bessel_{name}": name for name in ("j0", "j1", "y0", "y1")},
    **{f"scaled_modified_bessel_{name}": f"{name}e" for name in ("k0", "k1")},
}
# PyTorch gets only about six digits of these right, even in float64.
ROUGH_IN_PYTORCH = ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "airy_ai"]
POLYNOMIALS = [name for name in special.__all__ if "_polynomial_" in name]

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])


def compiled(function):
    return ow.op(lambda *operands: function(*operands))


def points(intervals, count, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.empty(count, dtype=dtype).uniform_(low, high, generator=generator) for low, high in intervals]


def assert_agrees(function, *inputs, actual=None, **tolerances):
    expected = function(*(x.double() for x in inputs)).to(inputs[0].dtype)
    assert_close(compiled(function)(*inputs) if actual is None else actual, expected, equal_nan=True, **tolerances)


@each_dtype
@pytest.mark.parametrize("name", DOMAINS)
def test_values_agree_with_pytorch(name, dtype):
    edges = torch.tensor(
        [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, 1e-30, 1e6, math.inf, -math.inf, math.nan], dtype=dtype
    )
    inputs = points(DOMAINS[name], 5_000, dtype)
    grids = torch.meshgrid([edges if len(inputs) == 1 else edges[:9]] * len(inputs), indexing="ij")
    inputs = [torch.cat([x, grid.flatten()]) for x, grid in zip(inputs, grids, strict=True)]
    tolerances = {"atol": 1e-5, "rtol": 1.3e-6} if name in ROUGH_IN_PYTORCH else {}
    assert_agrees(getattr(special, name), *inputs, **tolerances)


@pytest.mark.parametrize("name", ROUGH_IN_PYTORCH)
def test_float64_values_agree_with_the_defining_integral(name):
    (x,) = points(DOMAINS[name], 300)
    expected = torch.from_numpy(PRIMITIVES[PRIMITIVE_OF[name]].reference(x.numpy()))
    assert_close(compiled(getattr(special, name))(x), expected, atol=1e-12, rtol=1e-12)


@pytest.mark.parametrize("name", PRIMITIVE_OF)
def test_portable_expansion_and_reference_agree_with_pytorch(name):
    inputs, primitive = points(DOMAINS[name], 40, torch.float32), PRIMITIVE_OF[name]
    assert_agrees(getattr(special, name), *inputs, actual=interpreted(primitive, TARGETS["portable"], *inputs))
    reference = torch.from_numpy(PRIMITIVES[primitive].reference(*(x.numpy() for x in inputs)))
    assert_agrees(getattr(special, name), *inputs, actual=reference.float())


def two_derivatives(function, *inputs):
    """With respect to the last operand."""
    x = inputs[-1].clone().requires_grad_()
    (first,) = torch.autograd.grad(function(*inputs[:-1], x).sum(), x, create_graph=True)
    return first, *torch.autograd.grad(first.sum(), x)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_first_and_second_derivatives_agree_with_pytorch(name):
    function, inputs = getattr(special, name), points(DOMAINS[name], 200)
    assert_close(two_derivatives(compiled(function), *inputs), two_derivatives(function, *inputs))


@pytest.mark.parametrize("function", [special.i1, special.i1e])
def test_order_one_bessel_slope_is_a_half_at_zero(function):
    x = torch.zeros(2, requires_grad=True)
    compiled(function)(x).sum().backward()
    assert x.grad.tolist() == [0.5, 0.5]


def test_gradient_that_pytorch_lacks_raises():
    a = torch.tensor([2.0, 3.0], requires_grad=True)
    with pytest.raises(NotImplementedError, match="first argument"):
        compiled(torch.igamma)(a, torch.ones(2)).sum().backward()


@each_dtype
def test_normal_quantiles_are_accurate_far_into_the_tail(dtype):
    assert_agrees(special.ndtri, torch.logspace(-1, -44 if dtype is torch.float32 else -320, 2_000, dtype=dtype))


def test_incomplete_gamma_is_accurate_for_a_large_shape():
    exponent, deviations = points([(1, 7), (-3, 3)], 2_000)
    a = 10**exponent
    assert_agrees(torch.igamma, a, a + deviations * a.sqrt())


@each_dtype
@pytest.mark.parametrize("order", [0, 1, 2, 5])
def test_polygamma(order, dtype):
    assert_agrees(partial(torch.polygamma, order), *points([(-5, 30)], 2_000, dtype))


def test_methods_and_integer_inputs():
    def body(x):
        return x.polygamma(1) + x.mvlgamma(3) + special.multigammaln(x, 2) + x.lgamma() + x.digamma() + x.i0()

    x = torch.arange(2, 9)
    assert_close(ow.op(body)(x), body(x))


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_orthogonal_polynomials(name):
    function = getattr(special, name)
    assert_agrees(lambda x: torch.stack([function(x, n) for n in (-1, 0, 1, 2, 9)]), *points([(-1.5, 1.5)], 200))


def test_polynomial_degree_in_a_tensor_is_refused():
    with pytest.raises(ow.TraceError, match="degree as a Python number"):
        compiled(special.legendre_polynomial_p)(torch.zeros(3), torch.arange(3.0))
