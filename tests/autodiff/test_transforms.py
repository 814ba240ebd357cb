"""The shape of derived programs, and their values in the interpreter."""

import numpy as np
import pytest
import torch
from small_programs import small

from opwright.autodiff.transforms import backward_program, batched_program, tangent_program
from opwright.ir.definitions import Scan, Scatter
from opwright.ir.index import index
from opwright.ir.interpreter import interpret
from opwright.ir.printer import format_program
from opwright.ir.verifier import verify

BODIES = {
    "broadcast": (lambda x, y: (x * y[0]).sin(), None),
    "slice": (lambda x, y: x[1::2] * y[:3], None),
    "product": (lambda x, y: x @ y.T, None),
    "maximum": (lambda x, y: (x + y).amax(0), None),
    "gather": (lambda x, y: x[(y[:, 0].abs() * 9).long() % 6] * y, Scatter),
    "scan": (lambda x, y: (x * y).cumsum(1), Scan),
}


def run(program, case, *tensors):
    verify(program)
    return interpret(program, [tensor.detach().numpy() for tensor in tensors], case.sizes.values)


def check(found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine, theirs.detach().numpy(), atol=1e-12)


@pytest.fixture(params=BODIES)
def example(request):
    body, kind = BODIES[request.param]
    args = tuple(torch.randn(6, 5, dtype=torch.float64) for _ in range(2))
    return body, kind, args, small(body, *args)


def test_backward_is_the_vjp_and_scatters_only_for_indices_from_data(example):
    body, kind, args, case = example
    result, vjp = torch.func.vjp(body, *args)
    derived, cotangent = backward_program(case.program, (True, True), (True,)), torch.randn_like(result)
    check(run(derived.program, case, *(args[slot] for slot in derived.kept), cotangent), vjp(cotangent))
    assert {type(d) for d in derived.program.definitions} & {Scatter, Scan} == ({kind} if kind else set())


def test_the_tangent_is_the_jvp(example):
    body, _, args, case = example
    derived, tangents = tangent_program(case.program, (True, True)), tuple(map(torch.randn_like, args))
    found = run(derived.program, case, *(args[slot] for slot in derived.kept), *tangents)
    check(found, torch.func.jvp(body, args, tangents)[1:])


def test_batching_adds_a_leading_axis(example):
    body, _, (_, y), case = example
    xs = torch.randn(3, 6, 5, dtype=torch.float64)
    found = run(batched_program(case.program, (True, False), index(3)), case, xs, y)
    check(found, [torch.stack([body(x, y) for x in xs])])


def test_the_gradient_of_a_broadcast_is_a_sum_and_keeps_only_what_it_reads():
    derived = backward_program(small(torch.mul, (6, 5), (5,)).program, (False, True), (True,))
    assert derived.kept == (0,) and derived.present == (False, True)
    assert "sum(" in format_program(derived.program)
