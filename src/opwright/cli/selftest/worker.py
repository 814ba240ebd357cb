"""The process that runs the jobs, so that a crash or a hang costs only one of them.

It reads a request from each line of its input, and answers with a marked line among whatever else it prints.
"""

import faulthandler
import json
import sys
import traceback
from argparse import ArgumentTypeError
from dataclasses import asdict
from typing import Any

import torch

from opwright.backends import verdicts
from opwright.backends.selection import back_end_for, subject_of
from opwright.cli.devices import parse_device
from opwright.cli.selftest.jobs import Job, Outcome, Status, table
from opwright.cli.selftest.supervisor import MARK
from opwright.errors import CheckError


def main() -> None:
    faulthandler.enable()
    opening = json.loads(input())
    torch.backends.cudnn.allow_tf32 = False  # results are held to float32
    verdicts.presume_passes(opening["failed"])
    try:
        device = parse_device(opening["device"])
    except ArgumentTypeError as error:
        return _answer(str(error))
    _answer(asdict(subject_of(device)))
    for request in map(json.loads, sys.stdin):
        # Shortly before this process would be ended, it says where it is.
        faulthandler.dump_traceback_later(0.9 * request["seconds"])
        outcome = _outcome(next(job for job in table(request["table"]) if job.name == request["name"]), device)
        faulthandler.cancel_dump_traceback_later()
        _answer(asdict(outcome))


def _outcome(job: Job, device: torch.device) -> Outcome:
    try:
        if not job.suits(back_end_for(device).target):
            return Outcome(Status.SKIPPED)
        torch.manual_seed(0)
        outcome = job.run(device)
        torch.get_device_module(device).synchronize(device)
    except CheckError as error:
        return Outcome(Status.FAILED, detail=str(error))
    except Exception:
        return Outcome(Status.FAILED, detail=traceback.format_exc())
    return outcome


def _answer(content: Any) -> None:
    sys.stdout.write(f"\n{MARK}{json.dumps(content)}\n")
    sys.stdout.flush()


if __name__ == "__main__":
    main()
