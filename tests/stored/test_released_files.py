"""What users stored with a release opens whole. Each folder of fixtures was written by the commit that names it."""

import os
import pickle
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from stored.models import mixed, nearest
from torch.testing import assert_close

import opwright as ow


@pytest.fixture(params=sorted(Path(__file__).with_name("fixtures").iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


def snake(x, alpha):
    return x + torch.sin(alpha * x) ** 2 / alpha


def test_a_pickled_model_runs_and_trains(release):
    model, x = torch.load(release / "model.pt", weights_only=False), torch.randn(7, 16, requires_grad=True)
    wide, alpha = x.detach().double().requires_grad_(), torch.linspace(0.5, 2, 16).double().requires_grad_()
    hidden = F.rms_norm(snake(wide + (wide.clamp(-1, 1) - wide).detach(), alpha), [16], eps=1e-6)
    expected = F.linear(hidden, model.sparse.weight.to_dense().double(), model.sparse.bias.double())
    found = model(x)
    gradients = torch.autograd.grad(found.sin().sum(), [x, model.snake.alpha])
    exact = torch.autograd.grad(expected.sin().sum(), [wide, alpha])
    assert_close((found, gradients), (expected, exact), check_dtype=False, rtol=1e-4, atol=1e-5)
    assert model.norm is ow.rms_norm


def test_a_pickled_method_keeps_its_object(release):
    method, x = pickle.loads((release / "method.pickle").read_bytes()), torch.randn(3, 16)
    assert_close(method(x), snake(x, torch.linspace(0.5, 2, 16)))


def test_an_exported_graph_runs_and_trains_at_other_sizes(release):
    module = torch.export.load(release / "graph.pt2").module()
    x, places = (torch.randn(9, 16) / 8).requires_grad_(), torch.tensor([8, 1, 1, 4])
    found, expected = module(x, places), mixed(x.double() * 2, places)
    gradients = [torch.autograd.grad(result.sin().sum(), x) for result in (found, expected)]
    assert_close((found, gradients[0]), (expected, gradients[1]), check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("body", "shapes"), [(torch.sin, [(5000,)]), (nearest, [(3000, 8), (2000, 8)])])
def test_the_winners_of_a_tuning_file_are_used(release, body, shapes, tmp_path, monkeypatch):
    args = [torch.randn(shape) for shape in shapes]
    with torch.no_grad():
        default = ow.op(body).explain(*args)
    machine = f"{re.search('for (.*) with', default)[1]}, {os.cpu_count()} x"
    (path := tmp_path / "tuning.json").write_text(
        re.sub(r'[^"]+, \d+ x', machine, (release / "tuning.json").read_text())
    )
    monkeypatch.setenv("OPWRIGHT_TUNING_FILE", str(path))
    forward = ow.op(body).explain(*args).partition("saved for backward")[0]
    assert re.search(r": .*3 x \d+ lanes", forward) and not re.search(r"3 x \d+ lanes", default)
    assert_close(ow.op(body)(*args), body(*args))
