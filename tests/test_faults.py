"""Interrupts, forks, exits, and programs and shapes without end."""

import gc
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from needs import needs_fork
from torch.testing import assert_close

import opwright as ow
from opwright.compiler.lock import COMPILING
from opwright.trace.rolling import tape


def script(text, device, **options):
    start = "import os, signal, sys, threading, torch, opwright as ow\n" + "import opwright.ocl\n" * (device == "ocl")
    command = [sys.executable, "-c", f"{start}device = {device!r}\n{text}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def calls_made(function, interrupt_at=None):
    """Ctrl-C arrives between bytecodes, so it can be raised at any function's entry."""
    count = itertools.count()

    def hook(frame, event, argument):
        if event == "call" and "opwright" in frame.f_code.co_filename and next(count) == interrupt_at:
            raise KeyboardInterrupt

    sys.setprofile(hook)
    try:
        function()
    finally:
        sys.setprofile(None)
    return next(count)


@pytest.mark.parametrize("rounds", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt inside a finaliser
def test_an_interrupt_anywhere_in_a_compile_leaves_the_op_and_pytorch_sound(rounds):
    x, rng, interrupted = torch.randn(3, 20, requires_grad=True), random.Random(0), 0

    def step(f):
        return f(x), *torch.autograd.grad(f(x).sum(), x)

    def new_op(n):
        return ow.op(lambda x: (x * (1000 * rounds + n)).amax(-1) + x.sum(-1))

    thresholds = gc.get_threshold()
    step(new_op(-2))
    total = calls_made(lambda: step(new_op(-1)))
    for n in range(rounds):
        f = new_op(n)
        try:
            calls_made(lambda f=f: step(f), int(total * rng.random() ** 2))
        except KeyboardInterrupt:
            interrupted += 1
        assert torch.is_grad_enabled() and not torch.overrides.has_torch_function((x,))
        assert_close(step(f), step(f.reference))
        assert gc.get_threshold() == thresholds
    other = threading.Thread(target=lambda: COMPILING.acquire() and COMPILING.release(), daemon=True)
    other.start(), other.join(60)
    assert not other.is_alive() and interrupted > 0.8 * rounds


def test_ctrl_c_during_a_compile_ends_the_process_as_usual(device, tmp_path):
    text = """
from opwright.runtime import disk_cache
disk_cache.os.replace = lambda *paths: signal.raise_signal(signal.SIGINT)
ow.cube(torch.ones(5).to(device))
"""
    done = script(text, device, env=os.environ | {"OPWRIGHT_CACHE_DIR": str(tmp_path)})
    control_c_exit = 0xC000013A if sys.platform == "win32" else -signal.SIGINT
    assert done.returncode == control_c_exit and done.stderr.endswith("KeyboardInterrupt\n")
    assert list(tmp_path.iterdir()) == []


@needs_fork
def test_a_forked_child_that_has_run_an_op_on_threads_can_exit():
    text = """
torch.set_num_threads(2)
ow.cube(torch.ones(1 << 20))
if not os.fork():
    signal.alarm(60)
    ow.cube(torch.ones(1 << 20))
    sys.exit(0)
print(os.wait()[1])
"""
    assert script(text, "cpu").stdout == "0\n"


@needs_fork
def test_a_fork_during_a_compile_and_an_exit_with_work_queued_end_cleanly(device):
    text = """
from opwright.compiler.lock import COMPILING
torch.set_num_threads(2)
x = ow.cube(torch.ones(1 << 20)).to(device)
ow.cube(x)
inside, leave = threading.Event(), threading.Timer(0.2, lambda: None)
def slow(x):
    return x * 5
def compiling():
    with COMPILING:
        leave.start(), inside.set(), leave.join()
        ow.op(slow)(torch.ones(3))
threading.Thread(target=compiling).start()
inside.wait()
if not os.fork():
    signal.alarm(60)
    print(ow.op(lambda x: x * 7)(torch.ones(1 << 20)).mean().item())
    try:
        print(ow.cube(x)[0].item())
    except RuntimeError as error:
        print("forked" in str(error) and "refused")
    sys.exit(0)
assert os.wait()[1] == 0
for _ in range(200):
    x = ow.cube(x)
"""
    done = script(text, device, env=os.environ | {"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split() == ["7.0", "1.0" if device == "cpu" else "refused"]


@pytest.mark.parametrize("count", [2000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_shapes_without_end_leave_memory_and_compilations_bounded(count):
    f, before = ow.op(lambda x, w: (x * w).sum(-1)), ow.cache_info()
    shapes = random.Random(0).sample(list(itertools.product(range(1, 120), repeat=2)), count)

    def objects_after(some):
        for rows, columns in some:
            assert f(torch.ones(rows, columns), torch.ones(columns)).tolist() == [columns] * rows
        f(torch.ones(1, 1), torch.ones(1))
        gc.collect()
        return len(gc.get_objects())

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        start = objects_after([])
        early, late = objects_after(shapes[:500]), objects_after(shapes[500:])
    after = ow.cache_info()
    assert late - start < 1.5 * (early - start)
    assert after.compiles + after.disk_hits - before.compiles - before.disk_hits <= 30


@pytest.mark.slow
def test_the_work_of_compiling_5000_operations_is_in_proportion():
    def work(operations):
        def body(x, y):
            for _ in range(operations // 4):
                x = (x * 0.999 + y).tanh() - y
            return x

        x, y = torch.randn(2, 50, dtype=torch.float64, requires_grad=True)
        found = []
        count = calls_made(lambda: found.extend(torch.autograd.grad(ow.op(body)(x, y).sum(), (x, y))))
        assert_close(found, list(torch.autograd.grad(body(x, y).sum(), (x, y))))
        return count

    assert work(5000) < 7 * work(1000)


def test_a_body_without_end_is_stopped_at_the_limit(monkeypatch):
    def body(x):
        while True:
            x = x + 1

    monkeypatch.setattr(tape, "MOST_CALLS", 200)
    with pytest.raises(ow.TraceError, match="more than 200 operations"):
        ow.op(body)(torch.ones(1))


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        (lambda x: x + 1, (1,) * 17, "17 dimensions"),
        (lambda x: x.view((2,) * 20) + 1, (2**20,), "20 dimensions"),
        (lambda x: x + torch.tensor([1] * 2000), (1,), "1024"),
        (lambda x: x.unbind(), (10**9,), "50,000"),
        (lambda x: x.split(2), (10**9,), "50,000"),
    ],
)
def test_past_a_limit_the_refusal_comes_before_any_work(body, shape, message):
    before = ow.cache_info()
    with pytest.raises(ow.TraceError, match=message):
        ow.op(body)(torch.ones(()).expand(shape))
    assert ow.cache_info() == before


@pytest.mark.parametrize(
    "name", ['x"\n@evil', "../../evil", "*/ #error evil", "evil\0\ud800", "evil" * 5000], ids=range(5)
)
def test_a_name_changes_no_code_and_no_path(name, tmp_path, monkeypatch):
    def named(name):
        def body(x):
            return x * 104729

        body.__name__ = body.__qualname__ = name
        return ow.op(body)

    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path / "a" / "b"))
    x = torch.arange(3)
    for target in "cpu", "opencl", "cuda":
        assert named(name).source(x, target=target) == named("plain").source(x, target=target)
    assert named(name)(x).tolist() == [0, 104729, 209458]
    assert list(tmp_path.rglob("*evil*")) == []


@pytest.mark.parametrize(
    ("body", "arguments", "cause"),
    [
        (lambda x, k, step: x * (step >= 0), lambda n: (1, n), "the argument `step`"),
        (lambda x, a, b: x * a * (int(b) >= 0), lambda n: (n / 2, n / 1), "the argument `b`, which it uses as"),
        (lambda x, k, batch: x * (len(batch) > 0), lambda n: (int(n > 2), torch.ones(n + 2)), "the argument `batch`"),
        (
            lambda x, fixed, pair: x * (len(fixed) + len(pair[1].view(-1, 2)) > 0),
            lambda n: (torch.ones(3), (0.5, torch.ones(2 * n + 4))),
            "the shape or dtype of the argument `pair`",
        ),
    ],
    ids=["int", "float", "size", "nested size"],
)
def test_an_op_that_keeps_recompiling_warns_once_and_names_the_argument(body, arguments, cause):
    f = ow.op(body)
    with pytest.warns(UserWarning, match=cause) as warned:
        for n in range(70):
            f(torch.ones(2), *arguments(n))
    assert [warning.filename for warning in warned] == [__file__]


def joining(count):
    parts = [torch.randn(2, 2 + n % 5, dtype=torch.float64, requires_grad=True) for n in range(count)]

    def step(f):
        result = f(parts)
        return result, *torch.autograd.grad(result.square().sum(), parts)

    f, found = ow.op(lambda parts: torch.cat(parts, 1).flip(1)[:, 1:] * count), []
    calls = calls_made(lambda: found.extend(step(f)))
    assert_close(found, list(step(f.reference)))
    return calls


def test_many_tensors_of_different_lengths_are_joined():
    joining(19)


@pytest.mark.slow
def test_the_work_of_compiling_a_long_cat_is_in_proportion():
    assert joining(200) < 7 * joining(50)


def test_an_update_passes_through_a_chain_of_views_longer_than_pythons_stack():
    def body(x):
        whole = view = x * 1
        for _ in range(sys.getrecursionlimit() + 1):
            view = view.T
        whole[0] = 7
        view.mul_(2)
        return whole + view.T

    x = torch.randn(2, 3, requires_grad=True)
    found, expected = ((y, *torch.autograd.grad(y.sum(), x)) for y in (ow.op(body)(x), body(x)))
    assert_close(found, expected)
