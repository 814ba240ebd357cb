"""Ints that wrap around or move every few steps, as `(t - delay) % n` and `t // hop` do.

A remainder is `a - n * (a // n)`, so both are a line with jumps of one height:

    first + slope * t + jump * ((rate * t + phase) // period),  where 0 < rate < period and 0 <= phase < period
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from opwright.trace.rolling.calls import Periodic


def staircase(step: Any, first: Any, slope: Any, jump: Any, rate: Any, phase: Any, period: Any) -> Any:
    return step * slope + first + (step * rate + phase) // period * jump


class Staircase(NamedTuple):
    first: int
    slope: int
    jump: int
    rate: int
    phase: int
    period: int

    def from_step(self, step: int) -> "Staircase":
        """The same numbers, with the steps counted from this one."""
        return self._replace(first=staircase(step, *self), phase=(self.rate * step + self.phase) % self.period)

    def backwards(self) -> "Staircase":
        """At `t`, what this is at `-t`. For any x, -x // n is -((x + n - 1) // n)."""
        return self._replace(slope=-self.slope, jump=-self.jump, phase=self.period - 1 - self.phase)

    def overflows(self, steps: int) -> bool:
        """Its terms may be far larger than its values, and a kernel may compute indices in 32 bits."""
        return max(abs(self.slope), self.rate) * steps + abs(self.first) + abs(self.jump) + self.period >= 2**31

    def marked(self) -> "Staircase":
        """So that a period which came from a size is written as that size."""
        marked = Staircase(*(Periodic(number, self.period) for number in self))
        return marked._replace(slope=self.slope, rate=self.rate)


def staircase_through(values: Sequence[int]) -> Staircase | None:
    moves = [after - before for before, after in pairwise(values)]
    if len(distinct := set(moves)) != 2:
        return None
    slope, other = sorted(distinct, key=lambda move: (abs(move), -move))
    jumps = [move == other for move in moves]
    heights = list(accumulate(jumps, initial=0))
    for share in _shares(jumps, slope, other - slope):
        rate, period = share.numerator, share.denominator
        phases = [period * height - rate * step for step, height in enumerate(heights)]
        if 0 < rate < period and max(phases) - min(phases) < period:
            return Staircase(values[0], slope, other - slope, rate, max(phases), period)
    return None


def _shares(jumps: Sequence[bool], slope: int, jump: int) -> Iterator[Fraction]:
    """Guesses at the share of steps that jump. A remainder's is known from one jump, since it has no drift."""
    yield Fraction(-slope, jump)
    period = _shortest_period(jumps)
    yield Fraction(sum(jumps[:period]), period)


def _shortest_period(items: Sequence[bool]) -> int:
    """By the failure function of Knuth, Morris and Pratt."""
    borders = [0]
    for item in items[1:]:
        border = borders[-1]
        while border and items[border] != item:
            border = borders[border - 1]
        borders.append(border + (items[border] == item))
    return len(items) - borders[-1]
