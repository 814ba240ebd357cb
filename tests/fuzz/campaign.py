"""Fuzz the compiler until enough programs in a row pass, or one fails. A failure is shrunk, and printed as a test."""

import argparse
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing, suppress
from functools import cache

import hypothesis
import torch
from fuzz import graphs
from fuzz.checker import Checker
from fuzz.generator import RECIPES, case_of

_BATCH = 250  # programs between reports


class _Enough(BaseException):
    """Ends Hypothesis's search, which would take any `Exception` for a finding."""


def search(checker, seed, count, shrinks=True):
    """How many programs passed, and the first that failed, with its faults, or None."""
    seen, failures, passed = set(), [], 0
    faults_of = cache(checker.faults)  # in shrinking, many recipes come to the same case

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=50 * count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrinks],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(RECIPES)
    def conforms(recipe):
        nonlocal passed
        if not failures and passed == count:
            raise _Enough
        # Hypothesis starts with plain examples and follows each with small variations, which are not worth compiling.
        if not failures and (recipe[0] in seen or not all(map(any, (recipe[0], *recipe[1])))):
            return
        seen.add(recipe[0])
        if (case := case_of(recipe)) is None:
            return
        if faults := faults_of(case):
            failures.append((case, faults))
        passed += not failures
        assert not faults

    with suppress(_Enough, AssertionError):
        conforms()
    return passed, failures[-1] if failures else None


def _batch(options, start):
    torch.set_num_threads(1)
    batch = f"{options.seed}.{start}", min(_BATCH, options.programs - start), not options.no_shrink
    if options.graphs:
        logging.getLogger("opwright.dynamo").setLevel(logging.ERROR)  # it warns of each overlap
        return graphs.search(options.device, *batch)
    with Checker(options.device, options.kernels) as checker:
        return search(checker, *batch)


def _results(options):
    starts = range(0, options.programs, _BATCH)
    if options.jobs == 1:
        yield from (_batch(options, start) for start in starts)
        return
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    try:
        yield from (batch.result() for batch in as_completed(pool.submit(_batch, options, start) for start in starts))
    finally:
        pool.shutdown(cancel_futures=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000, help="how many must pass (default: 10000)")
    parser.add_argument("--graphs", action="store_true", help="fuzz the torch.compile back end, and not ops")
    parser.add_argument("--device", default="cpu", choices=["cpu", "ocl", "cuda"])
    parser.add_argument("--kernels", help="with the device cpu, as for pytest's option of that name")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one for each core)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="(default: a new one)")
    parser.add_argument("--no-shrink", action="store_true", help="print a failure as it was found")
    options = parser.parse_args(argv)
    if options.graphs and options.kernels:
        parser.error("--kernels is for ops. With --graphs, choose a --device.")
    print(f"Fuzzing on {options.kernels or options.device} with --seed {options.seed}", flush=True)
    total, start = 0, time.monotonic()
    with tempfile.TemporaryDirectory(prefix="opwright-fuzz-") as folder, closing(_results(options)) as results:
        os.environ.setdefault("OPWRIGHT_CACHE_DIR", folder)  # these kernels would push the user's own out of the cache
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        for passed, failure in results:
            total += passed
            print(f"{total:,} programs in a row passed, in {time.monotonic() - start:.0f} s", flush=True)
            if failure:
                case, faults = failure
                tests = "test_random_graphs.py" if options.graphs else "test_findings.py"
                print("This one failed:", case.source(), *faults, f"For {tests}:", case, sep="\n", flush=True)
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
