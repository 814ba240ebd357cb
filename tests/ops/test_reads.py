"""Each way to read Python state is followed, or refused with a remedy, or listed in the manual as out of sight."""

import contextlib
import importlib
import itertools
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import opwright as ow

_MODULES = (
    "argparse builtins collections configparser contextlib contextvars copy ctypes dataclasses enum functools "
    "importlib inspect itertools json logging math operator os pickle pkgutil random sys threading time torch types "
    "typing weakref"
)
_START = """
import concurrent.futures, numpy as np, opwright as ow
from torch import nn
from unittest import mock
from . import settings
class Box: pass
box = Box(); box.scale = 2.0
space = types.SimpleNamespace(scale=2.0)
X = torch.tensor([1.0, 2.0])
"""
_NUMBERS = itertools.count()
_BLOCKS = Path(__file__).with_name("ways_to_read.txt").read_text().split("\n# ")[1:]
WAYS = {title: lines for title, *lines in (block.strip().splitlines() for block in _BLOCKS)}
FOLLOWED = [title for title in WAYS if not title.startswith(("refused", "unseen"))]

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")


def titles(start):
    return [title for title in WAYS if title.startswith(start)]


@pytest.fixture(params=["model.py", pytest.param("site-packages/model.py", marks=pytest.mark.slow)])
def path(request):
    """An installed package's helpers are searched only once they run."""
    return request.param


@pytest.fixture
def user(title, path, monkeypatch, tmp_path):
    """The module that a way describes, with its `body`, and its `change` as a function."""
    *setup, result, change = WAYS[title]
    # Dynamo remembers a module by its name.
    parts = "", ".settings", f".model_{next(_NUMBERS)}"
    package, settings, module = (types.ModuleType(f"users_package{name}") for name in parts)
    package.__path__, package.settings, settings.SCALE, module.__package__ = [], settings, 2.0, package.__name__
    for each in (package, settings, module):
        monkeypatch.setitem(sys.modules, each.__name__, each)
    with contextlib.ExitStack() as stack:
        names = vars(module)
        names |= {name: importlib.import_module(name) for name in _MODULES.split()}
        names |= {"undo": stack.callback, "folder": tmp_path, "change": lambda: exec(change, names)}
        exec(compile("\n".join([_START, *setup, f"def body(x): return {result}"]), path, "exec"), names)
        yield module


def settled(f, x):
    """The result once the call is warm, so that the warm path is the one that has to notice a change."""
    return [f(x) for _ in range(4)][-1]


def assert_follows(f, user):
    before = settled(f, user.X)
    assert_close(before, user.body(user.X))
    user.change()
    after = f(user.X)
    assert_close(after, user.body(user.X))
    assert not torch.equal(before, after)


@pytest.mark.parametrize("title", FOLLOWED)
def test_a_change_is_followed(user):
    assert_follows(ow.op(user.body), user)


@pytest.mark.parametrize("title", FOLLOWED)
def test_a_body_is_not_traced_again_while_nothing_changes(user):
    runs = []
    f = ow.op(lambda x: runs.append(1) or user.body(x))
    settled(f, user.X)
    runs.clear()
    f(user.X)
    assert not runs


@pytest.mark.parametrize(
    "title", [pytest.param(title, marks=[pytest.mark.slow] * bool(n % 16)) for n, title in enumerate(FOLLOWED)]
)
def test_a_change_is_followed_under_torch_compile(user):
    torch.compiler.reset()
    f = ow.op(user.body)
    assert_follows(torch.compile(lambda x: f(x), backend="aot_eager"), user)


@pytest.mark.parametrize("title", titles("refused:"))
def test_a_read_that_cannot_be_followed_is_refused(user):
    f = ow.op(user.body)
    for _ in range(2):
        with pytest.raises(ow.TraceError, match=r"model\.py:\d+.*\. (Pass|Name|Call) "):
            f(user.X)


@pytest.mark.parametrize("title", titles("refused once changed:"))
def test_a_change_that_makes_a_body_unfit_is_refused(user):
    f = ow.op(user.body)
    assert_close(settled(f, user.X), user.body(user.X))
    user.change()
    with pytest.raises(ow.TraceError) as first:
        ow.op(user.body)(user.X)
    with pytest.raises(ow.TraceError) as later:
        f(user.X)
    assert str(later.value) == str(first.value)


@pytest.mark.parametrize("title", titles("unseen:"))
def test_what_the_manual_lists_as_unseen_keeps_its_first_value(user):
    f = ow.op(user.body)
    before = settled(f, user.X)
    user.change()
    assert torch.equal(f(user.X), before) and not torch.equal(user.body(user.X), before)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert.BertLayer", "gpt2.GPT2Block"])
def test_a_layer_of_transformers_runs_in_a_body_and_follows_its_mode(name):
    transformers = pytest.importorskip("transformers", reason="needs `pip install 'opwright[models]'`")
    family, kind = name.split(".")
    config = transformers.AutoConfig.for_model(family, hidden_size=16, num_attention_heads=2)
    config._attn_implementation = "eager"
    layer = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), kind)(config).eval()
    f, x = ow.op(lambda x: layer(x)), torch.randn(2, 5, 16)
    assert_close(settled(f, x), layer(x))
    layer.train()
    assert not torch.equal(f(x), f(x))
