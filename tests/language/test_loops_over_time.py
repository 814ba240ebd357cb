import functools
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from language.loops import arguments, assert_scans, loop, nested, recurrent_layer
from torch.testing import assert_close

import opwright as ow
from opwright.ops import eager

Pair = namedtuple("Pair", "low high")
GAIN = 2.0


def decaying(h, x):
    h = h * 0.5 + x.tanh()
    return h, h * x


def by_the_steps_number(scan, x, h, w):
    def step(table, t):
        new = table.clone()
        new[t] = x[t - 1] + table[t - 1] * h
        return new, x[t]

    return scan(step, x.sin(), torch.arange(x.shape[0]))


def nests(scan, x, h, w):
    def step(state, x):
        low, high = state["pair"]
        new = {"count": state["count"] + 1, "pair": [torch.minimum(low, x[0]), high * x[1]["gate"].sigmoid() + low]}
        return new, {"gap": high - low, "none": None, "count": (state["count"],)}

    start = {"pair": Pair(h, h @ w), "count": torch.zeros((), dtype=torch.int32)}
    carry, ys = scan(step, start, (x, {"gate": x.flip(0)}))
    return tuple(carry["pair"]), carry["count"], ys


def swapped_and_unused(scan, x, h, w):
    return scan(lambda c, x: ((c[1], c[0] * x, c[2], x), (x, w, c[3])), (h, h, w, h.exp()), x, reverse=True)


def along_other_dimensions(scan, x, h, w):
    first = scan(decaying, x[:, 0], x, dim=1, reverse=True)
    return first, scan(lambda h, x: (h + x, (h * x).sum(0)), x[..., 0], x, dim=-1)


def gathers_and_shifts(scan, x, h, w):
    def step(h, x):
        x, t = x
        h = F.pad(h, (1, 0))[:, :-1].maximum(h) + x * w[t % w.shape[0]]
        return h.log_softmax(-1), h.gather(1, x.argmax(1, keepdim=True))

    return scan(step, h, (x, torch.arange(x.shape[0])))


def one_after_another(scan, x, h, w):
    h, ys = scan(decaying, h, x)
    return scan(lambda c, y: (c * y.cos() + h, None), h, ys, reverse=True)


def without_a_carry(scan, x, h, w):
    return scan(lambda _, x: (None, ow.swiglu(x @ w, h).cumsum(-1)), None, x)


def updating_its_own_tensors(scan, x, h, w):
    def step(h, x):
        h = h.clone()
        h[0] += x[1]
        h[:, 1].mul_(0.5)
        return h, h[1]

    h, ys = scan(step, h, x)
    ys[0] = 0
    return h, ys


@ow.op
def straight_through(x):
    return x.round()


straight_through.register_backward(lambda grad, x: grad * x.cos())


def with_a_registered_backward(scan, x, h, w):
    return scan(lambda h, x: (straight_through(h + x) * w[0], h), h, x)


USUAL = [recurrent_layer, by_the_steps_number, nests, nested, updating_its_own_tensors, with_a_registered_backward]
RARER = [swapped_and_unused, along_other_dimensions, gathers_and_shifts, one_after_another, without_a_carry]


@pytest.mark.parametrize("body", [*USUAL, *(pytest.param(body, marks=pytest.mark.thorough) for body in RARER)])
def test_a_scan_and_its_gradients_are_those_of_the_loop(body):
    assert_scans(body, *arguments())


@pytest.mark.parametrize("body", USUAL + RARER)
def test_in_eager_mode_it_is_the_loop(body):
    given, before = arguments(), ow.cache_info().compiles
    with eager.forced():
        assert_close(body(ow.scan, *given), body(loop, *given))
    assert ow.cache_info().compiles == before


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("body", [recurrent_layer, nested])
def test_short_lengths(body, length):
    assert_scans(body, *arguments(length))


def test_an_empty_carry_beside_another():
    def body(scan, x, h, w):
        return scan(lambda c, x: ((c[0] + x[:0], c[1] * x + c[0].sum()), c[0] @ w), (h[:0], h), x)

    assert_scans(body, *arguments())


def test_half_precision_is_carried_in_float32():
    total, _ = ow.scan(lambda h, x: (h + x, None), torch.zeros((), dtype=torch.bfloat16), torch.ones(1024).bfloat16())
    assert total.dtype is torch.bfloat16 and total.item() == 1024


@pytest.mark.parametrize("mode", [eager.forced, torch.enable_grad])
def test_no_steps_leave_the_carry_and_yield_nothing(mode):
    x, h, w = (tensor.requires_grad_() for tensor in arguments(0))
    with mode():
        carry, (ys, signs) = ow.scan(lambda h, x: (h + x, (x.log() @ w, x > 0)), h, x.transpose(0, 1), dim=1)
    assert torch.equal(carry, h) and ys.shape == signs.shape == (3, 0, 4) and signs.dtype is torch.bool
    (carry.sum() + ys.sum()).backward()
    assert torch.equal(h.grad, torch.ones_like(h)) and x.grad.shape == x.shape
    assert w.grad is None or not w.grad.any()


def test_a_y_with_too_few_dimensions_is_stacked_along_its_first():
    x = torch.randn(2, 3, 4)
    assert_close(ow.scan(lambda _, x: (None, x.sum(1)), None, x, dim=2)[1], x.sum(1).T)


def test_check_runs_it_as_a_loop():
    x, h, w = arguments()
    ow.check(ow.op(lambda x: recurrent_layer(ow.scan, x, h, w)), x)
    ow.check(ow.op(lambda x: ow.scan(decaying, torch.zeros(3, 4, dtype=torch.bfloat16), x)), x.bfloat16())


def test_a_steps_number_is_checked_as_an_index():
    body = ow.op(lambda x, like: ow.scan(lambda h, t: (h + x[t], None), x[0], torch.arange(like.shape[0]))[0])
    assert body(torch.ones(5), torch.ones(5)) == 6
    with pytest.raises(IndexError):
        body(torch.ones(5), torch.ones(6))


def test_on_its_own_fresh_closures_and_new_lengths_compile_nothing(recwarn):
    def run(scan, x, h, w, decay):
        squash = lambda h, bias=w[0]: (h + bias).tanh()  # noqa: E731
        weights = [w, {"mix": functools.partial(torch.lerp, weight=decay)}]
        return scan(lambda h, x: (weights[1]["mix"](h, squash(h @ weights[0] + x)), h), h, x)

    for call, length in enumerate([40, 41, 47] * 2):
        given = [tensor.requires_grad_() for tensor in arguments(length, torch.float64)]
        found, expected = (run(scan, *given, 0.1 + call / 100) for scan in (ow.scan, loop))
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(h.sum() + ys.square().sum(), given) for h, ys in (found, expected)))
        if not call:
            before = ow.cache_info()
    assert ow.cache_info().compiles == before.compiles and not recwarn


def test_on_its_own_it_is_traced_once_for_each_layer():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decay = torch.nn.Parameter(torch.rand(4))

        def forward(self, x):
            return ow.scan(lambda h, x: (RUNS.append(1) or h * self.decay + x, h), x[0], x)[1]

    RUNS.clear()
    model, x = torch.nn.Sequential(*(Layer() for _ in range(10))), torch.randn(12, 4)
    for _ in range(3):
        model(x).sum().backward()
    assert len(RUNS) == 10 and all(layer.decay.grad.any() for layer in model)


RUNS = []


def test_on_its_own_it_follows_what_the_step_reads(monkeypatch):
    class Settings:
        shift = 1.0

    def total(settings, times):
        return ow.scan(lambda h, x: (h + times * x * GAIN + settings.shift, None), torch.zeros(()), torch.ones(3))[0]

    settings = Settings()
    assert total(settings, 1) == 9 and total(settings, 2) == 15
    settings.shift = 0.0
    assert total(settings, 2) == 12
    monkeypatch.setitem(globals(), "GAIN", 1.0)
    assert total(settings, 2) == 6


def test_each_step_draws_its_own_numbers_and_backward_draws_the_same():
    def outer(h, x):
        return ow.scan(lambda h, x: (h + (y := x * torch.rand_like(x)), y), h, x)

    x = torch.ones(6, 5, 40, requires_grad=True)
    total, ys = ow.scan(outer, torch.zeros(40), x)
    assert ys.unique().numel() > 1190 and abs(ys.mean() - 0.5) < 0.05
    assert_close(total, ys.sum((0, 1)))
    assert_close(torch.autograd.grad(total.sum(), x)[0], ys)


@pytest.mark.parametrize("is_eager", "01")
@pytest.mark.parametrize("length", [0, 1, 5])
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (
            lambda c, x: ({"s": Pair(x, x[0])}, x),
            ow.TraceError,
            r"`carry\['s'\].high` from float32 \[3, 4\] to .*\[4\]",
        ),
        (lambda c, x: ({"s": (x.double(), x)}, x), ow.TraceError, r"`carry\['s'\].low` from float32 .* to float64"),
        (lambda c, x: ({"s": (x,)}, x), ow.TraceError, "from a Pair of 2 to a tuple of 1"),
        (lambda c, x: ({"t": c["s"]}, x), ow.TraceError, r"keys \['s'\] to a dict with the keys \['t'\]"),
        (lambda c, x: x, TypeError, "must return a pair"),
        (lambda c, x: (c, [x, 1.0]), TypeError, r"`y\[1\]` is a Python float"),
    ],
)
def test_a_bad_step_is_named(step, error, message, length, is_eager, monkeypatch):
    x, h, _ = arguments(length)
    monkeypatch.setenv("OPWRIGHT_EAGER", is_eager)
    with pytest.raises(error, match=message):
        ow.scan(step, {"s": Pair(h, h)}, x)


def test_bad_arguments_are_named():
    x, h, _ = arguments()
    for given, named, error, message in [
        ((h, h, x), {}, TypeError, "takes a function"),
        ((decaying, 0.0, x), {}, TypeError, "`init` is a Python float"),
        ((decaying, h, None), {}, ValueError, "torch.arange"),
        ((decaying, h, (x, h)), {}, ValueError, r"`xs\[1\]` has 3 steps along dimension 0, but `xs\[0\]` has 5"),
        ((decaying, h, {"x": x}), {"dim": 3}, IndexError, r"`xs\['x'\]` has 3 dimensions"),
        ((decaying, h, x), {"dim": 1.0}, TypeError, "an int for `dim`"),
    ]:
        with pytest.raises(error, match=message):
            ow.scan(*given, **named)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize(
    "update",
    [
        lambda h, x, outer: h.add_(x),
        lambda h, x, outer: x[0].zero_(),
        lambda h, x, outer: outer.T.mul_(2),
        lambda h, x, outer: outer.unsqueeze_(0),
        lambda h, x, outer: torch.add(h, x, out=outer),
    ],
)
def test_an_update_that_another_step_could_see_is_refused(update, length):
    @ow.op
    def body(x, h, w):
        outer = h * 2
        return ow.scan(lambda h, x: (h, update(h, x, outer)), h + 1, x + 1)

    with pytest.raises(ow.TraceError, match="only the tensors that it makes"):
        body(*arguments(length))


class Neuron(torch.nn.Module):
    potential = None

    def forward(self, carry, x):
        self.potential = x if self.potential is None else self.potential + x
        return carry, self.potential


def test_a_step_that_keeps_its_state_in_python_is_refused():
    x, h, _ = arguments()
    count, seen, table = 0, [], {"scale": 1.0}

    def counts(h, x):
        nonlocal count
        count += 1
        return h + count, None

    def anneals(h, x):
        table["scale"] /= 2
        return h + table["scale"], None

    for step, message in [
        (counts, "assigns to `count`"),
        (anneals, "assigns to `scale`"),
        (Neuron(), "assigns to `potential`"),
        (lambda h, x: (h + x, seen.append(h * 2)), "keeps a value in a list"),
    ]:
        with pytest.raises(ow.TraceError, match=message):
            ow.scan(step, h, x)


def test_a_tensor_of_a_step_cannot_be_used_after_the_scan():
    @ow.op
    def body(x, h, w):
        keep = set()
        ow.scan(lambda h, x: (h + x, keep.add(h * 2)), h, x)
        return keep.pop() + 1

    with pytest.raises(ow.TraceError, match="Return it from the step"):
        body(*arguments())


def test_on_its_own_it_refuses_what_no_guard_can_follow():
    import random

    with pytest.raises(ow.TraceError, match="a new value each time"):
        ow.scan(lambda h, x: (h + random.random(), None), torch.zeros(()), torch.ones(3))


def test_a_step_may_fill_a_cache_with_a_constant():
    mask = functools.cache(lambda n: torch.ones((n, n)).tril())
    body = ow.op(lambda x, h, w: ow.scan(lambda h, x: (h @ mask(4) + x, None), h, x)[0] @ mask(4))
    x, h, w = arguments()
    assert_close(body(x, h, w), loop(lambda h, x: (h @ mask(4) + x, None), h, x)[0] @ mask(4))
