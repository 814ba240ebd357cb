"""The example's network on the real images, if Debian's dataset-fashion-mnist is installed."""

import copy
import importlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    if not importlib.import_module("fashion_mnist_data").DEBIAN_FOLDER.exists():
        pytest.skip("needs the package dataset-fashion-mnist")
    return importlib.import_module("fashion_mnist")


def test_the_loss_follows_the_cpus_from_the_same_weights(example):
    (train, _), start, curves = example.load(None), example.Network(), []
    for where in ("cpu", "ocl"):
        model, losses = copy.deepcopy(start).to(where), []
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
        for batch in torch.arange(40 * example.BATCH).split(example.BATCH):
            loss = F.cross_entropy(model(train.images[batch].to(where)), train.labels[batch].to(where))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        curves.append(torch.tensor(losses))
    torch.testing.assert_close(curves[1][:5], curves[0][:5], rtol=1e-4, atol=0)
    torch.testing.assert_close(curves[1], curves[0], rtol=0.02, atol=0)  # rounding grows from step to step


def test_one_epoch_reaches_86_percent(example, capsys):
    example.main(["--device", "ocl", "--epochs", "1"])
    assert float(re.search(r"accuracy ([\d.]+)%", capsys.readouterr().out)[1]) >= 86
