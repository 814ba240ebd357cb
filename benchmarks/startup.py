"""The time to a first gradient in a new process, with empty caches and with warm ones."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import duration, show, verdict

_PROGRAM = """
import json, sys, time
import torch
from fused_cases import cases

with torch.device(sys.argv[3]):
    function, arguments = next(case for case in cases(1024, 1024) if case[0].__name__ == sys.argv[2])
(arguments[0].sum() * 1).backward()  # PyTorch's own start on this device
arguments[0].grad = None
start = time.perf_counter()
if sys.argv[1] == "ours":
    import opwright
    fast = opwright.op(function)
else:
    fast = torch.compile(function)
fast(*arguments).sum().backward()
arguments[0].grad.cpu()
seconds = time.perf_counter() - start
compiles = opwright.cache_info().compiles if sys.argv[1] == "ours" else None
print(json.dumps({"seconds": seconds, "compiles": compiles, "dynamo": "torch._dynamo" in sys.modules}))
"""


def first_gradient(rival, name, folder, device):
    """Inductor keeps precompiled headers under the temporary directory, so that moves too."""
    environment = os.environ | dict.fromkeys(
        ["OPWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR", "CUDA_CACHE_PATH"], folder
    )
    command = [sys.executable, "-c", _PROGRAM, rival, name, device]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parent, capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def startup(only, device="cpu", sooner=20, repeats=3):
    rows, ratios, recompiles, dynamo = [], [], 0, False
    for name in only or ("snake", "layer_norm"):
        runs = []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
                runs.append(
                    [first_gradient(*job, device) for job in [("ours", name, ours), ("compile", name, theirs)] * 2]
                )
        medians = [statistics.median(run[column]["seconds"] for run in runs) for column in range(4)]
        ratios.append(medians[1] / medians[0])
        recompiles += sum(run[2]["compiles"] for run in runs)
        dynamo |= any(run[0]["dynamo"] for run in runs)
        rows.append([name, *map(duration, medians), f"{ratios[-1]:.1f}x"])
    columns = ["op", "Opwright", "torch.compile", "Opwright, warm cache", "torch.compile, warm cache", "cold ratio"]
    show("First gradient after `import torch`, importing Opwright included", columns, rows)
    verdict("sooner than torch.compile with empty caches", min(ratios), at_least=sooner)
    verdict("kernels compiled in a second process", recompiles, at_most=0, unit="")
    verdict("imports of torch._dynamo", dynamo, at_most=0, unit="")
