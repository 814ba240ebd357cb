import contextlib
import cProfile
import dataclasses
import enum
import functools
import logging
import os
import pstats
import random
import sys
import time
import types
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import opwright as ow

SCALE = 2.0
CONFIG = types.SimpleNamespace(inner=types.SimpleNamespace(scale=2.0))
THIS = sys.modules[__name__]
X = torch.tensor([1.0, 2.0])


def helper(x):
    return x * SCALE


def assert_follows(f, change, *args):
    """Twice before, so that the warm path is the one that has to notice."""
    before = [f(X, *args), f(X, *args)][1]
    change()
    assert_close(f(X, *args), f.reference(X, *args))
    assert not torch.equal(f(X, *args), before)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * SCALE,
        lambda x: helper(x),
        lambda x: x * THIS.SCALE,
        lambda x: sum(x * SCALE for _ in range(2)),
        lambda x: functools.partial(helper)(x),
    ],
)
def test_a_changed_global_is_seen(body, monkeypatch):
    assert_follows(ow.op(body), lambda: monkeypatch.setattr(THIS, "SCALE", 3.0))


def test_a_replaced_helper_is_seen(monkeypatch):
    assert_follows(ow.op(lambda x: helper(x)), lambda: monkeypatch.setattr(THIS, "helper", torch.neg))


def test_a_changed_closure_cell_is_seen():
    scale = 2

    def change():
        nonlocal scale
        scale = 3

    assert_follows(ow.op(lambda x: x * scale), change)


def through_a_variable(x):
    settings = CONFIG.inner
    return x * settings.scale


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * CONFIG.inner.scale,
        through_a_variable,
        lambda x: (lambda settings: x * settings.inner.scale)(CONFIG),
        lambda x: x * getattr(CONFIG.inner, "sc" + "ale".lower()),
        lambda x: x * vars(CONFIG.inner)["scale"],
        lambda x: x * CONFIG.inner.__dict__["scale"],
    ],
)
def test_a_changed_attribute_is_seen(body, monkeypatch):
    assert_follows(ow.op(body), lambda: monkeypatch.setattr(CONFIG.inner, "scale", 3.0))


def test_changed_containers_are_seen():
    items, table, array, flags = [2.0], {"a": [2.0]}, np.array([2.0]), set()
    assert_follows(ow.op(lambda x: x * items[0]), lambda: items.__setitem__(0, 3.0))
    assert_follows(ow.op(lambda x: x * sum(items)), lambda: items.append(1.0))
    assert_follows(ow.op(lambda x: x * table["a"][0]), lambda: table["a"].insert(0, 5.0))
    assert_follows(ow.op(lambda x: x * table.get("b", 2.0)), lambda: table.update(b=7.0))
    assert_follows(ow.op(lambda x: x * array[0]), lambda: array.fill(3))
    assert_follows(ow.op(lambda x: x * array.sum()), lambda: array.fill(4))
    assert_follows(ow.op(lambda x: -x if "negate" in flags else x), lambda: flags.add("negate"))


class Base:
    factor = 2.0

    def apply(self, x):
        return x * self.factor


class Settings(Base):
    __slots__ = ("shift",)

    def __init__(self):
        self.shift = 0.0

    @property
    def doubled(self):
        return 2 * self.shift

    @classmethod
    def default(cls):
        return cls.factor

    def apply(self, x):
        return super().apply(x) + self.doubled

    def __call__(self, x):
        return self.apply(x)


@pytest.mark.parametrize("use", [lambda s, x: s.apply(x), lambda s, x: s(x), lambda s, x: x * s.default() + s.doubled])
def test_state_behind_methods_and_properties_is_seen(use, monkeypatch):
    settings = Settings()
    captured, passed = ow.op(lambda x: use(settings, x)), ow.op(lambda x, s: use(s, x))
    assert_follows(captured, lambda: setattr(settings, "shift", 1.0))
    assert_follows(captured, lambda: monkeypatch.setattr(Base, "factor", 5.0))
    assert_follows(passed, lambda: setattr(settings, "shift", 2.0), settings)


def test_an_instance_attribute_that_hides_a_method_is_seen():
    thing = Base()
    assert_follows(ow.op(lambda x: thing.apply(x)), lambda: setattr(thing, "apply", torch.neg))


def test_an_attribute_served_by_getattr_is_seen():
    class Options:
        def __init__(self):
            self._values = {"scale": 2.0}

        def __getattr__(self, name):
            return self._values[name]

    options = Options()
    assert_follows(ow.op(lambda x: x * options.scale), lambda: options._values.update(scale=3.0))
    assert_follows(ow.op(lambda x, o: x * [o][0].scale), lambda: options._values.update(scale=4.0), options)


def test_attributes_that_appear_later_are_seen():
    thing = types.SimpleNamespace()
    assert_follows(ow.op(lambda x: x * getattr(thing, "scale", 2)), lambda: setattr(thing, "scale", 3))


def test_code_and_defaults_replaced_in_place_are_seen():
    def inner(x):
        return x * 2

    def body(x, k=2.0):
        return inner(x) * k

    f = ow.op(body)
    assert_follows(f, lambda: setattr(inner, "__code__", (lambda x: -x).__code__))
    assert_follows(f, lambda: setattr(body, "__defaults__", (5.0,)))


def test_state_inside_library_objects_is_seen():
    table, plain = UserDict(a=2.0), {"a": 2.0}
    view = types.MappingProxyType(plain)
    schedule = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([X.clone()], 1.0), 0.5)
    assert_follows(ow.op(lambda x: x * table["a"]), lambda: table.update(a=3.0))
    assert_follows(ow.op(lambda x: x * view["a"]), lambda: plain.update(a=3.0))
    assert_follows(ow.op(lambda x: x * schedule.get_last_lr()[0]), lambda: (schedule.optimizer.step(), schedule.step()))


def test_a_changed_environment_variable_is_seen(monkeypatch):
    monkeypatch.setenv("OPWRIGHT_TEST_SCALE", "2")
    f = ow.op(lambda x: x * int(os.environ.get("OPWRIGHT_TEST_SCALE")))
    assert_follows(f, lambda: monkeypatch.setenv("OPWRIGHT_TEST_SCALE", "3"))


def test_a_backward_registered_on_an_inner_op_later_is_seen():
    inner = ow.op(lambda x: x * 2)
    outer, x = ow.op(lambda x: inner(x) + 1), torch.ones(1, requires_grad=True)
    assert [torch.autograd.grad(outer(x), x)[0].item() for _ in range(2)] == [2, 2]
    inner.register_backward(lambda g, x: g * 7)
    assert torch.autograd.grad(outer(x), x)[0].item() == 7


def test_a_captured_tensor_is_an_input_with_a_gradient():
    weight = torch.tensor([3.0, 4.0], requires_grad=True)
    f = ow.op(lambda x: x * weight)
    f(X).sum().backward()
    assert weight.grad.tolist() == X.tolist()
    compiles = ow.cache_info().compiles
    for step in range(3):
        weight = torch.full((2,), float(step), requires_grad=True)
        f(X).sum().backward()
        assert_close((f(X), weight.grad), (X * step, X))
    assert ow.cache_info().compiles == compiles
    weight = torch.ones(3, 1, dtype=torch.float64)
    assert_close(f(X), X * weight)
    weight = 5
    assert_close(f(X), X * 5)


def test_captured_tensors_may_start_as_one_and_part():
    a = b = torch.ones(2)
    f = ow.op(lambda x: x * a + b)
    f(X)
    b = torch.zeros(2)
    assert_close(f(X), X)


def test_a_module_called_in_a_body_gets_gradients_and_is_guarded():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LeakyReLU(0.1), torch.nn.LayerNorm(3))
    f, parameters = ow.op(lambda x: model(x).sin()), list(model.parameters())
    assert_close(torch.autograd.grad(f(X).sum(), parameters), torch.autograd.grad(f.reference(X).sum(), parameters))
    assert_follows(f, lambda: setattr(model[2], "eps", 1.0))
    assert_follows(f, lambda: model.append(torch.nn.Tanh()))
    assert_follows(f, lambda: model[0].register_forward_hook(lambda module, args, out: -out))


def test_functional_call_reaches_an_op_that_is_a_method():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2))

        @ow.op
        def forward(self, x):
            return x * self.weight**2

    layer = Layer()
    layer(X)
    gradient = torch.func.grad(lambda w: torch.func.functional_call(layer, {"weight": w}, (X,)).sum())
    assert_close(gradient(torch.tensor([3.0, 4.0])), torch.tensor([6.0, 16.0]))


def test_tensors_inside_an_object_argument_are_inputs():
    @dataclasses.dataclass
    class Batch:
        scale: torch.Tensor

    f = ow.op(lambda x, batch: x * batch.scale)
    for value in (2.0, 3.0):
        assert_close(f(X, Batch(torch.tensor(value))), X * value)


def test_an_attribute_of_a_tensor_argument_is_refused():
    x = X.clone()
    x.scale = 2.0
    inner = ow.op(lambda t: t * getattr(t, "scale", 1.0))
    assert_close([inner(X), inner(X)], [X, X])
    ruled = ow.op(inner.reference)
    ruled.register_backward(lambda g, t: g)
    for f in (inner, ow.op(lambda t: t * t.scale), ow.op(lambda t: ruled(t))):
        with pytest.raises(ow.TraceError, match=r"`scale` is a Python attribute.*argument of its own"):
            f(x)


def test_an_attribute_of_an_enum_argument_is_seen():
    mode = enum.Enum("Mode", "A").A
    mode.scale = 2.0
    assert_follows(ow.op(lambda x, mode: x * mode.scale), lambda: setattr(mode, "scale", 3.0), mode)


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_scripted_helper_is_refused_unless_it_only_reads_sizes():
    @torch.jit.script
    def cubed(x):
        return x * x * x

    @torch.jit.script
    def rows(x) -> int:
        return x.size(0)

    with pytest.raises(ow.TraceError, match=r"test_state.py:\d+.*without torch.jit.script"):
        ow.op(lambda x: cubed(x) + 1)(X)
    f = ow.op(lambda x: x * rows(x))
    assert [f(torch.ones(n))[0].item() for n in (2, 3, 5)] == [2, 3, 5]


def test_what_a_body_makes_for_itself_or_logs_is_not_guarded(caplog):
    runs = []

    class Total:
        def __init__(self):
            self.parts, self.itself = [], self

        def add(self, part):
            self.parts = [*self.parts, part]

    @ow.op
    def f(x):
        runs.append(1)
        logging.getLogger("model").warning("tracing %s", CONFIG)
        print("tracing")
        total = Total()
        for n in range(3):
            total.add(x * n)
        return sum(total.parts)

    for _ in range(3):
        assert_close(f(X), X * 3)
        logging.getLogger("model").warning("called")
    assert len(runs) == 1


@contextlib.contextmanager
def hooked(get, install):
    names, usual = [], get()
    install(hook := lambda frame, event, argument: names.append(frame.f_code.co_name))
    try:
        yield
        assert get() is hook and "__get__" in names
    finally:
        install(usual)


@contextlib.contextmanager
def profiled():
    with cProfile.Profile() as profile:
        yield
        helper(X)
    assert {"__get__", "helper"} <= {name for _, _, name in pstats.Stats(profile).stats}


@pytest.mark.parametrize("tools", ["p", "t", "c", "pt", "ct"])
def test_state_is_seen_beside_profilers_and_debuggers(tools, monkeypatch):
    class Field:
        def __get__(self, instance, owner):
            return SCALE

    holder = type("Holder", (), {"scale": Field()})()
    starts = {"p": hooked(sys.getprofile, sys.setprofile), "t": hooked(sys.gettrace, sys.settrace), "c": profiled()}
    f = ow.op(lambda x: x.sin() * holder.scale)
    with contextlib.ExitStack() as stack:
        for tool in tools:
            stack.enter_context(starts[tool])
        f(X)
    assert_follows(f, lambda: monkeypatch.setattr(THIS, "SCALE", 3.0))


def test_a_body_that_changes_what_it_reads_runs_every_time():
    step = 0

    @ow.op
    def f(x):
        nonlocal step
        step += 1
        return x * step

    assert [f(X)[0].item() for _ in range(3)] == [1, 2, 3]


def test_a_body_is_traced_once_for_all_sizes_and_floats():
    calls = []

    @ow.op
    def f(x, scale=1.0):
        calls.append(1)
        return x * scale * x.shape[-1] ** -0.5

    for size in range(2, 40):
        x = torch.randn(size, size + 1)
        assert_close(f(x, scale=size / 3), x * size / 3 * (size + 1) ** -0.5)
    assert_close(f(x), x * 40**-0.5)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * random.random(),
        lambda x: x * np.random.rand(),
        lambda x: x * np.random.default_rng().random(),
        lambda x: x * time.time(),
        lambda x: x * next(COUNTER),
    ],
)
def test_state_that_changes_by_itself_is_refused(body):
    with pytest.raises(ow.TraceError, match=r"test_state.py:\d+.*new value each time"):
        ow.op(body)(X)


COUNTER = iter(range(100))


def test_state_reached_by_a_computed_name_is_refused():
    with pytest.raises(ow.TraceError, match="`globals` reaches state that cannot be guarded"):
        ow.op(lambda x: x * globals()["SCALE"])(X)


def test_state_too_large_to_guard_is_refused():
    array, items = np.zeros(100_000), list(range(100_000))
    with pytest.raises(ow.TraceError, match="too large to guard"):
        ow.op(lambda x: x * array[0])(X)
    with pytest.raises(ow.TraceError, match="values to guard"):
        ow.op(lambda x: x * items[0])(X)


def test_a_tensor_that_no_guard_reaches_is_refused():
    with pytest.raises(ow.TraceError, match="Pass it as an argument"):
        ow.op(lambda x: x * torch.from_numpy(np.ones(2)))(X)


def test_an_op_that_keeps_retracing_warns_once_and_names_the_cause():
    f = ow.op(lambda x, label: x + 1)
    with pytest.warns(UserWarning, match="the argument `label`") as caught:
        for label in range(200):
            f(X, label)
    assert len(caught) == 1


def test_a_warm_call_tells_every_kind_of_argument_apart():
    pair = namedtuple("Pair", "a b")
    f = ow.op(lambda x, k=1, *, extra=None: (x * k if extra is None else x * k + extra[1]) / 1)
    whole = torch.tensor([1, 2])
    calls = [((k,), {}) for k in (1, 2, 2.5, True, np.float32(0.5), np.int64(3), X, -0.0)]
    calls += [((), {"extra": extra}) for extra in ((0, 1), [0, 2], (0, 0.5), pair(0, X), {1: 4}, None)]
    for args, kwargs in [call for call in calls for _ in range(2)] * 2:
        assert_close(f(whole, *args, **kwargs), f.reference(whole, *args, **kwargs))
