"""examples/graph_gpt2.py on a tiny model with random weights, against the same model in PyTorch."""

import importlib
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed.ranks import on_ranks
from graph.programs import assert_all_close

EXAMPLES = Path(__file__).parents[2] / "examples"
LR, WORDS = 1e-2, np.random.default_rng(0).integers(45, size=(3, 4, 9))  # for three steps


def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        gpt2 = importlib.import_module("graph_gpt2")
    return gpt2, gpt2.TINY, gpt2.random_parameters(gpt2.TINY)


def logits_in_pytorch(config, p, words):
    def linear(x, name):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], p[f"{name}.weight"], p[f"{name}.bias"])

    x = p["wte.weight"][words] + p["wpe.weight"][: words.shape[1]]
    for h in (f"h.{n}" for n in range(config.layers)):
        qkv = (
            linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").unflatten(-1, (3, config.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        x = x + linear(
            F.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2), f"{h}.attn.c_proj"
        )
        x = x + linear(F.gelu(linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc"), approximate="tanh"), f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ p["wte.weight"].T


def losses_in_pytorch(config, parameters):
    p = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in parameters.items()}
    optimiser, losses = torch.optim.Adam(p.values(), LR, eps=1e-6), []
    for words in torch.tensor(WORDS):
        optimiser.zero_grad()
        losses.append(
            F.cross_entropy(logits_in_pytorch(config, p, words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())
        )
        losses[-1].backward()
        optimiser.step()
    return [loss.item() for loss in losses]


def losses_of(session, batches):
    runs = (session.run({session.inputs.words: w[:, :-1], session.inputs.labels: w[:, 1:]}) for w in batches)
    return [outputs[session.outputs[0]].item() for outputs in runs]


def test_a_layer_at_a_time_follows_pytorch_and_resumes_to_the_same_bits(tmp_path):
    gpt2, config, parameters = example()
    whole = gpt2.layer_at_a_time(config, parameters, (4, 8), LR, micro_batches=2)
    losses = losses_of(whole, WORDS[:1])
    whole.save_checkpoint(tmp_path)
    losses += losses_of(whole, WORDS[1:])
    assert_all_close(losses, losses_in_pytorch(config, parameters))

    resumed = gpt2.layer_at_a_time(config, parameters, (4, 8), LR, micro_batches=2, folder=tmp_path / "mapped")
    resumed.load_checkpoint(tmp_path, "error")
    assert losses_of(resumed, WORDS[1:]) == losses[1:]
    ends = [[a.tobytes() for a in session.get_named_tensors_data().values_flat()] for session in (whole, resumed)]
    assert ends[0] == ends[1]

    deep = replace(config, layers=7)
    assert (
        gpt2.layer_at_a_time(deep, gpt2.random_parameters(deep), (4, 8), LR, "cpu", 1, 2).memory_info
        == whole.memory_info
    )


@pytest.mark.parametrize("tensor_parallel", [1, 2])
@on_ranks(2)
@pytest.mark.thorough
def test_two_replicas_follow_one(size, tensor_parallel):
    gpt2, config, parameters = example()
    own = WORDS if tensor_parallel == 2 else np.split(WORDS, 2, 1)[dist.get_rank()]
    session = gpt2.layer_at_a_time(config, parameters, (own.shape[1], 8), LR, tensor_parallel=tensor_parallel)
    assert_all_close(losses_of(session, own), losses_in_pytorch(config, parameters))
    moments = [moment for moment in session.state.adam.tensors if moment.shape]
    held = sum(np.prod(moment.remote[0].tensor_shape) for moment in moments)
    assert 2 * held == sum(np.prod(moment.shape_on_host) for moment in moments)


@pytest.mark.slow
def test_the_resident_model_has_pytorchs_logits_and_losses():
    gpt2, config, parameters = example()
    expected = logits_in_pytorch(config, {name: torch.tensor(a).double() for name, a in parameters.items()}, WORDS[0])
    assert_all_close([gpt2.logits_of(config, parameters, WORDS[0], "cpu")], [expected])
    assert_all_close(
        losses_of(gpt2.resident(config, parameters, (4, 8), LR), WORDS), losses_in_pytorch(config, parameters)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "options"), [(2, []), (2, ["--resident"]), (4, ["--micro-batches", "2"])])
def test_a_run_under_torchrun_resumes_and_follows_one_rank(ranks, options, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    tiny = ["--model", "tiny", "--lr", "1e-2"]
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command += ["--nproc-per-node", str(ranks), EXAMPLES / "graph_gpt2.py", *tiny, *options]
    command += ["--tensor-parallel", "2", "--checkpoint", tmp_path]
    halves = [["--steps", "2"], ["--steps", "4", "--resume"]]
    shared = "".join(
        subprocess.run(command + half, capture_output=True, text=True, check=True).stdout for half in halves
    )
    example()[0].main([*tiny, "--steps", "4"])
    losses = [list(map(float, re.findall(r"loss (\S+)", output))) for output in (shared, capsys.readouterr().out)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and len(losses[0]) == 4
