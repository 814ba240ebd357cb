"""Guessing where a tape repeats.

In a loop, the calls that are a period apart have one form, and their ints and the positions of their operands are
arithmetic progressions. So is any linear hash of those, and its second difference is zero. Ints that wrap around
are in no such progression, so a second search leaves the ints out.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opwright.ir.index import Index
from opwright.trace.context import TraceContext
from opwright.trace.rolling.calls import FEWEST_STEPS, PEELED, Call

_MULTIPLIER, _MASK = 0x9E3779B97F4A7C15, (1 << 64) - 1
_UNSTEADY = 4  # steps at the start of a loop that may not be in progression, since they read what came before it


class Stretch(NamedTuple):
    """Calls that are in progression."""

    period: int
    start: int
    stop: int
    alike_from: int  # the forms alone repeat from here on
    may_wrap: bool  # only the operands are in progression


def stretches(context: TraceContext, tape: Sequence[Call], forms: np.ndarray) -> Iterator[Stretch]:
    """By increasing period, so inner loops come first. `forms` has a number for each call's form."""
    fewest, hashes = FEWEST_STEPS - _UNSTEADY, None
    for period in _distances(forms, fewest - 1):
        if period * fewest > len(tape):
            return
        alike = forms[period:] == forms[:-period]
        for first, last in runs_of(alike, (fewest - 1) * period):
            hashes = _hashes(context, tape) if hashes is None else hashes
            steps = hashes[:, first + period : last + period] - hashes[:, first:last]
            wired, counted = steps[:, period:] == steps[:, :-period]
            plain = runs_of(wired & counted, (fewest - 2) * period)
            for start, stop in runs_of(wired, (fewest - 2) * period):
                if not any(low - start <= PEELED * period >= stop - high for low, high in plain):
                    yield Stretch(period, first + start, first + stop + 2 * period, first, may_wrap=True)
            for start, stop in plain:
                yield Stretch(period, first + start, first + stop + 2 * period, first, may_wrap=False)


def runs_of(flags: np.ndarray, shortest: int) -> list[tuple[int, int]]:
    """The ranges in which they are all true."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return [(start, stop) for start, stop in edges[edges[:, 1] - edges[:, 0] >= shortest].tolist()]


def _distances(forms: np.ndarray, often: int) -> list[int]:
    """Those that are often found between a call and one of the next few of its form."""
    positions = np.argsort(forms, kind="stable")
    ordered, counts = forms[positions], np.zeros(len(forms), np.int64)
    for skip in range(1, FEWEST_STEPS + 1):
        distances = (positions[skip:] - positions[:-skip])[ordered[skip:] == ordered[:-skip]]
        counts += np.bincount(distances, minlength=len(forms))
    return np.flatnonzero(counts >= often).tolist()


def _hashes(context: TraceContext, tape: Sequence[Call]) -> np.ndarray:
    """A row for the operands, and one for the ints."""
    wirings, ints = [], []
    for call in tape:
        mixed = 0
        for operand in call.operands:
            mixed = (mixed + operand.position) * _MULTIPLIER & _MASK
        wirings.append(mixed)
        mixed = 0
        for number in call.numbers:
            if isinstance(number, int | Index):
                mixed = (mixed + (number if isinstance(number, int) else context.hint(number))) * _MULTIPLIER & _MASK
        ints.append(mixed)
    return np.array([wirings, ints], np.uint64)
