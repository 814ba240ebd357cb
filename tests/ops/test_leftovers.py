"""A trace leaves the process as it found it: nothing symbolic in a cache, and no mode after an interrupt."""

import contextlib
import copy
import functools
import gc
import itertools
import json
import pickle
import sys
import threading
import types

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import opwright as ow
from opwright.compiler.lock import COMPILING


@pytest.mark.parametrize("plain_first", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: einops.rearrange(x, "b (h d) -> b h d", h=2),
        lambda x: einops.rearrange(x, "b (h d) -> h (b d)", d=x.shape[1] // 2),
        lambda x: einops.reduce(x, "b (h d) -> b h", "max", h=2),
        lambda x: einops.repeat(x, "b d -> b (d r)", r=3),
        lambda x: einops.einsum(x, x, "a d, b d -> a b"),
        lambda x: einops.unpack(*einops.pack([x, x[:, 0]], "b *"), "b *")[0],
    ],
)
def test_einops_works_before_and_after_plain_use_at_changing_sizes(body, plain_first):
    f = ow.op(body)
    for rows, columns in [(3, 8), (5, 12), (3, 8), (4, 6)]:
        x = torch.randn(rows + 10 * plain_first, columns)
        if plain_first:
            body(x)
        assert_close(f(x), body(x))
        assert_close(ow.op(lambda x: body(x))(x), body(x))
    ow.check(f, x)


def test_einops_needs_one_trace_for_all_sizes():
    runs = []
    f = ow.op(lambda x: runs.append(1) or einops.rearrange(x, "b (h d) -> h b d", h=2))
    for n in range(2, 9):
        x = torch.randn(n, 4 * n)
        assert_close(f(x), x.view(n, 2, -1).transpose(0, 1))
    assert len(runs) == 1


def in_a_dict(function):
    table = {}
    return lambda *key: table[key] if key in table else table.setdefault(key, function(*key))


@pytest.fixture(params=[functools.cache, functools.lru_cache(4), in_a_dict])
def cached(request):
    gc.freeze()  # a trace that leaks searches the heap, which earlier tests have filled
    yield request.param
    gc.unfreeze()


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda n, k: (n // 2, 2), lambda x, shape: x.view(shape)),
        (lambda n, k: (n, n), lambda x, shape: x + torch.ones(*shape)),
        (lambda n, k: [n, k], lambda x, pair: x * pair[0] + pair[1]),
        (lambda n, k: types.SimpleNamespace(scale=n**-0.5 * k), lambda x, found: found.scale * x),
        (lambda n, k: lambda x: F.pad(x, (n, 0), value=k), lambda x, pad: pad(x)),
        (lambda n, k: torch.arange(n) * k, lambda x, ramp: x + ramp),
        (lambda n, k: {"mask": torch.ones(n, n).tril().bool()}, lambda x, found: x.where(found["mask"], 0)),
        (lambda n, k: torch.full((n,), k, dtype=torch.bfloat16), lambda x, fill: x + fill),
    ],
)
def test_what_a_trace_caches_serves_plain_code_and_later_traces(cached, make, use):
    remembered, runs = cached(make), []

    def body(x, k):
        runs.append(1)
        return use(x, remembered(x.shape[0], k))

    f = ow.op(body)
    for n, k in [(4, 0.5), (6, 0.5), (4, 0.25), (4, 0.5)]:
        x = torch.randn(n)
        for function in (f, body, ow.op(body), f, f):
            assert_close(function(x, k), use(x, make(n, k)))
    runs.clear()
    f(x, k)
    assert not runs


def test_a_size_cached_under_no_key_keeps_its_first_value(cached):
    sizes = []
    first = cached(lambda: sizes.pop())
    f = ow.op(lambda x: sizes.append(x.shape[0]) or x * first())
    assert [f(torch.ones(n))[0].item() for n in (3, 5, 7, 3)] == [3, 3, 3, 3]


def test_a_cached_tensor_that_depends_on_data_is_the_one_that_the_call_used(cached):
    weight = torch.randn(4)
    noisy = cached(lambda: weight.exp() + torch.rand(4))
    f, x = ow.op(lambda x: x * noisy()), torch.randn(4)
    assert_close([f(x), f(x), f(x)], [x * noisy()] * 3)
    assert type(noisy()) is torch.Tensor


def test_a_module_may_grow_a_table_as_it_meets_longer_inputs():
    class Rotary(torch.nn.Module):
        length, table = 0, None

        def forward(self, x):
            if x.shape[0] > self.length:
                self.length, self.table = x.shape[0], torch.arange(x.shape[0]).cos()
            return x * self.table[: x.shape[0]]

    layer = Rotary()
    f = ow.op(layer)
    for n in (4, 4, 3, 9, 9, 5):
        x = torch.randn(n)
        assert_close([f(x), layer(x)], [x * torch.arange(n).cos()] * 2)
    assert json.dumps(layer.length) == "9" and type(layer.table) is torch.Tensor


def test_a_running_average_in_an_attribute_is_updated_at_every_call():
    state = types.SimpleNamespace(mean=torch.zeros(()))

    @ow.op
    def f(x):
        state.mean = (state.mean + x.mean()) / 2
        return x - state.mean

    assert [f(torch.full((3,), 8.0))[0].item() for _ in range(3)] == [4, 2, 1]
    assert state.mean.item() == 7


def test_sizes_that_were_keys_become_plain():
    counts, seen = {}, set()

    @ow.op
    def f(x):
        counts.setdefault(x.shape[0], 1), counts.setdefault((x.shape[0], "n"), 2), seen.add(x.shape[0])
        return x + 1

    f(torch.ones(3))
    assert json.dumps([[*counts.items()], [*seen]]) == '[[[3, 1], [[3, "n"], 2]], [3]]'


def test_a_backward_may_record_what_it_computes():
    log, f, x = {}, ow.op(lambda x: x * 2), torch.ones(2, requires_grad=True)
    f.register_backward(lambda g, x: log.update(g=g * 3, ones=torch.ones(2)) or g * 3)
    ow.op(lambda x: log.update(y=f(x) + 1) or f(x))(x).sum().backward()
    assert (x.grad.tolist(), log["y"].tolist(), log["ones"].tolist()) == ([3, 3], [3, 3], [1, 1])


def test_a_tensor_that_is_only_recorded_cannot_be_used_outside():
    log = []
    f = ow.op(lambda x: log.append((x * 2, x.shape)) or x + 1)
    f(torch.ones(3)), f(torch.ones(4))
    ((tensor, shape),) = log
    assert json.dumps(shape) == "[3]"
    with pytest.raises(ow.TraceError, match="Return it from the op"):
        tensor + 1


@pytest.mark.parametrize(
    "use",
    [
        lambda n, k: (n + 1, 2 * n, n // 2, n**k, -k, round(k), n == 4, k < n, f"{n:03} {k}", {4: 1}[n], [0] * n),
        lambda n, k: (isinstance(n, int), isinstance(k, float), list(range(n)), n.bit_length(), np.zeros(n).shape),
        lambda n, k: (pickle.loads(pickle.dumps(n)), copy.deepcopy([n, k])),
        lambda n, k: [
            t.tolist() for t in (torch.ones(2, n), torch.ones(8).view(n, -1), torch.ones(8)[:n], torch.eye(n))
        ],
        lambda n, k: [t.tolist() for t in (torch.arange(n), torch.full((n,), k), k * torch.ones(2) * n)],
        lambda n, k: [t.tolist() for t in (F.leaky_relu(-torch.ones(2), k), torch.ones(2).clamp(max=k))],
        lambda n, k: ow.op(lambda x, a, b: x.repeat(a) * b * n * k)(torch.ones(2), n, k).tolist(),
    ],
)
def test_a_number_in_a_bounded_cache_acts_as_a_plain_one(use):
    same = functools.lru_cache(4)(lambda name: given[name])
    given = {}

    def body(x, k):
        given.update(n=x.shape[0], k=k)
        return x * same("n") * same("k")

    ow.op(body)(torch.ones(4), 0.5)
    assert use(same("n"), same("k")) == use(4, 0.5)


def test_a_failed_trace_leaves_its_caches_usable(cached):
    ramp = cached(lambda n: (n, torch.arange(n)))
    x = torch.ones(4)
    with pytest.raises(ow.TraceError, match="unique"):
        ow.op(lambda x: (x * ramp(x.shape[0])[1]).unique())(x)

    def body(x):
        n, steps = ramp(x.shape[0])
        return x.view(n, 1) * steps

    assert_close([body(x), ow.op(body)(x)], [torch.arange(4.0).expand(4, 4)] * 2)


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class Dispatches(TorchDispatchMode):
    def __torch_dispatch__(self, func, kinds, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def process_state():
    return {
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "dispatch modes": torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
        "overrides": (torch._C._is_torch_function_enabled(), torch._C._is_torch_function_all_disabled()),
        "dispatch keys": (
            str(torch._C._dispatch_tls_local_include_set()),
            str(torch._C._dispatch_tls_local_exclude_set()),
        ),
        "autograd": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_fwd_grad_enabled()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        "autocast depth": (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        "collector": (gc.isenabled(), gc.get_threshold()),
        "lock": COMPILING._is_owned(),
        "tracer": ow.trace.tracer.ACTIVE.tracer,
        "hooks": (sys.getprofile(), [sys.monitoring.get_tool(n) for n in range(6)] if sys.version_info[1] > 11 else 0),
        "threads": threading.active_count(),
    }


def lines_run(function, interrupt_at=None):
    """Each line of Python that a call runs, as (code, line, how often it ran before)."""
    lines, counts, usual = [], {}, sys.gettrace()

    def hook(frame, event, argument):
        if event == "line":
            place = frame.f_code, frame.f_lineno
            lines.append((*place, next(counts.setdefault(place, itertools.count()))))
            if lines[-1] == interrupt_at:
                raise KeyboardInterrupt
        return hook

    sys.settrace(hook)
    try:
        function()
    finally:
        sys.settrace(usual)
    return lines


@contextlib.contextmanager
def under_modes():
    with torch.inference_mode(), torch.autocast("cpu", torch.float16), Functions(), Dispatches():
        yield


_SWITCHES = ("tracer.py", "interrupts.py", "torch_internals.py", "lock.py", "traces.py", "watch.py", "dispatch.py")
_SWITCHES += ("overrides.py", "grad_mode.py", "autocast_mode.py", "_python_dispatch.py", "test_leftovers.py")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt inside a finaliser
@pytest.mark.parametrize(
    ("caller", "everywhere"),
    [
        (contextlib.nullcontext, False),
        pytest.param(contextlib.nullcontext, True, marks=pytest.mark.slow),
        pytest.param(under_modes, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.thorough
def test_an_interrupt_at_any_line_of_a_trace_leaves_everything_as_it_was(caller, everywhere):
    x, settings = torch.tensor([1.0, 2.0]), types.SimpleNamespace(scale=2.0)

    def body(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = F.relu(x)
        return y * settings.scale

    def traced(f):
        return lambda: f(x)

    with caller():
        kept = ow.op(body)
        kept(x)
        before, lines, interrupted = process_state(), lines_run(traced(ow.op(body))), 0
        times = 3 if everywhere else 1
        lines = [line for line in lines if line[2] < times and (everywhere or line[0].co_filename.endswith(_SWITCHES))]
        for line in lines:
            f = ow.op(body)
            try:
                lines_run(traced(f), line)
            except KeyboardInterrupt:
                interrupted += 1
                assert process_state() == before, line  # while the traceback still holds the frames
            assert process_state() == before, line
            assert f._resolve((x,), {}).trace.program is kept._resolve((x,), {}).trace.program, line
        assert f(x).tolist() == (x + x).tolist()
    assert interrupted > 0.9 * len(lines) > 200
