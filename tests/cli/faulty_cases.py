"""Tables for the self-test's worker, with jobs that end in each way."""

import os
import time

import torch

from opwright.backends.selection import subject_of
from opwright.backends.verdicts import has_passed
from opwright.cli.selftest.benchmarks import Benchmark
from opwright.cli.selftest.cases import Case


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
    subject = subject_of(torch.device("cpu"))
    assert has_passed(subject, "sound instruction") and not has_passed(subject, "faulty instruction")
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
