"""The 8-bit floats, and products of small integers."""

import math

import numpy as np
import pytest
import torch
from oracle import formula, table

import opwright as ow
from opwright.ir.dtypes import DTYPES

each_float8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
MOVES = table("""
    x.T.contiguous() ~ torch.cat([x, x.flip(0)], 1) ~ x[torch.tensor([2, 0])] ~ torch.where(y > 0, x, y.to(x.dtype))
    F.pad(x, (1, 2)) ~ torch.full_like(x, 3.3) ~ torch.tensor([0.3, -7.0]).to(x.dtype) ~ x.abs()
    z = x.clone(); z[1:] = y[1:]; z.float() ~ torch.zeros_like(x).copy_(y).double() ~ x.isnan() ~ x.long()
""")


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def hard_cases(dtype):
    """Every bfloat16, which includes every tie, with the float32 on each side of it."""
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)[:, None] << 16
    return (bits + torch.tensor([-1, 0, 1], dtype=torch.int32)).view(torch.float32).flatten().to(dtype)


def assert_same_bits(got, expected):
    assert got.dtype is expected.dtype
    assert torch.equal(got.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))


@each_float8
def test_every_code_widens_as_in_pytorch(dtype):
    x = every_code(dtype)
    single, *others = ow.op(lambda x: (x.float(), x.double(), x.half(), x.bfloat16(), x.bool()))(x)
    numbers = ~x.isnan()
    assert_same_bits(single[numbers], x.float()[numbers])
    for got in (single, *others):
        torch.testing.assert_close(got, x.to(got.dtype), rtol=0, atol=0, equal_nan=True)


@each_float8
def test_rounding_has_pytorchs_bits(dtype):
    sources = [hard_cases(torch.float32), *(hard_cases(t).nan_to_num() for t in (torch.float64, torch.bfloat16))]
    for got, x in zip(ow.op(lambda xs: [each.to(dtype) for each in xs])(sources), sources, strict=True):
        assert_same_bits(got, x.to(dtype))


@each_float8
def test_constants_are_rounded_as_kernels_round(dtype):
    own, x = DTYPES[str(dtype).removeprefix("torch.")], hard_cases(torch.float32)
    with np.errstate(invalid="ignore"):
        assert own.to_bits(x.numpy()).tolist() == x.to(dtype).view(torch.uint8).tolist()
    np.testing.assert_array_equal(own.from_bits(np.arange(256, dtype=np.uint8)), every_code(dtype).float().numpy())


@each_float8
def test_views_keep_every_bit(dtype):
    x = every_code(dtype)
    words, back, copy = ow.op(lambda x: (x.view(torch.int32), x.view(torch.int16).view(dtype), x.clone()))(x)
    for got in (words.view(dtype), back, copy):
        assert_same_bits(got, x)


@each_float8
def test_it_is_moved_and_stored_as_in_pytorch(dtype):
    x, y = torch.randn(3, 37).to(dtype), torch.randn(3, 37)
    bodies = list(map(formula, MOVES))
    for got, body in zip(ow.op(lambda x, y: [each(x, y) for each in bodies])(x, y), bodies, strict=True):
        assert_same_bits(got, body(x, y))


@each_float8
def test_gradients_are_rounded_as_in_pytorch(dtype):
    op = ow.op(lambda x, w: (x * 4).to(dtype).float() / 4 * w.float())
    x, w, given = torch.randn(3, 5, 33)
    inputs = x.requires_grad_(), w.to(dtype).requires_grad_()
    for pair in zip(*(torch.autograd.grad(f(*inputs), inputs, given) for f in (op, op.reference)), strict=True):
        assert torch.equal(*(gradient.float() for gradient in pair))


@each_float8
def test_a_scaled_layer_passes_check(dtype):
    @ow.op
    def layer(x, weight, scale):
        y = x @ (weight.to(x.dtype) * scale).T
        return y, y.detach().to(dtype)

    weight = torch.randn(24, 40).to(dtype).requires_grad_()
    ow.check(layer, torch.randn(20, 40, requires_grad=True), weight, torch.rand(24, 1))


def test_float8_is_not_promoted():
    with pytest.raises(RuntimeError, match="Promotion for Float8"):
        ow.op(lambda x: x * x.float())(torch.tensor([math.pi]).to(torch.float8_e5m2))


@pytest.mark.parametrize(("rows", "terms", "columns"), [(1, 300, 7), (33, 70, 50), (4, 0, 3)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_int_mm_sums_in_int32(dtype, rows, terms, columns):
    a, b = torch.randint(256, (rows, terms)).to(dtype), torch.randint(256, (columns, terms)).to(torch.int8).T
    assert_same_bits(ow.op(lambda a, b: torch._int_mm(a, b))(a, b), (a.long() @ b.long()).int())


def test_int_mm_takes_only_bytes():
    with pytest.raises(RuntimeError, match="expected int8"):
        ow.op(lambda a: torch._int_mm(a, a))(torch.ones(2, 2, dtype=torch.int32))


@pytest.mark.parametrize(("rows", "group"), [(1, 128), (3, 6), (40, 32)])
@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_a_layer_of_packed_nibbles(rows, group, join):
    @ow.op
    def layer(x, packed, scale):
        groups = packed.unflatten(1, (-1, group // 2))
        w = join([groups & 15, groups >> 4], -1).flatten(2).to(x.dtype)
        return x @ ((w - 8) * scale[..., None]).flatten(1).T

    packed = torch.randint(256, (70, 3 * group // 2), dtype=torch.uint8)
    x, scale = torch.randn(rows, 3 * group), torch.rand(70, 3)
    expected = layer.reference(x.double(), packed, scale.double())
    torch.testing.assert_close(layer(x, packed, scale).double(), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=str)
def test_bit_fields_keep_their_signs_as_floats(dtype):
    op = ow.op(lambda x: [field.float() for field in (x >> 4, x << 4 >> 4, (x ^ 88) & ~x, x >> (x & 7) | 1, x >> 20)])
    x = torch.arange(-300, 300).to(dtype)
    torch.testing.assert_close(op(x), op.reference(x), rtol=0, atol=0)
