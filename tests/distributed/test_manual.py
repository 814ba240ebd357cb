"""Runs every code block of docs/distributed.md, and measures what its formulas promise."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.ranks import on_ranks
from needs import GLOO_ON_LOOPBACK, needs_posix

from opwright import collectives, sharded

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "distributed.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
ONE_MACHINE, SEVERAL_MACHINES = (code for language, code in BLOCKS if language != "python")
COSTS = MANUAL.partition("## Bytes sent")[2]
FORMULAS = {name: formulas for name, *formulas in re.findall(r"^\| `(\w+)` \| `(.+)` \| `(.+)` \|$", COSTS, re.M)}


def launch(command, *machines):
    """Runs `command` once for each machine's variables, all at once and on loopback. Returns the first's output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        **GLOO_ON_LOOPBACK,
        **dict.fromkeys(("HOST", "PET_MASTER_ADDR"), "127.0.0.1"),
        **dict.fromkeys(("PORT", "PET_MASTER_PORT"), port),
    }
    options = {"shell": True, "cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ExitStack() as stack:
        launchers = [subprocess.Popen(f"exec {command}", env=environment | own, **options) for own in machines]
        for launcher in launchers:
            stack.callback(launcher.terminate)
        outputs = [launcher.communicate(timeout=300)[0] for launcher in launchers]
    assert all(launcher.returncode == 0 for launcher in launchers), "\n".join(outputs)
    return outputs[0]


def assert_same_falling_curves(output, ranks):
    assert f"split {ranks} ways" in output
    split, whole = zip(*re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE), strict=True)
    assert list(map(float, split)) == pytest.approx(list(map(float, whole)), abs=1e-5)
    assert float(split[-1]) < float(split[0]) / 2


@needs_posix
@pytest.mark.thorough
def test_the_example_trains_with_the_single_process_loss_curve():
    assert_same_falling_curves(launch(ONE_MACHINE, {}), ranks=2)


@needs_posix
@pytest.mark.thorough
def test_the_several_machine_command_joins_two_launchers():
    machines = [{"NODES": "2", "NODE": str(node), "RANKS_PER_NODE": "1"} for node in range(2)]
    assert_same_falling_curves(launch(SEVERAL_MACHINES, *machines), ranks=2)


@needs_posix
@pytest.mark.thorough
def test_the_python_blocks_run_as_one_script(tmp_path):
    script = tmp_path / "manual.py"
    script.write_text("\n".join(code for language, code in BLOCKS if language == "python") + "\nprint('finished')")
    assert launch(f"torchrun --nproc-per-node 2 '{script}'", {}).count("finished") == 2


def bytes_sent(function):
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as spy:
        result = function()
    messages = [message for call in spy.call_args_list for message in call.args[0]]
    return result, sum(message.tensor.nbytes for message in messages if message.op is dist.isend)


@on_ranks(2, 3, 4)
def test_each_rank_sends_the_bytes_that_the_formulas_give(size):
    M, K, N, R = 36, 240, 60, size

    def tensor(*shape):
        return torch.randn(shape, requires_grad=True)

    x = tensor(M, K)
    calls = {name: (getattr(collectives, name), x, R) for name in collectives.__all__ if name.islower()} | {
        "rowcolrow_sharded_matmul": (sharded.rowcolrow_sharded_matmul, tensor(M // R, K), tensor(K, N // R), R, 5),
        "repcolcol_sharded_matmul": (sharded.repcolcol_sharded_matmul, x, tensor(K, N // R), R),
        "colrowrep_sharded_matmul": (sharded.colrowrep_sharded_matmul, tensor(M, K // R), tensor(K // R, N), R),
        "ring_reduce": (sharded.ring_reduce, lambda x, y: (x @ y.T).sum(1), x, tensor(N, K)),
    }
    assert calls.keys() == FORMULAS.keys()
    symbols = {"M": M, "K": K, "N": N, "R": R, "s": 4, "B": x.nbytes, "S": N * K * 4}
    for name, (function, *arguments) in calls.items():
        result, forward = bytes_sent(lambda function=function, arguments=arguments: function(*arguments))
        _, backward = bytes_sent(result.sum().backward)
        expected_forward, expected_backward = (round(eval(formula, symbols)) for formula in FORMULAS[name])
        description = 200 * (R - 1) if name == "ring_reduce" else 0
        assert 0 <= forward - expected_forward <= description, name
        assert backward == expected_backward, name


def test_the_figures_for_many_ranks_follow_from_the_formulas():
    rows = re.findall(r"^\| (\d+) \| ([\d.]+) \| (\d+) \| ([\d.]+) \| (\d+) \|$", COSTS, re.MULTILINE)
    assert [row[0] for row in rows] == ["2", "64", "1024"]
    for ranks, *figures in rows:
        symbols = dict.fromkeys("MKN", 16384) | {"R": int(ranks), "s": 4}
        for layout, stated in ("rowcolrow", figures[:2]), ("repcolcol", figures[2:]), ("colrowrep", figures[2:]):
            sent = sum(eval(formula, symbols) for formula in FORMULAS[f"{layout}_sharded_matmul"])
            assert stated == [f"{sent / 2**30:.2f}", f"{6 * 16384**3 / int(ranks) / sent:.0f}"]
