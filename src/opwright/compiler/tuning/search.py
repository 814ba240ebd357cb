"""Searching a call's schedules on the user's own device and tensors, one decision at a time."""

import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opwright.compiler.tuning.policy import Decisions, Policy
from opwright.compiler.tuning.requests import Outcome, Search
from opwright.compiler.tuning.winners import Winners
from opwright.errors import OpwrightError

Run = Callable[[], Sequence[torch.Tensor]]

_GAIN = 1.03  # less is noise
_BURST_SECONDS = 0.003
_COMPARISON_SECONDS = 0.3  # slow runs get fewer rounds, and need fewer


class Trial(NamedTuple):
    decisions: list[Decisions]  # of each kernel
    run: Run


def tune(candidate: Callable[[Policy], Trial], earlier: Policy, wait: Callable[[], Any], search: Search) -> Winners:
    """`candidate` compiles under a policy. The first run of each of its functions gives the same results."""
    from rich.console import Console
    from rich.progress import Progress

    deadline, console = time.monotonic() + search.seconds, Console(stderr=True)
    best = default = candidate(Policy())
    expected = [result.detach().clone() for result in default.run()]

    def checked(policy: Policy, change: str) -> Trial | None:
        try:
            found = candidate(policy)
            if all(map(_agrees, found.run(), expected)):
                return found
            warnings.warn(f"tuning passed over {change}, whose result differs.", stacklevel=3)
        except OpwrightError:  # more registers or local memory than the device has
            pass
        return None

    if any(earlier.winners.get(own.kernel, {}).get(own.sizes) for own in default.decisions):
        best = checked(earlier, "the winners of an earlier search") or default
    trials, tried, refused = _trials(best.decisions), 0, 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for kernel, sizes, name, option in progress.track(trials, description="Tuning"):
            if time.monotonic() > deadline:
                break
            winners = _choices_of(best.decisions)
            winners.setdefault(kernel, {}).setdefault(sizes, {})[name] = option
            rival = checked(Policy(winners), f"{name}={option}")
            tried, refused = tried + 1, refused + (rival is None)
            if rival and all(_is_faster(rival.run, best.run, wait, rounds) for rounds in (3, 7)):
                best = rival
    times = _fastest([default.run] if best is default else [default.run, best.run], wait, 9)
    best, after = (default, times[0]) if times[0] < times[-1] * _GAIN else (best, times[-1])
    search.outcomes.append(Outcome(len(best.decisions), tried, len(trials) - tried, refused, times[0], after))
    return _choices_of(best.decisions)


def _trials(decisions: list[Decisions]) -> list[tuple[str, str, str, int]]:
    """The smallest changes come first, so that a short search reaches every kernel."""
    distances = {
        (own.kernel, own.sizes, name, option): max(option / taken, taken / option)
        for own in decisions
        for name, (taken, options) in own.asked.items()
        for option in options
        if option != taken
    }
    return sorted(distances, key=distances.__getitem__)


def _choices_of(decisions: list[Decisions]) -> Winners:
    winners: Winners = {}
    for own in decisions:
        winners.setdefault(own.kernel, {})[own.sizes] = dict(own.choices)
    return winners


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
