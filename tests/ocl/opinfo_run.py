"""PyTorch's OpInfo suite on the device, in a child process, so that a crash or a hang costs one entry."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

SAMPLES = 2  # of each OpInfo, spread evenly over its list
_WORKER = [sys.executable, str(Path(__file__).with_name("opinfo_check.py"))]
_LONGEST = 900  # seconds for one OpInfo


def all_names() -> list[str]:
    return subprocess.run([*_WORKER, "--list"], capture_output=True, text=True, check=True).stdout.split()


def run(names: Sequence[str], samples: int = SAMPLES, worker: Sequence[str] = _WORKER) -> Iterator[dict]:
    pending = list(names)
    environment = os.environ | {"OPWRIGHT_FALLBACK": "silent"}
    while pending:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*worker, str(samples)], text=True, env=environment, **pipes) as child:
            while pending and child.poll() is None:
                yield _ask(child, pending.pop(0))


def _ask(child: subprocess.Popen, name: str) -> dict:
    watchdog = threading.Timer(_LONGEST, child.kill)
    watchdog.start()
    try:
        print(name, file=child.stdin, flush=True)
        answer = next((line for line in child.stdout if line.startswith('{"name"')), None)
    finally:
        watchdog.cancel()
    if answer is not None:
        return json.loads(answer)
    return {"name": name, "status": "crashes", "samples": 0, "fallbacks": [], "why": [f"exit status {child.wait()}"]}


def tally(records: Sequence[dict]) -> dict[str, int]:
    passed = [record for record in records if record["status"] == "passes"]
    return {
        "all": len(records),
        "passed": len(passed),
        "native": sum(not record["fallbacks"] for record in passed),
        "crashed": sum(record["status"] == "crashes" for record in records),
    }
