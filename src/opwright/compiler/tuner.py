"""Searching a call's schedules on the user's own device and tensors, one decision at a time."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from opwright.compiler.executable import CompiledKernel, Executable
from opwright.compiler.tuning import Decisions, Policy, current_policy, keep
from opwright.compiler.tuning_file import Winners
from opwright.errors import OpwrightError

Run = Callable[[], Sequence[torch.Tensor]]

_GAIN = 1.03  # less is noise
_BURST_SECONDS = 0.003


@dataclass(frozen=True)
class Outcome:
    kernels: int
    tried: int
    untried: int  # for lack of time
    refused: int  # for a result that differs from the default's, or by the driver
    seconds_before: float
    seconds_after: float


@dataclass
class Search:
    seconds: float  # for each call that is tuned
    again: bool = False  # also the kernels that have been tuned before
    outcomes: list[Outcome] = field(default_factory=list)


_searches: list[Search | None] = []


@contextmanager
def searching(search: Search | None) -> Iterator[None]:
    _searches.append(search)
    try:
        yield
    finally:
        _searches.pop()


def requested_search() -> Search | None:
    if _searches or os.environ.get("OPWRIGHT_TUNE", "0") in ("", "0"):
        return _searches[-1] if _searches else None
    text = os.environ.get("OPWRIGHT_TUNE_SECONDS", "10")
    if not text.replace(".", "", 1).isdecimal():
        raise OpwrightError(f"OPWRIGHT_TUNE_SECONDS={text!r} is not a number of seconds. Set one, such as 10.")
    return Search(float(text))


def is_tuned(executable: Executable) -> bool:
    winners = current_policy().winners
    return all(own.sizes in winners.get(own.kernel, {}) for own in _decisions(executable))


def tune(candidate: Callable[[Policy], tuple[Executable, Run]], wait: Callable[[], Any], search: Search) -> None:
    """`candidate` compiles under a policy. The first run of each of its functions gives the same results."""
    from rich.console import Console
    from rich.progress import Progress

    deadline, console = time.monotonic() + search.seconds, Console(stderr=True)
    executable, default = candidate(Policy())
    expected, best = [result.detach().clone() for result in default()], default
    winners: Winners = {}
    for own in _decisions(executable):
        winners.setdefault(own.kernel, {})[own.sizes] = {}
    trials = [
        (own, name, option)
        for own in _decisions(executable)
        for name, (taken, options) in own.asked.items()
        for option in sorted(options, key=lambda option: max(option / taken, taken / option))
        if option != taken
    ]
    tried = refused = 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for own, name, option in progress.track(trials, description="Tuning"):
            if time.monotonic() > deadline:
                break
            tried += 1
            changed = {own.sizes: winners[own.kernel][own.sizes] | {name: option}}
            trial = winners | {own.kernel: winners[own.kernel] | changed}
            try:
                run = candidate(Policy(trial))[1]
                is_right = all(map(_agrees, run(), expected))
            except OpwrightError:  # more registers or local memory than the device has
                refused += 1
                continue
            if not is_right:
                refused += 1
                warnings.warn(f"tuning passed over {name}={option}, whose result differs.", stacklevel=2)
            elif all(_is_faster(run, best, wait, rounds) for rounds in (3, 7)):
                winners, best = trial, run
    before, after = _fastest([default, best], wait, 9)
    if best is not default and before < after * _GAIN:
        winners, after = {kernel: {sizes: {} for sizes in found} for kernel, found in winners.items()}, before
    keep(winners)
    after = before if best is default else after
    search.outcomes.append(Outcome(len(executable.kernels), tried, len(trials) - tried, refused, before, after))


def _decisions(executable: Executable) -> list[Decisions]:
    return [kernel.decisions for kernel in executable.kernels if isinstance(kernel, CompiledKernel)]


def _agrees(result: torch.Tensor, expected: torch.Tensor) -> bool:
    """Another schedule may add in another order."""
    found, expected = (result, expected) if result.is_cuda else (result.cpu(), expected.cpu())
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    tolerance = torch.finfo(expected.dtype).eps * (2 if expected.element_size() == 2 else 256)
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(found, expected, 0, tolerance * scale, equal_nan=True)


def _is_faster(run: Run, rival: Run, wait: Callable[[], Any], rounds: int) -> bool:
    ours, theirs = _fastest([run, rival], wait, rounds)
    return ours * _GAIN < theirs


def _fastest(runs: Sequence[Run], wait: Callable[[], Any], rounds: int) -> list[float]:
    """They take turns, so a change in the machine's load falls on all alike."""

    def seconds(run: Run, calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - start) / calls

    calls = max(1, int(_BURST_SECONDS / min(seconds(run, 1) for run in runs)))
    return [min(times) for times in zip(*([seconds(run, calls) for run in runs] for _ in range(rounds)), strict=True)]
