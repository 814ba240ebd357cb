"""Ops on an NVIDIA GPU, forward plus backward, beside eager PyTorch and `torch.compile`."""

import argparse
import os
import sys

import pairwise
import startup
import torch
from fused import least_bytes
from fused_cases import cases
from timing import compiled, duration, forward, forward_and_backward, interleaved, show, verdict

import opwright as ow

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


SECTIONS = {
    "float32": lambda only: streaming(only, (16384, 4096), torch.float32),
    "bfloat16": lambda only: streaming(only, (32768, 4096), torch.bfloat16),
    "small": small,
    "distances": distances,
    "startup": lambda only: startup.startup(only, "cuda", sooner=10, repeats=1),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--only", nargs="+", default=[], metavar="op", help="just these pointwise and row ops")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("These benchmarks need an NVIDIA GPU and a CUDA build of PyTorch, and found none.")
    os.environ["OPWRIGHT_CUDA"] = "1"
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}")
    for name in options.sections or SECTIONS:
        torch.manual_seed(0)
        SECTIONS[name](options.only)


if __name__ == "__main__":
    main()
