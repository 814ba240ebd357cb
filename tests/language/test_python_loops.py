import warnings

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_conforms
from python_loops import (
    LOOPS,
    assert_rolls,
    grid_row_by_row,
    indexed,
    interpreted,
    program_of,
    saves_its_result,
    warping_in_a_table,
    warping_in_lists,
)
from torch.testing import assert_close

import opwright as ow
from opwright.ir.definitions import definitions_under
from opwright.ir.recurrences import recurrences_in
from opwright.trace.rolling import tape

pytestmark = pytest.mark.filterwarnings("error:.*cannot be rolled up")

COMPILED = ["backwards", "spikes"]  # by default; the rest take the interpreter


def arguments(length, dtype=torch.float32):
    generator = torch.Generator().manual_seed(length)
    x, h, w = (torch.randn(shape, generator=generator, dtype=dtype) for shape in ((length, 3, 4), (3, 4), (4, 4)))
    return x, h, w / 2


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_rolled_up_into_one_program_for_all_lengths(name):
    body, recurrences, is_whole = LOOPS[name]
    program = assert_rolls(body, *arguments(68), recurrences=recurrences)
    assert program_of(body, *arguments(78)) is program
    if is_whole and recurrences == 1:  # no step has run before the loop
        (recurrence,) = recurrences_in(program.definitions)
        assert all(len(definitions_under([start])) <= 7 for start in recurrence.starts)


@pytest.mark.parametrize("name", [n if n in COMPILED else pytest.param(n, marks=pytest.mark.thorough) for n in LOOPS])
def test_a_rolled_loop_has_the_gradients_of_the_plain_one(name):
    assert_conforms(LOOPS[name][0], *arguments(66))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["indexed", "lags_by_two", "forward_backward"])
def test_second_derivatives_in_float64(name):
    assert_conforms(LOOPS[name][0], *arguments(36, torch.float64), order=2)


@pytest.mark.thorough
def test_a_function_whose_backward_reads_its_result():
    assert len(recurrences_in(program_of(saves_its_result, *arguments(36)).definitions)) == 1
    assert_conforms(saves_its_result, *arguments(36), order=2)


def test_a_new_length_compiles_nothing():
    op = ow.op(indexed)
    for length in (100, 110, 127):
        x, h, w = arguments(length)
        before = ow.cache_info().compiles
        (gradient,) = torch.autograd.grad(op(x.requires_grad_(), h, w / 2).sum(), x)
        assert_close(gradient, torch.autograd.grad(indexed(x, h, w / 2).sum(), x)[0], rtol=1e-4, atol=1e-4)
        assert length == 100 or ow.cache_info().compiles == before


@pytest.mark.thorough
@pytest.mark.parametrize("body", [warping_in_lists, warping_in_a_table, grid_row_by_row])
def test_nested_loops_are_rolled_up(body):
    cost = torch.rand(2, 36, 42)
    program = program_of(body, cost)
    assert len(program.definitions) < 150
    assert program_of(body, torch.rand(2, 43, 35)) is program


@pytest.mark.thorough
@pytest.mark.parametrize("body", [warping_in_lists, warping_in_a_table, grid_row_by_row])
def test_nested_loops_have_the_values_and_gradients_of_plain_ones(body):
    assert_conforms(body, torch.rand(2, 36, 35))


def test_short_loops_and_layers_with_their_own_weights_stay_unrolled():
    def layers(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    assert_rolls(indexed, *arguments(31), recurrences=0)
    assert_rolls(indexed, *arguments(32), recurrences=1)
    assert_rolls(layers, torch.randn(3, 4), list(torch.randn(40, 4, 4) / 2), recurrences=0)


def test_float_arguments_may_be_multiplied_by_the_step():
    def body(x, dt):
        h = x[0]
        for t in range(x.shape[0]):
            h = h + dt * (x[t] * (t * dt) - h) + x[t] * (t / x.shape[0])
        return h

    assert assert_rolls(body, torch.randn(40, 3), 0.1) is assert_rolls(body, torch.randn(50, 3), 0.05)


def test_each_step_draws_the_numbers_that_it_would_unrolled(monkeypatch):
    def body(x):
        h, ys = F.dropout(x[0]), []
        for row in x:
            noise = torch.randn_like(h)
            h = F.dropout(h, 0.25) * 0.5 + row + noise
            ys.append(noise)
        return torch.stack(ys), noise, h + torch.rand_like(h)

    x = torch.randn(40, 5)
    results, program = interpreted(body, x)
    assert program is program_of(body, torch.randn(57, 5))
    assert len(results[0].unique()) == 200
    monkeypatch.setattr(tape, "rolled", lambda *args: None)
    assert_close(results, interpreted(body, x)[0])


def test_autocast_and_half_precision_apply_to_every_step():
    def body(x, h, w):
        with torch.autocast("cpu", torch.bfloat16):
            for row in x:
                h = (h @ w).float() * 0.25 + row
        return h @ w

    assert len(recurrences_in(program_of(body, *arguments(100)).definitions)) == 1
    assert_close(interpreted(body, *arguments(100))[0][0], body(*arguments(100)), atol=0.02, rtol=0.02)


def test_a_loop_may_fill_an_argument():
    def body(x, out, state):
        for t in range(x.shape[0]):
            state.mul_(0.5).add_(x[t])
            out[t] = state

    x, ours, theirs = torch.randn(48, 3), [torch.zeros(48, 3), torch.ones(3)], [torch.zeros(48, 3), torch.ones(3)]
    assert len(program_of(body, x, *ours).definitions) < 30
    ow.op(body)(x, *ours)
    body(x, *theirs)
    assert_close(ours, theirs)


def test_a_module_may_keep_its_last_state():
    class Neuron(torch.nn.Module):
        v = None

        def forward(self, x):
            self.v = torch.zeros_like(x[0]) if self.v is None else self.v
            for row in x:
                self.v = self.v * 0.5 + row
            return self.v * 2

    ours, theirs, x = Neuron(), Neuron(), torch.randn(200, 3)
    assert_close(ow.op(ours)(x), theirs(x))
    assert_close(ours.v, theirs.v)


@pytest.mark.parametrize("body", [lambda x, t: x[t + 1], lambda x, t: x.narrow(0, t, 3)[0]])
def test_an_index_that_leaves_its_range_at_a_late_step_raises(body):
    with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|exceeds"):
        ow.op(lambda x: sum(body(x, t) for t in range(300)))(torch.ones(300, 2))


def test_a_trace_of_a_fixed_number_of_steps_does_not_serve_a_shorter_tensor():
    op = ow.op(lambda x: sum(x[t] for t in range(40)))
    assert op(torch.ones(45, 2)).tolist() == [40, 40]
    with pytest.raises(IndexError):
        op(torch.ones(39, 2))


def test_a_slice_that_is_cut_short_at_the_end_is_not_taken_for_the_others():
    def body(x):
        h = x[0]
        for t in range(x.shape[0]):
            h = h * 0.5 + x[t : t + 4].mean(0)
        return h

    assert_rolls(body, torch.randn(200, 3))


def growing(x):
    return torch.stack([x[: t + 1].amax(0) for t in range(x.shape[0])])


def irregular(x):
    h = x[0]
    for t, row in enumerate(x):
        h = h * (1 / (1 + t * t)) + row
    return h


def discounted(x):
    total, discount = 0, 1.0
    for row in x.double():
        total, discount = total + discount * row, discount * 0.97
    return total


def patching(x):
    h = x[0, 0]
    for t in range(66):
        x[t, 1] = h = h.sin() + x[t, 0]


def pooling(x):
    h = x[0]
    for t in range(66):
        h = h.sin() + F.max_pool1d(x.T, t + 2, 100)[:, 0]
    return h


def wandering(x):
    ys = [x[0]]
    for t in range(1, x.shape[0]):
        ys.append(ys[-1] * 0.5 + ys[int(t**0.5) - 1])
    return ys[-1]


def listed(rows):
    h = rows[0]
    for row in rows:
        h = h * 0.5 + row
    return h


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (growing, "shape changes"),
        (irregular, "Python number"),
        (discounted, "running product"),
        (patching, "small part of an argument"),
        (pooling, "same settings"),
        (wandering, "do not repeat"),
        (listed, "Stack those"),
    ],
)
def test_a_long_loop_that_stays_unrolled_gets_one_warning(body, reason):
    op = ow.op(body)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (70, 72):
            op._resolve([list(x) if body is listed else x for x in [torch.randn(length, 3)]], {})
    (warning,) = caught
    assert reason in str(warning.message)
    assert f"in {body.__name__}" in str(warning.message) or "<listcomp>" in str(warning.message)


def test_a_loop_over_many_tensors_gets_no_warning():
    assert len(program_of(lambda xs: [x * 2 for x in xs], list(torch.randn(70, 2))).outputs) == 70


def test_the_limit_on_operations_counts_what_is_left_after_rolling(monkeypatch):
    monkeypatch.setattr(tape, "MOST_OPERATIONS", 150)
    assert_rolls(indexed, *arguments(100)[:2], torch.eye(4) / 2)
    with pytest.raises(ow.TraceError, match="more than 150 operations"):
        program_of(irregular, torch.randn(200, 3))


@pytest.mark.thorough
def test_twenty_thousand_steps():
    x, h, w = arguments(20_000)
    assert_close(ow.op(indexed)(x, h, w / 2), indexed(x, h, w / 2))
