"""Tables for the self-test's worker, with jobs that end in each way."""

import os
import time
from dataclasses import replace

import torch

from opwright.backends.selection import subject_of
from opwright.backends.verdicts import proven
from opwright.cli.selftest.benchmarks import Benchmark
from opwright.cli.selftest.cases import Case
from opwright.matrix_instructions import MMA_TF32


def ones(*scale):
    return [torch.ones(5)]


def crashes(x):
    print("last words", flush=True)
    os._exit(70)


def hangs(*scale):
    time.sleep(60)


def is_wrong_when_compiled(x):
    return x * (1 if type(x) is torch.Tensor else 1.001)


def needs_the_first_and_not_the_second():
    sound, faulty = (replace(MMA_TF32, name=f"{kind} instruction") for kind in ("sound", "faulty"))
    assert proven([sound, faulty], lambda: subject_of(torch.device("cpu"))) == {sound}
    return ones()


def raises():
    raise ValueError("an error of the case's own")


PLAIN = Case("plain", torch.neg, ones)
ONE_CRASH = [Case("crash", crashes, ones), PLAIN, Case("unsuited", crashes, ones, needs=lambda target: False)]
OTHER_FAULTS = [
    Case("wrong", is_wrong_when_compiled, ones),
    Case("hang", torch.neg, hangs),
    Case("error", torch.neg, raises),
    PLAIN,
]
INSTRUCTIONS = [
    Case("plain", torch.neg, needs_the_first_and_not_the_second),
    Case("faulty instruction", is_wrong_when_compiled, ones, is_optional=True),
    Case("sound instruction", torch.neg, ones, is_optional=True),
]
SOUND = [PLAIN]
TIMED = [
    Benchmark("sine", torch.sin, ones, is_loop=True),
    Benchmark("endless", torch.neg, hangs),
    Benchmark("late", torch.neg, hangs),
]
