"""The graph API: a whole training step against PyTorch, deep stacks, recomputation, and remote variables."""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from timing import duration, interleaved, show, verdict
from torch import nn

import opwright as ow
import opwright.graph as popxl
from opwright.graph import ops

WIDTHS = 784, 256, 256, 10
TARGETS = {32: (2.0, 1.5), 1024: (1.0, 1.0)}  # against eager PyTorch and torch.compile


class Mlp(popxl.Module):
    def __init__(self, widths):
        super().__init__()
        self.layers = [popxl.Linear(width) for width in widths]

    def build(self, x):
        for layer in self.layers[:-1]:
            x = ops.relu(layer(x))
        return self.layers[-1](x)


def graph_step(images, labels):
    ir = popxl.Ir()
    with ir.main_graph:
        images, image_stream, x = popxl.host_load(images, popxl.float32, "images")
        labels, label_stream, y = popxl.host_load(labels, popxl.int32, "labels")
        factories, forward = Mlp(WIDTHS[1:]).create_graph(x)
        backward = popxl.autodiff(forward, grads_required=forward.args.tensors)
        variables = factories.init()
        call = forward.bind(variables).call_with_info(x)
        loss, gradient = ops.cross_entropy_with_grad(call.outputs[0], y)
        popxl.Adam().step(variables, backward.call(gradient, args=backward.grad_graph_info.inputs_dict(call)))
        loss_stream = popxl.host_store(loss)
    session = popxl.Session(ir, "cpu")
    return lambda: float(session.run({image_stream: images, label_stream: labels})[loss_stream])


def torch_step(images, labels, *, compiles=False, fused=None):
    """When it compiles, that is the model with its loss, and the optimiser's step too unless that is `fused`."""
    layers = [nn.Linear(*pair) for pair in pairwise(WIDTHS)]
    model = nn.Sequential(*(part for layer in layers[:-1] for part in (layer, nn.ReLU())), layers[-1])
    optimiser = torch.optim.Adam(model.parameters(), fused=fused)
    loss_of, update = lambda x, y: F.cross_entropy(model(x), y), optimiser.step
    if compiles:
        loss_of, update = torch.compile(loss_of), update if fused else torch.compile(update)

    def step():
        optimiser.zero_grad()
        loss = loss_of(images, labels)
        loss.backward()
        update()
        return loss.item()

    return step


def training_step(only=()):
    rows, ratios = [], {}
    for batch in TARGETS:
        torch.compiler.reset()
        data = torch.randn(batch, WIDTHS[0]), torch.randint(WIDTHS[-1], (batch,))
        times = interleaved(
            {
                "Opwright": graph_step(*data),
                "eager": torch_step(*data),
                "eager, fused Adam": torch_step(*data, fused=True),
                "torch.compile": torch_step(*data, compiles=True),
                "torch.compile, fused Adam": torch_step(*data, compiles=True, fused=True),
            },
            seconds=4.0,
        )
        rows.append([str(batch), *map(duration, times.values())])
        ratios[batch] = times["eager"] / times["Opwright"], times["torch.compile"] / times["Opwright"]
    show("A training step of a 784-256-256-10 MLP with Adam", ["batch", *times], rows)
    for batch, targets in TARGETS.items():
        for rival, ratio, target in zip(("eager", "torch.compile"), ratios[batch], targets, strict=True):
            verdict(f"training step at batch {batch} against {rival}", ratio, at_least=target)


class Block(popxl.Module):
    """The feed-forward half of a transformer layer."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = popxl.LayerNorm(), popxl.Linear(4 * width), popxl.Linear(width)

    def build(self, x):
        return x + self.down(ops.gelu(self.up(self.norm(x))))


def stack(depth, rows, width, recompute):
    """A training step of `depth` blocks, each of which is updated as soon as its gradients are known."""
    ir = popxl.Ir()
    with ir.main_graph:
        data, stream, x = popxl.host_load(np.random.randn(rows, width), popxl.float32, "x")
        factories, forward = Block(width).create_graph(x)
        backward = popxl.autodiff(forward, grads_required=[forward.graph.inputs[0], *forward.args.tensors])
        backward = popxl.recompute_graph(backward) if recompute else backward
        calls, optimiser = [], popxl.SGD()
        for variables in [factories.init() for _ in range(depth)]:
            calls.append((variables, forward.bind(variables).call_with_info(x)))
            (x,) = calls[-1][1].outputs
        gradient = x / x.nelms
        for variables, call in reversed(calls):
            gradient, *gradients = backward.call(gradient, args=backward.grad_graph_info.inputs_dict(call))
            optimiser.step(variables, gradients)
    return popxl.Session(ir, "cpu"), {stream: data}


def deep_stacks(only=()):
    def new_kernels(depth):
        before = ow.cache_info()
        stack(depth, 48, 80, recompute=False)
        after = ow.cache_info()
        return after.compiles + after.disk_hits - before.compiles - before.disk_hits

    shallow, more = new_kernels(2), new_kernels(48)
    verdict(f"kernels for 48 layers beyond the {shallow} for 2", more, at_most=0, unit="")
    sessions = {"kept": stack(24, 1024, 128, False), "recomputed": stack(24, 1024, 128, True)}
    times = interleaved({name: lambda pair=pair: pair[0].run(pair[1]) for name, pair in sessions.items()})
    memory = {name: session.memory_info.activations for name, (session, _) in sessions.items()}
    rows = [[name, f"{memory[name] / 2**20:.1f} MB", duration(times[name])] for name in sessions]
    show("A training step of 24 feed-forward blocks on 1024 x 128", ["activations", "memory", "time"], rows)
    verdict("activation memory with recomputation", memory["recomputed"] / memory["kept"], at_most=0.5)


def remote_variables(only=()):
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import graph_gpt2 as gpt2

    config, words = gpt2.Config(50257, 1024, 768, 12, 6), np.random.randint(50257, size=(4, 129))
    parameters = {name: array / 15 for name, array in gpt2.random_parameters(config).items()}
    programs = {"resident": gpt2.resident, "a layer at a time": gpt2.layer_at_a_time}
    sessions = {name: program(config, parameters, (4, 128), 1e-4) for name, program in programs.items()}

    def step(session):
        return lambda: session.run({session.inputs.words: words[:, :-1], session.inputs.labels: words[:, 1:]})

    times = interleaved({name: step(session) for name, session in sessions.items()}, rounds=5)
    memory = {name: s.memory_info.variables + s.memory_info.activations for name, s in sessions.items()}
    rows = [[name, f"{memory[name] / 2**20:.0f} MiB", duration(times[name])] for name in sessions]
    show("A training step of distilgpt2's shape on 4 x 128 words", ["variables", "device memory", "time"], rows)
    verdict("a layer at a time, over the resident step", times["a layer at a time"] / times["resident"], at_most=1.3)
