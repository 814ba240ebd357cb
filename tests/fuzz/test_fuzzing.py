"""A seeded minute of fuzzing, and evidence that the fuzzer can fail. `make fuzz` runs long."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fuzz.campaign import search
from fuzz.cases import GAIN, Argument, Case
from fuzz.checker import Checker
from fuzz.planted import BUGS
from fuzz.reference import Reference, derivatives


@pytest.mark.thorough
def test_random_programs_match_pytorch(device, request):
    """In a process of its own, because Hypothesis's draws depend on the constants in every module that is loaded."""
    kernels = request.config.getoption("kernels")
    count = 200 if device == "cpu" and not kernels else 15
    options = f"--programs {count} --device {device} --jobs 1 --seed 0 --no-shrink".split()
    command = [sys.executable, "-m", "fuzz.campaign", *options, *(["--kernels", kernels] if kernels else [])]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 0 and f"{count} programs in a row passed" in result.stdout, (
        result.stdout + result.stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_found(bug):
    with Checker(bug=bug) as checker:
        passed, failure = search(checker, 0, 2000, shrinks=False)
    assert failure, f"{passed} programs passed"
    print(f"found after {passed} programs:", failure[0].source(), *failure[1], sep="\n")
    with Checker() as checker:
        assert checker.faults(failure[0]) == []


def judged(case, function):
    return Reference(case).faults(derivatives(case, lambda *tensors: [function(*tensors)], case.tensors()))


@pytest.mark.parametrize(
    ("values", "step", "wrong"),
    [
        ("normal", "computes: v0.sin()", lambda x: x.sin() * 1.0002),
        ("normal", "sums: v0.sum(0)", lambda x: x.flatten().index_fill(0, torch.tensor(399), 0).view(20, 20).sum(0)),
        ("normal", "moves: v0.abs()", lambda x: x.abs().detach() + (x - x.detach())),
        ("grid", "chooses: v0.amax(0)", lambda x: x.max(0).values),
        ("grid", "moves: -v0", lambda x: 0 - x),
        ("grid", "moves: v0.argmax(0)", lambda x: 19 - x.flip(0).argmax(0)),
        ("special", "computes: v0.exp()", lambda x: x.nan_to_num(0, torch.inf, -torch.inf).exp()),
    ],
)
def test_the_oracle_accepts_pytorch_and_refuses_a_small_fault(values, step, wrong):
    case = Case((Argument((20, 20), values=values),), (step,))
    assert judged(case, lambda x: case.body()(x, GAIN)[0]) == []
    assert judged(case, wrong)


def test_the_oracle_refuses_a_small_fault_in_a_second_derivative():
    steps = "computes: v0.sin()", "moves: v1.abs()", "moves: v2.roll(1, 0)", "sums: v3.log_softmax(0)"
    case = Case((Argument((20, 20)),), steps, order=2)
    assert judged(case, lambda x: case.body()(x, GAIN)[0]) == []
    (fault,) = judged(case, lambda x: case.body()(x, GAIN)[0] + 1e-3 * (x - x.detach()) ** 2)
    assert fault.startswith("derivative 2")


def test_the_oracle_excuses_only_the_elements_that_rounding_decides():
    steps = "computes: v0.exp()", "computes: v1.log()", "moves: v2.floor()"
    case = Case((Argument((200,), values="grid"),), steps)
    assert judged(case, lambda x: (x - 1e-6 * x.abs()).floor()) == []
    assert judged(case, lambda x: (x + 0.5).floor())


def test_the_oracle_allows_an_error_like_eagers_in_a_long_product_and_no_more():
    steps = "moves: v0.clamp(2, 2)", "sums: (1 + v1.tanh() / 128).cumprod(0)", "computes: v2 * 9", "moves: v3.floor()"
    case = Case((Argument((600,)),), steps, order=0)

    def with_eagers_error_times(factor):
        def function(x):
            eager, exact = ((1 + y.clamp(2, 2).tanh() / 128).cumprod(0) for y in (x, x.double()))
            return ((exact + factor * (eager - exact)) * 9).floor().float()

        return function

    assert judged(case, with_eagers_error_times(-1.5)) == []
    assert judged(case, with_eagers_error_times(20))


def test_the_oracle_allows_a_long_float64_sum_to_be_better_than_eagers_but_not_to_be_wrong():
    case = Case((Argument((70026,), "float64", repeats=0),), ("sums: v0.cumsum(0)",), order=0, seed=7)
    counts = torch.arange(1, 70027)
    assert judged(case, lambda x: x * counts) == []
    assert judged(case, lambda x: x * counts * (1 + 1e-9))


def test_the_oracle_scatters_by_a_narrow_expanded_index_into_the_rows_that_it_names():
    step = "sums: v0.scatter_add(0, torch.tensor([[2], [0]]).expand_as(v1), v1)"
    case = Case((Argument((3, 64)), Argument((2, 32))), (step,), order=0)

    def into_rows(*rows):
        return lambda x, y: x.index_add(0, torch.tensor(rows), torch.nn.functional.pad(y, (0, 32)))

    assert judged(case, into_rows(2, 0)) == []
    assert judged(case, into_rows(1, 0))


@pytest.mark.parametrize(("offset", "is_allowed"), [(3e4, True), (1, False)])
def test_the_oracle_allows_an_infinite_gradient_only_where_a_product_overflows(offset, is_allowed):
    case = Case((Argument((9, 9)),), (f"computes: (v0.abs() + {offset}).tril()", "sums: v1.prod(-1)"))
    levels = derivatives(case, lambda x: case.body()(x, 0), case.tensors())
    levels[1][0][-1] = torch.inf
    assert (Reference(case).faults(levels) == []) == is_allowed
