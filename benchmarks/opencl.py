"""The `ocl` device beside tinygrad and CLBlast on the same OpenCL driver, and beside PyTorch on the same cores.

Run it as a script: `python benchmarks/opencl.py [section ...]`. Each rival lives in a process of its own, and they take
turns. A peer that is not installed is left out, with the target that needs it.
"""

import argparse
import contextlib
import ctypes.util
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import duration, interleaved, show, verdict

from opwright.backends.opencl import drivers

OURS, NATIVE = "Opwright", "native"
INSTALLED = {
    "tinygrad": importlib.util.find_spec("tinygrad") is not None,
    "CLBlast": ctypes.util.find_library("clblast") is not None,
}


@contextlib.contextmanager
def worker(rival, case, caches=None):
    """A function that runs one step to its end, and gives the seconds that it took."""
    device = drivers.visible()[0]
    environment = os.environ | {"OPWRIGHT_FALLBACK": "error", "DEV": "CL"}
    if device.kind == "CPU":
        environment["OMP_NUM_THREADS"] = str(device.handle.max_compute_units)
    if caches:
        environment |= dict.fromkeys(["OPWRIGHT_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME"], caches)
    command = [sys.executable, Path(__file__).with_name("opencl_workers.py"), rival, case]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def step():
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        if (used := process.stdout.readline().strip()) not in ("host", f"{device.name} {device.version}"):
            sys.exit(f"{rival} failed or used another device ({used}). Choose that one with OPWRIGHT_DEVICE.")
        yield step


def present(rivals):
    if missing := [rival for rival in rivals if not INSTALLED.get(rival, True)]:
        print(f"Left out: {', '.join(missing)}")
    return [rival for rival in rivals if rival not in missing]


def compare(title, case, peers, over_peer, of_native, seconds):
    with contextlib.ExitStack() as stack:
        steps = {rival: stack.enter_context(worker(rival, case)) for rival in present([OURS, NATIVE, *peers])}
        for step in steps.values():
            step()  # with the two that `interleaved` adds, tinygrad's JIT has captured the step and replayed it
        times = interleaved(steps, seconds)
    show(title, list(times), [list(map(duration, times.values()))])
    if peer_times := [times[peer] for peer in peers if peer in times]:
        verdict("over the best peer", min(peer_times) / times[OURS], at_least=over_peer)
    verdict("of native speed", times[NATIVE] / times[OURS], at_least=of_native)


def overhead():
    import opwright.ocl  # noqa: F401

    def per_call(x, calls=200):
        torch.ocl.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            x + x
        return (time.perf_counter() - start) / calls

    tensors = [torch.ones(1024, device=device) for device in ("ocl", "cpu")]
    ours, native = map(statistics.median, zip(*([per_call(x) for x in tensors] for _ in range(101)), strict=True))
    show("x + x on 1,024 elements, host time", [OURS, NATIVE], [[duration(ours), duration(native)]])
    verdict("of native's time", ours / native, at_most=12)


def first_step():
    times = {}
    for rival in present([OURS, "tinygrad"]):
        with tempfile.TemporaryDirectory() as caches:
            for state in ("cold", "warm"):
                with worker(rival, "cnn", caches) as step:
                    times[f"{rival}, {state}"] = step()
    show("The CNN's first step, once model and optimizer exist", list(times), [list(map(duration, times.values()))])
    if INSTALLED["tinygrad"]:
        verdict("sooner than tinygrad with empty caches", times["tinygrad, cold"] / times[f"{OURS}, cold"], at_least=3)
    verdict("with warm caches", times[f"{OURS}, warm"], at_most=2, unit=" s")


SECTIONS = {
    "matmul": lambda: compare("1024 x 1024 x 1024 float32 matmul", "matmul", ["tinygrad", "CLBlast"], 8, 0.8, 4),
    "cnn": lambda: compare("FashionMNIST CNN, an Adam step on 64 images", "cnn", ["tinygrad"], 3, 0.6, 4),
    "resnet": lambda: compare("ResNet-18, an SGD step on 8 images of 224 x 224", "resnet", ["tinygrad"], 3, 0.6, 10),
    "gpt": lambda: compare("distilgpt2 with random weights, forward on 128 tokens", "gpt", [], None, 0.5, 4),
    "overhead": overhead,
    "first-step": first_step,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--no-peers", action="store_true", help="leave out tinygrad and CLBlast")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    if options.no_peers:
        INSTALLED.update(dict.fromkeys(INSTALLED, False))
    device = drivers.visible()[0]
    print(f"PyTorch {torch.__version__}, {device}, a {device.kind} of {device.handle.max_compute_units} compute units")
    for name in options.sections or SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main()
