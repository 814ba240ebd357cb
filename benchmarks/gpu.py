"""Ops on an NVIDIA GPU, forward plus backward, beside eager PyTorch and `torch.compile`."""

import argparse
import os
import sys
from dataclasses import replace
from functools import partial

import pairwise
import startup
import torch
from attention_cases import VARIANTS
from fused import least_bytes
from fused_cases import cases
from recurrence_cases import CASES, python_loop, scanned
from timing import compiled, duration, forward, forward_and_backward, interleaved, show, verdict
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import opwright as ow
from opwright.backends.selection import back_end_for

BURST = 10


def timed(rivals, seconds=0.5):
    """Calls are queued in bursts, as in a training loop, and each burst is waited for."""

    def burst(run):
        def queued():
            for _ in range(BURST):
                run()
            torch.cuda.synchronize()

        return queued

    times = interleaved({name: burst(run) for name, run in rivals.items()}, seconds)
    return {name: time / BURST for name, time in times.items()}


def on_gpu(arguments, dtype=torch.float32):
    def moved(tensor):
        there = tensor.detach().to("cuda", dtype if tensor.is_floating_point() else None)
        return there.requires_grad_(tensor.requires_grad)

    return [moved(argument) if isinstance(argument, torch.Tensor) else argument for argument in arguments]


def streaming(only, shape, dtype):
    source = torch.randn(shape, device="cuda", dtype=dtype)
    copy, rows, ratios, shares = torch.empty_like(source), [], [], []
    with torch.device("cuda"):
        found = [case for case in cases(*shape) if not only or case[0].__name__ in only]
    for function, arguments in found:
        arguments = on_gpu(arguments, dtype)
        rivals = {
            "ours": forward_and_backward(ow.op(function), arguments),
            "eager": forward_and_backward(function, arguments),
            "compile": forward_and_backward(compiled(function), arguments),
            "copy": lambda: copy.copy_(source),
        }
        times = timed(rivals, 1.0)
        ratios.append(times["compile"] / times["ours"])
        shares.append((least_bytes(function, arguments) / times["ours"]) / (2 * source.nbytes / times["copy"]))
        row = [function.__name__, *(duration(times[name]) for name in ("ours", "eager", "compile"))]
        rows.append([*row, f"{ratios[-1]:.2f}x", f"{shares[-1]:.0%}"])
    columns = ["op", "Opwright", "eager", "torch.compile", "over compile", "of copy bandwidth"]
    show(f"{shape[0]} x {shape[1]} {dtype}, forward plus backward", columns, rows)
    verdict("the worst op over torch.compile", min(ratios), at_least=1)
    verdict("the worst op's share of copy bandwidth", 100 * min(shares), at_least=85, unit="%")


def small(only):
    rows, x = [], torch.randn(1024, device="cuda")
    for function, arguments in cases(8, 128):
        if function.__name__ in (only or ("snake", "layer_norm")):
            arguments = on_gpu(arguments)
            rivals = {"relu": forward(torch.relu, [x]), "forward": forward(ow.op(function), arguments)}
            rivals["ours"] = forward_and_backward(ow.op(function), arguments)
            rivals["compile"] = forward_and_backward(compiled(function), arguments)
            rows.append([function.__name__, *map(duration, timed(rivals).values())])
    show("1,024 elements", ["op", "torch.relu", "forward", "forward plus backward", "torch.compile"], rows)


def distances(only):
    rows, ratios = [], []
    for m, n, k in [(1024, 1024, 64), (4096, 4096, 64), (2048, 2048, 512)]:
        arguments = [torch.randn(size, k, device="cuda", requires_grad=True) for size in (m, n)]
        rivals = {"ours": ow.op(pairwise.l1), "cdist": lambda a, b: torch.cdist(a, b, 1)}
        times = timed({name: forward_and_backward(f, arguments) for name, f in rivals.items()})
        ratios.append(times["cdist"] / times["ours"])
        rows.append([f"{m} x {n} x {k}", *map(duration, times.values()), f"{ratios[-1]:.1f}x"])
    show("L1 distances, forward plus backward", ["size", "Opwright", "torch.cdist", "ratio"], rows)
    verdict("L1 distances over torch.cdist", min(ratios), at_least=5)


def race(title, rival, cases, at_least=None):
    """`cases` gives a name, our run and the rival's."""
    rows, ratios = [], []
    for name, ours, theirs in cases:
        times = timed({"ours": ours, rival: theirs})
        ratios.append(times[rival] / times["ours"])
        rows.append([name, *map(duration, times.values()), f"{ratios[-1]:.2f}x"])
    show(title, ["case", "Opwright", rival, "ratio"], rows)
    if at_least:
        verdict(f"the worst over {rival}", min(ratios), at_least=at_least)


def attention(only, batch=4, heads=16, tokens=4096):
    """FlexAttention's block masks are made before the clock starts."""

    def case(name, variant):
        others = on_gpu(variant.others(tokens))
        arguments = on_gpu([torch.randn(batch, heads, tokens, 64, requires_grad=True) for _ in "qkv"], torch.bfloat16)
        keep, bias, flex = variant.keep, variant.bias, compiled(flex_attention)
        mask = keep and create_block_mask(lambda b, h, i, j: keep(i, j, *others), 1, 1, tokens, tokens, "cuda")
        score_mod = bias and (lambda score, b, h, i, j: score + bias(h, i, j))
        theirs = forward_and_backward(lambda q, k, v: flex(q, k, v, score_mod, mask), arguments)
        return name, forward_and_backward(ow.op(variant.body), [*arguments, *others]), theirs

    cases = (case(*pair) for pair in VARIANTS.items() if not only or pair[0] in only)
    race("Attention in bfloat16, forward plus backward", "FlexAttention", cases, at_least=0.7)


def recurrences(only):
    def case(name):
        body, make = CASES[name]
        arguments = on_gpu([tensor.requires_grad_() for tensor in make()])
        ours, eager = ow.op(partial(body, scanned)), partial(body, python_loop)
        return name, forward_and_backward(ours, arguments), forward_and_backward(eager, arguments)

    race("Recurrences, forward plus backward", "eager", map(case, ("selective_scan", "gated_delta_rule")), at_least=50)


def product(only, side=4096):
    """An op would give this to cuBLAS, so the libraries are taken away."""
    arguments = on_gpu(torch.randn(2, side, side), torch.bfloat16)
    back_end = back_end_for(arguments[0].device)
    target, back_end.target = back_end.target, replace(back_end.target, libraries=frozenset())
    try:
        case = f"{side} a side", forward(ow.op(torch.mm), arguments), forward(torch.mm, arguments)
        race("A bfloat16 product in our own kernel", "cuBLAS", [case], at_least=0.6)
    finally:
        back_end.target = target


def scatters(only):
    def case(places, count, width):
        arguments = on_gpu([torch.zeros(places, width), torch.randint(places, (count,)), torch.randn(count, width)])
        return f"{count:,} rows of {width} into {places:,}", forward(ow.op(add), arguments), forward(add, arguments)

    def add(x, rows, updates):
        return x.index_add(0, rows, updates)

    shapes = (50_000, 16_384, 768), (10_000, 100_000, 64), (100, 10**7, 2)
    race("index_add", "eager", (case(*shape) for shape in shapes))


SECTIONS = {
    "float32": lambda only: streaming(only, (16384, 4096), torch.float32),
    "bfloat16": lambda only: streaming(only, (32768, 4096), torch.bfloat16),
    "small": small,
    "distances": distances,
    "attention": attention,
    "recurrences": recurrences,
    "product": product,
    "scatters": scatters,
    "startup": lambda only: startup.startup(only, "cuda", sooner=10, repeats=1),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--only", nargs="+", default=[], metavar="op", help="just these ops or attention variants")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("These benchmarks need an NVIDIA GPU and a CUDA build of PyTorch, and found none.")
    os.environ["OPWRIGHT_CUDA"] = "1"
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}")
    instructions = back_end_for(torch.device("cuda")).target.matrix_instructions
    print("Matrix instructions:", ", ".join(sorted(map(str, instructions))) or "none. Run `opwright selftest` first.")
    for name in options.sections or SECTIONS:
        torch.manual_seed(0)
        SECTIONS[name](options.only)


if __name__ == "__main__":
    main()
