"""One run of the self-test: the cases, the verdict, and then the benchmarks."""

import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from opwright import config
from opwright.backends import verdicts
from opwright.cli.errors import UsageError
from opwright.cli.selftest.benchmarks import COLUMNS
from opwright.cli.selftest.cases import Case
from opwright.cli.selftest.jobs import Job, Outcome, Status, table
from opwright.cli.selftest.report import Report
from opwright.cli.selftest.supervisor import Supervisor
from opwright.errors import OpwrightError

CASES = "opwright.cli.selftest.cases:CASES"
BENCHMARKS = "opwright.cli.selftest.benchmarks:BENCHMARKS"
BENCH_SECONDS = 460  # from the start. With start-up and the end, the command then takes eight minutes at most.


def command(options: Namespace) -> str:
    """Check a device's kernels against float64. A pass turns CUDA on."""
    deadline = time.monotonic() + BENCH_SECONDS
    cases = sorted(_chosen(CASES, options.only), key=lambda case: not case.is_optional)
    benchmarks = _chosen(BENCHMARKS, options.only) if options.bench else []
    if not cases and not benchmarks:
        kinds = dict.fromkeys(case.name.partition(":")[0] for case in table(CASES))
        raise UsageError(f"no case has {options.only!r} in its name. Try one of {', '.join(kinds)}.")
    with closing(Supervisor(options.device)) as supervisor:
        subject = supervisor.start()
        path = options.report or config.selftest_directory() / f"report-{options.device.replace(':', '')}.txt"
        report = Report(path, (job.name for job in (*cases, *benchmarks)))
        report.describe(options.device, subject)
        outcomes = _run_cases(cases, supervisor, report, options.timeout)
        verdict = _verdict(cases, outcomes)
        if options.only is None:
            verdicts.remember(subject, verdict)
        timings = _run_benchmarks(benchmarks, supervisor, report, options.timeout, deadline)
    summary = f"Cases: {_tally(outcomes)}." + f" Benchmarks: {_tally(timings)}." * bool(timings)
    summary += f" {_consequence(options, verdict)}".rstrip()
    report.conclude(summary)
    if any(outcome.status.is_failure for outcome in (*outcomes.values(), *timings.values())):
        raise OpwrightError(f"the self-test failed. {summary} Attach {path} to a bug report.")
    return f"{summary}\nThe report is in {path}"


def _chosen(address: str, text: str | None) -> list[Any]:
    return [job for job in table(address) if (text or "").lower() in job.name.lower()]


def _run_cases(cases: Sequence[Case], supervisor: Supervisor, report: Report, seconds: int) -> dict[str, Outcome]:
    outcomes = {}
    if cases:
        report.heading("Against float64", ["result", "time"])
    for number, case in enumerate(cases, 1):
        report.begin_row(number, len(cases), case.name)
        start = time.monotonic()
        outcome = outcomes[case.name] = supervisor.run(CASES, case.name, seconds)
        report.end_row([outcome.status, f"{time.monotonic() - start:.1f} s"])
        report.note(outcome)
    return outcomes


def _run_benchmarks(
    benchmarks: Sequence[Job], supervisor: Supervisor, report: Report, seconds: int, deadline: float
) -> dict[str, Outcome]:
    outcomes = {}
    if benchmarks:
        report.heading("Forward plus backward", COLUMNS)
    for number, benchmark in enumerate(benchmarks, 1):
        report.begin_row(number, len(benchmarks), benchmark.name)
        left = deadline - time.monotonic()
        outcome = supervisor.run(BENCHMARKS, benchmark.name, min(seconds, left)) if left > 0 else None
        if outcome is None or (outcome.status is Status.HUNG and left < seconds):
            outcome = Outcome(Status.SKIPPED, ["out of time"])
        outcomes[benchmark.name] = outcome
        report.end_row(outcome.cells or [outcome.status])
        report.note(outcome)
    return outcomes


def _verdict(cases: Sequence[Case], outcomes: dict[str, Outcome]) -> verdicts.Verdict:
    works = not any(outcomes[case.name].status.is_failure for case in cases if not case.is_optional)
    return verdicts.Verdict(works, frozenset(name for name, one in outcomes.items() if one.status is Status.PASSED))


def _tally(outcomes: dict[str, Outcome]) -> str:
    statuses = [outcome.status for outcome in outcomes.values()]
    return ", ".join(f"{statuses.count(status)} {status.lower()}" for status in Status if status in statuses) or "none"


def _consequence(options: Namespace, verdict: verdicts.Verdict) -> str:
    if options.only is not None:
        return "With --only, no verdict is kept."
    if not options.device.startswith("cuda"):
        return ""
    if not verdict.works:
        return "CUDA is off for this card, unless OPWRIGHT_CUDA=1 is set."
    if config.uses_cuda() is False:
        return "CUDA will be on for this card once OPWRIGHT_CUDA is unset."
    return "CUDA is on for this card, in programs that start from now."
