"""Python loops whose ints wrap around or move every few steps, and those that read what they wrote long before."""

import itertools

import pytest
import torch
from oracle import assert_conforms
from python_loops import assert_rolls, program_of

import opwright as ow
from opwright.trace.rolling.staircases import staircase, staircase_through

pytestmark = pytest.mark.filterwarnings("error:.*cannot be rolled up")


def arguments(length, size):
    generator = torch.Generator().manual_seed(length)
    return [torch.randn(rows, 3, generator=generator, dtype=torch.float64) for rows in (length, size)]


def reading(position, order=iter):
    def body(x, table):
        h, ys = x[0] * 0, []
        for t in order(range(x.shape[0])):
            h = h * 0.5 + x[t] * table[position(t, table.shape[0])]
            ys.append(h)
        return torch.stack(list(order(ys)))

    return body


def comb(x, ring):
    ring, ys = ring.clone(), []
    for t in range(len(x)):
        ys.append(x[t] + 0.7 * ring[t % ring.shape[0]])
        ring[t % ring.shape[0]] = ys[-1]
    return torch.stack(ys)


def plucked(x, ring):
    ring, out, size, at = ring.clone(), torch.empty_like(x), len(ring), 0
    for t in range(len(x)):
        out[t] = ring[at] + x[t]
        ring[at] = 0.49 * (ring[at] + ring[at - 1])
        at = (at + 1) % size
    return out, ring


def tapped(x, ring):
    ring, ys, size = ring.clone(), [], ring.shape[0]
    for t in range(len(x)):
        ys.append((x[t] + 0.5 * ring[(t - 67) % size] - 0.25 * ring[(t - 9) % size]).tanh())
        ring[t % size] = ys[-1]
    return torch.stack(ys), ring


def echo(x, gain):
    y = x.clone()
    for t in range(66, len(x)):
        y[t] = x[t] + gain[0].tanh() * y[t - 66].clone()
    return y


def halving(x, cache):
    cache = torch.cat([cache, x])
    for t in range(len(x)):
        cache[t + 5] = (cache[t // 2] + x[t]).tanh()
    return cache


def framed(x, table):
    h = x[0] * 0
    for t in range(len(x)):
        start = t % 9 * 4
        h = h * 0.5 + x[t] * table[start : start + 8].sum(0) + t % 5
    return h


POSITIONS = {
    "t % 2": lambda t, n: t % 2,
    "t % 3": lambda t, n: t % 3,
    "t % 7": lambda t, n: t % 7,
    "t % n": lambda t, n: t % n,
    "(t - 11) % n": lambda t, n: (t - 11) % n,
    "(3 - 5 * t) % 7": lambda t, n: (3 - 5 * t) % 7,
    "-t % n": lambda t, n: -t % n,
    "t % -7 - 1": lambda t, n: t % -7 - 1,
    "t % n - 1": lambda t, n: t % n - 1,
    "t // 3": lambda t, n: t // 3,
    "(2 * t + 1) // 7": lambda t, n: (2 * t + 1) // 7,
    "-t // 4 - 1": lambda t, n: -t // 4 - 1,
    "t // n": lambda t, n: t // n,
}
RINGS = [comb, plucked, tapped, echo, halving, framed]


def test_a_staircase_is_recovered_from_its_values():
    for a, b, n, slope in itertools.product((-5, -1, 1, 2, 9), (-4, 0, 3), (2, 3, 7, 25), (0, 2)):
        for values in ([(a * t + b) % n + slope * t for t in range(40)], [(a * t + b) // n for t in range(40)]):
            if a % n and len({y - x for x, y in itertools.pairwise(values)}) > 1:
                found = staircase_through(values)
                assert [staircase(t, *found) for t in range(40)] == values
                assert [staircase(t, *found.from_step(39).backwards()) for t in range(40)] == values[::-1]
    assert staircase_through([0, 0, 0, 1, 2, 3, 3, 3]) is None


@pytest.mark.parametrize("order", [iter, reversed])
@pytest.mark.parametrize("name", POSITIONS)
def test_a_periodic_table_gives_one_program_for_all_lengths(name, order):
    body = reading(POSITIONS[name], order)
    assert assert_rolls(body, *arguments(70, 30)) is assert_rolls(body, *arguments(83, 30))


@pytest.mark.parametrize("body", RINGS)
def test_a_buffer_that_is_read_long_after_it_is_written_is_carried(body):
    assert assert_rolls(body, *arguments(160, 70)) is program_of(body, *arguments(225, 70))


def test_a_period_that_is_a_size_is_not_compiled_in():
    assert program_of(comb, *arguments(160, 70)) is program_of(comb, *arguments(225, 75))


@pytest.mark.parametrize("body", [comb, plucked])
@pytest.mark.parametrize(("length", "size"), [(70, 2), (70, 3), (70, 7), (70, 90), (70, 70), (70, 68), (140, 70)])
def test_short_rings_and_those_that_hardly_wrap(body, length, size):
    assert_rolls(body, *arguments(length, size), recurrences=None)


@pytest.mark.parametrize("odd", [0, 1, 20, 60, 61])
def test_a_step_that_leaves_the_formula_is_not_taken_for_the_others(odd):
    assert_rolls(reading(lambda t, n: 9 if t == odd else t % 7), *arguments(62, 10), recurrences=None)


def test_a_position_that_changes_sign_or_a_slice_that_is_cut_short():
    assert_rolls(reading(lambda t, n: t % 3 - 1), *arguments(130, 40), recurrences=None)
    assert_rolls(framed, *arguments(200, 38), recurrences=None)


def test_a_trace_does_not_serve_another_period_or_a_shorter_table():
    op = ow.op(reading(lambda t, n: t % n))
    for size in (30, 31, 100):
        torch.testing.assert_close(op(*arguments(70, size)), op.reference(*arguments(70, size)))
    op = ow.op(reading(lambda t, n: t % 7))
    op._resolve(arguments(70, 7), {})
    with pytest.raises(IndexError):
        op(*arguments(70, 6))


def test_a_formula_whose_terms_would_overflow_stays_unrolled():
    def body(x):
        h = x[0]
        for t in range(len(x)):
            h = h * 0.5 + x[t] * ((2**60 + 12345) * t % (2**62 - 57))
        return h

    assert_rolls(body, arguments(40, 2)[0], recurrences=0)


def test_nested_loops_keep_their_own_lengths():
    def body(x, table):
        h = x[0] * 0
        for t in range(len(x)):
            for k in range(3):
                h = h * table[k].tanh() + x[t]
        return h

    assert assert_rolls(body, *arguments(40, 3)) is program_of(body, *arguments(51, 3))


@pytest.mark.thorough
@pytest.mark.parametrize("body", [*RINGS, *(reading(POSITIONS[name], reversed) for name in ("(t - 11) % n", "t // 3"))])
def test_gradients(body):
    assert_conforms(body, *arguments(160, 70))
