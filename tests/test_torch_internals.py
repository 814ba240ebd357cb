import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from needs import needs_fork

import opwright as ow
from opwright import torch_internals

# Each name is hidden from Opwright alone, before it is imported, since PyTorch itself still needs most of them.
_WITHOUT_EACH_NAME = """
import functools, os, sys, warnings, torch

def attempt(path):
    reduce = functools.reduce
    def lookup(function, parts, *start):
        return reduce(function, ["gone"] if parts == path.split(".") else parts, *start)
    functools.reduce = lookup
    import opwright as ow
    x = torch.ones(512, 1024, requires_grad=True)
    try:
        with warnings.catch_warnings(record=True) as warned:
            for _ in range(2):
                ow.cube(x).sum().backward()
    except ow.OpwrightError as error:
        assert path in str(error)
        return "fails"
    assert x.grad.unique().tolist() == [6]
    return "warns" if any(path in str(warning.message) for warning in warned) else "works"

for path in sys.argv[1:]:
    if not os.fork():
        print(attempt(path), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, path
"""
_WITHOUT = {
    "tensor_guards": "warns",
    "empty_strided": "warns",
    "storage_users": "warns",
    "function_base": "works",
    "set_frame_strategy": "works",
    "add_batch_dim": "works",
    "transforms_active": "fails",
}


def outcomes(keys):
    paths = [torch_internals.NAMES[key] for key in keys]
    done = subprocess.run([sys.executable, "-c", _WITHOUT_EACH_NAME, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(zip(keys, done.stdout.split(), strict=True))


@pytest.mark.parametrize("key", torch_internals.NAMES)
def test_pytorch_still_has_the_private_name(key):
    assert torch_internals.has_private(key), f"torch.{torch_internals.NAMES[key]} has gone"


@needs_fork
def test_a_missing_name_costs_only_the_feature_that_needs_it():
    assert outcomes(_WITHOUT) == _WITHOUT


@pytest.mark.slow
@needs_fork
def test_no_missing_name_stops_the_import_or_gives_a_wrong_number():
    assert _WITHOUT.items() <= outcomes(torch_internals.NAMES).items()


def test_python_functions_are_traced_through_on_a_release_that_cannot_redispatch(monkeypatch):
    def body(x):
        return F.max_pool2d(F.layer_norm(1 - x**2, (6,)), 2).norm(dim=-1)

    monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    ow.check(ow.op(body), torch.randn(2, 4, 6))
