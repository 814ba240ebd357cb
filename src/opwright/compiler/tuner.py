"""Searching a call's schedules on the user's own device and tensors, one decision at a time."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opwright.compiler.executable import CompiledKernel, Executable
from opwright.compiler.tuning import Decisions, Policy, current_policy, keep
from opwright.compiler.tuning_file import Winners
from opwright.errors import OpwrightError

Run = Callable[[], Sequence[torch.Tensor]]

_GAIN = 1.03  # less is noise
_BURST_SECONDS = 0.003
_COMPARISON_SECONDS = 0.3  # slow runs get fewer rounds, and need fewer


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


class _Candidate(NamedTuple):
    executable: Executable
    run: Run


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
    best = default = _Candidate(*candidate(Policy()))
    expected = [result.detach().clone() for result in default.run()]

    def checked(policy: Policy, change: str) -> _Candidate | None:
        try:
            found = _Candidate(*candidate(policy))
            if all(map(_agrees, found.run(), expected)):
                return found
            warnings.warn(f"tuning passed over {change}, whose result differs.", stacklevel=3)
        except OpwrightError:  # more registers or local memory than the device has
            pass
        return None

    earlier = current_policy().winners
    if any(earlier.get(own.kernel, {}).get(own.sizes) for own in _decisions(default.executable)):
        best = checked(current_policy(), "the winners of an earlier search") or default
    trials, tried, refused = _trials(best.executable), 0, 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for kernel, sizes, name, option in progress.track(trials, description="Tuning"):
            if time.monotonic() > deadline:
                break
            winners = _choices_of(best.executable)
            winners.setdefault(kernel, {}).setdefault(sizes, {})[name] = option
            rival = checked(Policy(winners), f"{name}={option}")
            tried, refused = tried + 1, refused + (rival is None)
            if rival and all(_is_faster(rival.run, best.run, wait, rounds) for rounds in (3, 7)):
                best = rival
    times = _fastest([default.run] if best is default else [default.run, best.run], wait, 9)
    best, after = (default, times[0]) if times[0] < times[-1] * _GAIN else (best, times[-1])
    keep(_choices_of(best.executable))
    search.outcomes.append(Outcome(len(best.executable.kernels), tried, len(trials) - tried, refused, times[0], after))


def _trials(executable: Executable) -> list[tuple[str, str, str, int]]:
    """The smallest changes come first, so that a short search reaches every kernel."""
    distances = {
        (own.kernel, own.sizes, name, option): max(option / taken, taken / option)
        for own in _decisions(executable)
        for name, (taken, options) in own.asked.items()
        for option in options
        if option != taken
    }
    return sorted(distances, key=distances.__getitem__)


def _choices_of(executable: Executable) -> Winners:
    winners: Winners = {}
    for own in _decisions(executable):
        winners.setdefault(own.kernel, {})[own.sizes] = dict(own.choices)
    return winners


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

    first = [seconds(run, 1) for run in runs]
    calls = max(1, int(_BURST_SECONDS / min(first)))
    rounds = min(rounds, int(_COMPARISON_SECONDS / (calls * sum(first))))
    later = [[seconds(run, calls) for run in runs] for _ in range(rounds)]
    return [min(times) for times in zip(*later or [first], strict=True)]
