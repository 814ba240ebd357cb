"""Recurrences, forward plus backward: as a Python loop in an op and through `ow.scan`, beside eager PyTorch and JAX."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timing
import torch
from agreement import result_and_gradients, trainable
from recurrence_cases import BUILT_IN, CASES, python_loop, scanned
from timing import duration, extra_megabytes, show, side_by_side, timed, verdict

import opwright as ow
from opwright.backends.cpu.memory import forget_kept

WAYS = {"scan": scanned, "loop": python_loop}
ONLY_SCANNED = ("soft_dtw",)  # it has 65,536 steps
# The least speed-up over the best of some peers.
TARGETS = {
    "selective_scan": {("eager", "JAX"): 12},
    "gated_delta_rule": {("eager", "JAX"): 12},
    "gru": {("nn.GRU",): 2},
    "ctc": {("F.ctc_loss",): 3},
    "biquad": {("eager",): 100, ("JAX",): 3},
    "soft_dtw": {("JAX",): 3},
}
MOST_MEGABYTES = {"selective_scan": 40, "gated_delta_rule": 40}


def ways_of(name, options):
    return [way for way in options.ways if way == "scan" or name not in ONLY_SCANNED]


def body_of(name, way):
    return partial(CASES[name][0], WAYS[way])


def training_step(function, arguments):
    """A call of forward and backward. Making it compiles nothing, and the first call finds the result's shape."""
    arguments, cotangent = trainable(arguments), []

    def step():
        result = function(*arguments)
        cotangent[:] = cotangent or [torch.randn_like(result)]
        return [result.detach(), *torch.autograd.grad(result, [x for x in arguments if x.requires_grad], cotangent)]

    return step


def show_times(name, subject, times):
    show(name, ["", *times], [[subject, *map(duration, times.values())]])


def peers_of(name, arguments, cotangent):
    peers = {}
    if name in BUILT_IN:
        peers[BUILT_IN[name][0]] = partial(result_and_gradients, BUILT_IN[name][1], arguments, cotangent)
    if name not in ONLY_SCANNED:
        peers["eager"] = partial(result_and_gradients, body_of(name, "loop"), arguments, cotangent)
    peers["JAX"] = importlib.import_module("recurrence_cases_jax").result_and_gradients(name, arguments, cotangent)
    return peers


def require_agreement(name, runs):
    """With the last of them, by norms. A gradient that was summed over thousands of steps has few digits."""
    *others, (last, expected) = [(label, [np.asarray(x) for x in run()]) for label, run in runs.items()]
    for label, found in others:
        for position, (a, b) in enumerate(zip(found, expected, strict=True)):
            error = np.linalg.norm(a - b) / np.linalg.norm(b)
            assert error < 5e-3, f"{name}: tensor {position} of {label} differs from that of {last} by {error:.2g}"


def speed(name, options):
    arguments = trainable(CASES[name][1]())
    ops = {f"@op, {way}": ow.op(body_of(name, way)) for way in ways_of(name, options)}
    if name in BUILT_IN and "scan" in options.ways:
        ops[f"@op, {BUILT_IN[name][0]}"] = ow.op(BUILT_IN[name][1])
    cotangent = torch.randn_like(next(iter(ops.values()))(*arguments))
    runs = {label: partial(result_and_gradients, op, arguments, cotangent) for label, op in ops.items()}
    runs |= {} if options.no_peers else peers_of(name, arguments, cotangent)
    require_agreement(name, runs)
    times = side_by_side(runs, seconds=2, is_warm=True)
    show_times(name, "forward plus backward", times)
    for peers, least in () if options.no_peers else TARGETS[name].items():
        for label in ops:
            verdict(f"{label} over {' and '.join(peers)}", min(map(times.get, peers)) / times[label], at_least=least)


def in_new_process(options, call, **environment):
    """What a call of one of this file's functions returns."""
    code = f"import recurrences, timing; {options.cpu_time} and timing.use_cpu_time(); print(recurrences.{call})"
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, env=os.environ | environment
    )
    return float(output.splitlines()[-1])


def megabytes_beyond_results(name, way):
    step = training_step(ow.op(body_of(name, way)), CASES[name][1]())
    step()  # compiles
    forget_kept()
    results, peak = extra_megabytes(step)
    return peak - sum(tensor.nbytes for tensor in results) / 2**20


def memory(name, options):
    for way in ways_of(name, options) if name in MOST_MEGABYTES else ():
        # With a fixed threshold, glibc returns each large block as it is freed, so no step leaves one to reuse.
        used = in_new_process(options, f"megabytes_beyond_results{name, way}", MALLOC_MMAP_THRESHOLD_="65536")
        verdict(f"{name}, {way}: beyond inputs, outputs and gradients", used, at_most=MOST_MEGABYTES[name], unit=" MB")


def seconds_to_first_gradient(name, way, length):
    training_step(ow.op(torch.tanh), [torch.randn(8)])()  # what any first op pays
    return timed(training_step(ow.op(body_of(name, way)), CASES[name][1](*filter(None, [length]))))[1]


def first_gradient(name, options):
    def cold(way, length=None):
        with tempfile.TemporaryDirectory() as folder:
            return in_new_process(options, f"seconds_to_first_gradient{name, way, length}", OPWRIGHT_CACHE_DIR=folder)

    make = CASES[name][1]
    if "scan" in options.ways:
        times = {"scan": cold("scan")} | ({} if name in ONLY_SCANNED else {"8 steps of a loop": cold("loop", 8)})
        show_times(name, "the first gradient with an empty cache", times)
        if name not in ONLY_SCANNED:
            verdict("scan against 8 steps of a loop", times["scan"] / times["8 steps of a loop"], at_most=1)
        op, usual = ow.op(body_of(name, "scan")), make.__defaults__[0]
        training_step(op, make())()
        before = ow.cache_info().compiles
        for length in usual + 1, usual * 3 // 2, usual * 3:
            training_step(op, make(length))()
        verdict("kernels compiled for three new lengths", ow.cache_info().compiles - before, at_most=0, unit="")
    if "loop" in ways_of(name, options):
        times = {"@op": cold("loop", 2048)}
        times |= side_by_side({"a run of eager": training_step(body_of(name, "loop"), make(2048))})
        show_times(name, "the first gradient of a loop of 2,048 steps", times)
        verdict("in runs of eager", times["@op"] / times["a run of eager"], at_most=10)


def lengths(name, options):
    make = CASES[name][1]
    for way in ways_of(name, options):
        op, short = ow.op(body_of(name, way)), min(make.__defaults__[0], 2000)
        times = side_by_side({n: training_step(op, make(n)) for n in (short, 10 * short)}, seconds=10, rounds=3)
        label = f"{name}, {way}: {short:,} steps in {duration(times[short])}, and ten times as many"
        verdict(label, times[10 * short] / times[short], at_most=11)


SECTIONS = {"speed": speed, "memory": memory, "first": first_gradient, "lengths": lengths}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--only", nargs="+", default=list(CASES), choices=CASES, help="just these recurrences")
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=WAYS, help="just these ways to write one")
    parser.add_argument("--no-peers", action="store_true", help="time the ops alone, without eager PyTorch and JAX")
    timing.add_clock_option(parser)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    if options.cpu_time:
        timing.use_cpu_time()
        os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    for section in options.sections or SECTIONS:
        for name in filter(partial(ways_of, options=options), options.only):
            torch.manual_seed(0)
            SECTIONS[section](name, options)


if __name__ == "__main__":
    main()
