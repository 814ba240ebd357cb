"""The blocks of workloads.py, each as one op: their speed, how it holds as the batch grows, and their memory."""

import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from agreement import disagreement, result_and_gradients, trainable
from timing import compiled, duration, extra_megabytes, geometric_mean, show, side_by_side, verdict
from workloads import WORK, linear_cross_entropy

import opwright as ow

# The arguments whose first dimension is the batch, where that is not the first argument alone.
BATCHED = {"message_passing": (0, 2, 3), "mixture_of_experts": (0, 2, 3), "linear_cross_entropy": (0, 2)}


def loop_over_experts(x, w, gate, choice):
    out = x.new_zeros(len(x), w.shape[-1])
    for expert, weight in enumerate(w.unbind()):
        token, slot = torch.where(choice == expert)
        out.index_add_(0, token, (x[token] @ weight) * gate[token, slot, None])
    return out


def eager_rival(name):
    return loop_over_experts if name == "mixture_of_experts" else WORK[name][0]


def chosen(only):
    return [name for name in WORK if not only or name in only]


def steps(functions, arguments):
    """Forward plus backward for each function, all with one cotangent. The op is checked against eager."""
    cotangent = torch.randn_like(functions["eager"](*arguments))
    runs = {name: partial(result_and_gradients, f, arguments, cotangent) for name, f in functions.items()}
    if problem := disagreement(runs["@op"](), functions["eager"], arguments, cotangent):
        raise AssertionError(problem)
    return runs


def blocks(only):
    rows, over_eager, over_compiled = [], [], []
    for name in chosen(only):
        (body, make), eager = WORK[name], eager_rival(name)
        functions = {"@op": ow.op(body), "eager": eager, "torch.compile": compiled(eager)}
        times = side_by_side(steps(functions, trainable(make())), seconds=2)
        over_eager.append(times["eager"] / times["@op"])
        over_compiled.append(times["torch.compile"] / times["@op"])
        rows.append([name, *map(duration, times.values()), f"{over_eager[-1]:.2f}x", f"{over_compiled[-1]:.2f}x"])
    if rows:
        show("Blocks, forward plus backward", ["", *functions, "over eager", "over torch.compile"], rows)
        verdict("the worst over eager", min(over_eager), at_least=0.95)
        verdict("geometric mean over eager", geometric_mean(over_eager), at_least=1.5)
        verdict("geometric mean over torch.compile", geometric_mean(over_compiled), at_least=1.2)


def with_batch(name, batch):
    """A block's arguments with rows drawn from its own. A graph keeps its number of edges for each node."""
    arguments = list(WORK[name][1]())
    usual = len(arguments[0])
    for position in BATCHED.get(name, (0,)):
        rows = arguments[position]
        arguments[position] = rows[torch.randint(len(rows), (len(rows) * batch // usual,))]
    if name == "message_passing":
        arguments[2:] = [torch.randint_like(nodes, batch) for nodes in arguments[2:]]
    return trainable(arguments)


def batches(only):
    """The batch doubles from 16 to ten times the block's own."""
    for name in chosen(only):
        body, make = WORK[name]
        functions, largest = {"@op": ow.op(body), "eager": eager_rival(name)}, 10 * len(make()[0])
        sizes = [*itertools.takewhile(largest.__gt__, (16 << n for n in itertools.count())), largest]
        rows, costs = [], []
        for batch in sizes:
            # That block's result sums a batch x batch matrix, so its elements are pairs.
            elements = batch**2 if name == "kernel_times_kernel" else batch
            arguments = with_batch(name, batch)
            # Eager's logits and their gradients would take gigabytes at the largest sizes.
            if name == "linear_cross_entropy" and batch > 4096:
                runs = {"@op": partial(result_and_gradients, functions["@op"], arguments, torch.ones(()))}
            else:
                runs = steps(functions, arguments)
            times = side_by_side(runs, seconds=0.4, rounds=3)
            costs.append(times["@op"] / elements)
            ratio = f"{times['eager'] / times['@op']:.2f}x" if "eager" in times else ""
            rows.append([str(batch), duration(times["@op"]), f"{costs[-1] * 1e6:.3f} µs", ratio])
        show(f"{name}, forward plus backward", ["batch", "time", "for each element", "over eager"], rows)
        verdict("the steepest rise for each element", max(b / a for a, b in itertools.pairwise(costs)), at_most=1.5)


def cross_entropy_rivals():
    rivals = {"@op": ow.op(linear_cross_entropy), "eager": linear_cross_entropy}
    rivals["torch.compile"] = compiled(linear_cross_entropy)
    if hasattr(F, "linear_cross_entropy"):  # without options it is the eager body
        rivals["F.linear_cross_entropy"] = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    return rivals


def megabytes_beyond_gradients(rival):
    arguments = trainable(WORK["linear_cross_entropy"][1]())
    step = partial(result_and_gradients, cross_entropy_rivals()[rival], arguments, torch.ones(()))
    step()  # compiles
    results, peak = extra_megabytes(step)
    return peak - sum(tensor.nbytes for tensor in results) / 2**20


def cross_entropy(_):
    times = side_by_side(steps(cross_entropy_rivals(), trainable(WORK["linear_cross_entropy"][1]())), rounds=3)
    # With a fixed threshold, glibc returns each large block when it is freed, so the first step leaves none to reuse.
    environment, memory = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}, {}
    for rival in times:
        command = [sys.executable, "-c", f"import layers; print(layers.megabytes_beyond_gradients({rival!r}))"]
        output = subprocess.check_output(command, cwd=Path(__file__).parent, env=environment, text=True)
        memory[rival] = float(output.splitlines()[-1])
    rows = [[rival, duration(seconds), f"{memory[rival]:.0f} MB"] for rival, seconds in times.items()]
    show("Linear and cross entropy, 2048 x 512 x 32000, forward plus backward", ["", "time", "beyond gradients"], rows)
    ours = times.pop("@op")
    verdict("over the best rival", min(times.values()) / ours, at_least=1.2)
    verdict("peak memory beyond the gradients", memory["@op"], at_most=100, unit=" MB")
