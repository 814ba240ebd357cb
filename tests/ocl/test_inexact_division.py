"""A driver whose float32 division and square root are as inexact as OpenCL allows."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import opwright as ow
from opwright.backends.selection import back_end_for
from opwright.codegen.c import arithmetic, statements
from opwright.ir.dtypes import FLOAT32

_OFF = "({0}) * (1.0f {1} 0x1p-22f)"  # by two to four units in the last place
DRIVERS = {
    "reciprocal": {"div": "{0} * (1.0f / {1})"},
    "low": {"div": _OFF.format("{0} / {1}", "-"), "sqrt": _OFF.format("sqrt({0})", "-")},
    "high": {"div": _OFF.format("{0} / {1}", "+"), "sqrt": _OFF.format("sqrt({0})", "+")},
}


@pytest.fixture(params=DRIVERS)
def inexact(request, monkeypatch):
    """Gives a function that runs a body on that driver."""
    texts, emitted = DRIVERS[request.param], []

    def compute(out, statement, width, *operands):
        if statement.primitive.name in texts and statement.result.dtype is FLOAT32:
            emitted.append(statement)
            return texts[statement.primitive.name].format(*operands)
        return arithmetic.compute(out, statement, width, *operands)

    back_end = back_end_for(torch.device("ocl", 0))
    target = dataclasses.replace(back_end.target, cpu=request.param, has_ieee_division=False)
    monkeypatch.setattr(back_end, "target", target)
    monkeypatch.setattr(statements, "compute", compute)

    def run(body, *tensors):
        results = ow.op(lambda *args: body(*args))(*(tensor.to("ocl") for tensor in tensors))
        assert emitted
        return [result.cpu() for result in results]

    return run


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0, equal_nan=True)


def test_whole_quotients_and_remainders_are_exact(inexact):
    def body(x, y):
        rounded = [torch.div(x, y, rounding_mode=mode) for mode in ("floor", "trunc")]
        return x % y, x.fmod(y), *rounded, (x / y).ceil(), (x / y).long(), (y * y).sqrt(), x.round(decimals=-1)

    y = torch.arange(1.0, 201.0).repeat(9)
    x = y * torch.tensor([1, 2, 3, 7, 41, -1, -5, 1000, 80001]).repeat_interleave(200)
    x, y = torch.cat([x, x + 1, x * 2.0**-120, x * 2.0**100]), torch.cat([y, -y, y * 2.0**-120, y * 2.0**100])
    found, expected = inexact(body, x, y), body(x, y)
    assert_same(found[:2], expected[:2])
    assert_same((t[:3600] for t in found), (t[:3600] for t in expected))


def test_quotients_and_roots_are_correctly_rounded(inexact):
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1.0, -3.0])
    x, y = (torch.cat([pair, torch.randn(4000) * 100]) for pair in torch.cartesian_prod(special, special).T)
    found = inexact(lambda x, y: (x / y, x.sqrt()), x, y)
    expected = (x.double() / y).float(), x.double().sqrt().float()
    assert_same(found, expected)
    assert found[0][found[0] == 0].signbit().equal(expected[0][found[0] == 0].signbit())


def test_resampling_picks_the_pixels_that_pytorch_does(inexact):
    def body(x, like):
        return [F.interpolate(x, like.shape[0], mode=mode) for mode in ("nearest", "nearest-exact")]

    for length, count in (82, 41), (123, 82), (47, 94), (55, 33), (61, 122), (14, 46), (110, 55):
        x, like = torch.arange(float(length))[None, None], torch.empty(count)
        assert_same(inexact(body, x, like), body(x, like))


def test_saturating_functions_reach_their_limits(inexact):
    x = torch.tensor([-200.0, 30.0, 200.0, torch.inf])
    found = inexact(lambda x: (x.tanh(), x.sigmoid(), x[:, None].clamp(max=9).softmax(1)), x)
    assert_same(found, (x.tanh(), x.sigmoid(), torch.ones(4, 1)))
