"""The two sparse examples, at small sizes and on made-up data."""

import importlib
import re
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.cpu_only
SMALL = ["--hidden-size", "32", "--batch-size", "4", "--seconds", "0"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def test_the_benchmark_prints_every_method(example, capsys):
    example("sparse_benchmark_spmm").main([*SMALL, "--block-size", "4"])
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("dense", "CSR", "BSR", "gather-scatter", "Opwright"))


def test_the_sweep_saves_a_plot(example, tmp_path):
    example("sparse_benchmark_spmm").main([*SMALL, "--sweep", "--output", str(tmp_path / "sweep.png")])
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("sparse_benchmark_spmm", [*SMALL, "--block-size", "5"], "5.*32"),
        ("sparse_benchmark_spmm", [*SMALL, "--density", "2"], "2.0"),
        ("sparse_fashion_mnist", ["--block-size", "5"], "5.*784"),
        ("sparse_fashion_mnist", ["--density", "2"], "2.0"),
    ],
)
def test_bad_flags_are_usage_errors(example, capsys, name, flags, message):
    with pytest.raises(SystemExit):
        example(name).main(flags)
    assert re.search(f"error: .*{message}", capsys.readouterr().err)


def test_the_pruned_network_learns(example, monkeypatch, capsys):
    module, labels = example("sparse_fashion_mnist"), torch.arange(1024) % 10
    split = example("fashion_mnist_data").Split(torch.randn(10, 1, 28, 28)[labels], labels)
    monkeypatch.setattr(module, "load", lambda folder: (split, split))
    module.main(["--hidden-size", "64", "--epochs", "4", "--density", "0.25"])
    assert float(re.search(r"fine-tuned\D+([\d.]+)%", capsys.readouterr().out)[1]) > 90
