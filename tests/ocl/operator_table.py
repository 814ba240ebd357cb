"""Run PyTorch's OpInfo suite on the device and write docs/operators.md. A run that was stopped carries on."""

import argparse
import json
import re
import textwrap
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from opinfo_run import SAMPLES, all_names, run, tally

ROOT = Path(__file__).parents[2]

_INTRODUCTION = """\
# Operators on the ocl device

`make operators` writes this page from a run of PyTorch {torch}'s own OpInfo suite on the device, in float32, forward
and backward. Of its {all} entries, {passed} pass, {native} of them with no fall-back, and {crashed} crash.

Each entry is run on up to {samples} of its samples, spread evenly over its list, so other arguments may still fall
back: `torch.ocl.fallbacks()` tells. Results and gradients must be within 1e-4 of the CPU's, or within four times the
CPU's own error against float64. Of random and uninitialised results, only shapes and dtypes are compared.
"""


def page(records: list[dict], samples: int) -> str:
    native, hosted, failed = defaultdict(list), defaultdict(list), []
    for record in sorted(records, key=lambda record: record["name"].lower()):
        name = record["name"]
        if record["status"] != "passes":
            failed.append(f"| `{name}` | {_first_sentence(record['why'][0])} |")
        elif record["fallbacks"]:
            hosted[", ".join(f"`{n.removeprefix('aten::')}`" for n in record["fallbacks"])].append(f"`{name}`")
        else:
            group = next((g for g in ("nn.functional", "special", "linalg", "masked") if name.startswith(f"{g}.")), "")
            native[f"torch.{group}".rstrip(".")].append(f"`{name.removeprefix(f'{group}.')}`")
    lines = [_INTRODUCTION.format(torch=version("torch").partition("+")[0], samples=samples, **tally(records))]
    lines += ["## On the device", "", "A name after a further dot is one of the suite's variants of an operator.", ""]
    for group, names in sorted(native.items()):
        lines += [f"### {group}", "", textwrap.fill(", ".join(names), 120), ""]
    lines += ["## Through the host", "", "| Operators | What falls back |", "|---|---|"]
    lines += [f"| {', '.join(names)} | {causes} |" for causes, names in hosted.items()]
    if failed:
        lines += ["", "## Failing", "", "| Operator | Why |", "|---|---|", *failed]
    return "\n".join(lines) + "\n"


def _first_sentence(message: str) -> str:
    return textwrap.shorten(re.split(r"\. |\n| for SampleInput", message)[0].replace("|", "/"), 110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=SAMPLES, help="the most to run of each OpInfo")
    parser.add_argument("--log", type=Path, help="the results so far; by default build/opinfo-SAMPLES.jsonl")
    parser.add_argument("--again", metavar="PATTERN", help="also repeat those that failed, and those that match")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "operators.md")
    options = parser.parse_args()
    log = options.log or ROOT / "build" / f"opinfo-{options.samples}.jsonl"
    log.parent.mkdir(exist_ok=True)
    log.touch()
    known = {record["name"]: record for record in map(json.loads, log.read_text().splitlines())}

    def is_due(name: str) -> bool:
        if name not in known or options.again is None:
            return name not in known
        return known[name]["status"] != "passes" or bool(re.search(options.again, name))

    names = all_names()
    with log.open("a") as file:
        for record in run(list(filter(is_due, names)), options.samples):
            known[record["name"]] = record
            print(json.dumps(record), file=file, flush=True)
            print(record["name"], record["status"], *record["fallbacks"], flush=True)
    options.page.write_text(page([known[name] for name in names], options.samples))
    print(tally([known[name] for name in names]))


if __name__ == "__main__":
    main()
