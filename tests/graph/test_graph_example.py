"""examples/graph_mnist.py: on made-up data, and in the slow tests on the real set."""

import importlib
import re
import subprocess
import sys

import pytest
from test_examples import EXAMPLES, FILES


@pytest.fixture
def made_up(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    return ["--data", str(tmp_path)]


@pytest.fixture
def train(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(*arguments):
        importlib.import_module("graph_mnist").main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


def figures(name, output):
    return [float(figure) for figure in re.findall(rf"{name} ([\d.]+)", output)]


def test_it_learns_and_resumes_to_the_same_losses(train, made_up, tmp_path):
    whole, saved = train(*made_up, "--epochs", 8), ("--checkpoint", tmp_path / "run.safetensors")
    assert figures("accuracy", whole)[-1] == 100
    assert train(*made_up, *saved, "--epochs", 3) + train(*made_up, *saved, "--epochs", 8, "--resume") == whole


@pytest.mark.slow
def test_two_ranks_follow_one(train, made_up):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", "2", EXAMPLES / "graph_mnist.py", *made_up]
    shared = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert figures("loss", shared) == pytest.approx(figures("loss", train(*made_up)), rel=1e-4)


@pytest.mark.slow
def test_it_reaches_86_percent(train):
    if not importlib.import_module("fashion_mnist_data").DEBIAN_FOLDER.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    assert figures("accuracy", train())[-1] >= 86
