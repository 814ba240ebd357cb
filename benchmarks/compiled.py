"""A transformer block's training step under `torch.compile(backend="opwright")`.

On the CPU the rival is Inductor, and on `ocl` the eager device. Registering that device changes the whole process, so
this file is run as a script: `python benchmarks/compiled.py [cpu] [first-step] [ocl]`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from blocks import BATCH, BLOCKS, TOKENS, WIDTH, training_step
from timing import duration, interleaved, show, verdict

TITLE = f"Forward, backward and AdamW, {BATCH} x {TOKENS} tokens of width {WIDTH}"
_FIRST_STEP = """
import sys, time
from blocks import training_step

step = training_step(sys.argv[1], "cpu", sys.argv[2])
start = time.perf_counter()
step()
print(time.perf_counter() - start)
"""


def steps(names, device, rivals):
    """How many times faster we are than the first rival, for each block."""
    rows, ratios = [], []
    for name in names:
        torch.compiler.reset()
        backends = {"Opwright": "opwright", **rivals}
        times = interleaved({key: training_step(name, device, value) for key, value in backends.items()}, seconds=3.0)
        speedups = [times[rival] / times["Opwright"] for rival in rivals]
        ratios.append(speedups[0])
        rows.append([name, *map(duration, times.values()), *(f"{speedup:.2f}x" for speedup in speedups)])
    show(f"{TITLE}, on {device}", ["block", "Opwright", *rivals, *(f"over {rival}" for rival in rivals)], rows)
    return ratios


def on_cpu(names):
    ratios = steps(names, "cpu", {"Inductor": "inductor", "eager": None})
    verdict("the worst block over Inductor", min(ratios), at_least=1)


def on_ocl(names):
    import opwright.ocl  # noqa: F401

    verdict("the worst block over the eager device", min(steps(names, "ocl", {"eager": None})), at_least=1.3)


def seconds_to_first_step(name, backend, folder):
    """Inductor keeps precompiled headers under the temporary directory, so that moves too."""
    environment = os.environ | dict.fromkeys(["OPWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], folder)
    command = [sys.executable, "-c", _FIRST_STEP, name, backend]
    return float(subprocess.check_output(command, env=environment, cwd=Path(__file__).parent, text=True))


def first_step(names):
    rows, ratios = [], []
    for name in names:
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            times = [seconds_to_first_step(name, *job) for job in [("opwright", ours), ("inductor", theirs)] * 2]
            times.append(seconds_to_first_step(name, "aot_eager", ours))
        ratios.append(times[1] / times[0])
        rows.append([name, *map(duration, times), f"{ratios[-1]:.1f}x"])
    columns = ["block", "Opwright", "Inductor", "Opwright, warm", "Inductor, warm", "tracing alone", "cold ratio"]
    show("The first step in a new process on the CPU, with empty caches and with warm ones", columns, rows)
    verdict("the worst block, sooner than Inductor with empty caches", min(ratios), at_least=5)


SECTIONS = {"cpu": on_cpu, "first-step": first_step, "ocl": on_ocl}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--only", nargs="+", default=list(BLOCKS), choices=list(BLOCKS), help="just these blocks")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    for section, run in SECTIONS.items():
        if section in options.sections or not options.sections:
            run(options.only)


if __name__ == "__main__":
    main()
