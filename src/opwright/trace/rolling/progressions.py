"""Formulas for a number that changes from step to step. Each is guessed from a few steps, and compared with all."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opwright.ir.dtypes import FLOAT64
from opwright.ir.elementary import power
from opwright.ir.expressions import Const, Expr, Scalar, const
from opwright.ir.index import Index, Quotient, index
from opwright.ir.node import postorder, rewrite
from opwright.trace.context import TraceContext
from opwright.trace.rolling.calls import PEELED, Draws, Length, Numbers
from opwright.trace.rolling.periods import runs_of
from opwright.trace.rolling.staircases import staircase, staircase_through
from opwright.trace.value import Number, scalar

Formula = Callable[..., Number]  # of how many steps came before, and then of its parameters


class Progression(NamedTuple):
    formula: Formula
    parameters: tuple[Any, ...]
    holds: np.ndarray  # at each step


def constant(step: Index, value: Number) -> Number:
    return value


def affine(step: Index, first: Any, slope: Any) -> Index:
    return step * slope + first


def _count(step: Index, first: Any, direction: int) -> Expr:
    """The loop's own variable, as a float."""
    if isinstance(first, float | Expr):
        return scalar(step * direction, FLOAT64) + first
    return scalar(step * direction + first, FLOAT64)


def _product(step: Index, first: Any, direction: int, factor: float) -> Expr:
    return _count(step, first, direction) * factor


def _quotient(step: Index, first: Any, direction: int, divisor: Any) -> Expr:
    return _count(step, first, direction) / scalar(divisor, FLOAT64)


def _reciprocal(step: Index, first: Any, direction: int, dividend: float) -> Expr:
    return dividend / _count(step, first, direction)


def _power(step: Index, first: Any, direction: int, base: float) -> Expr:
    return power(scalar(base, FLOAT64), _count(step, first, direction))


def _sum(step: Index, first: float, slope: float) -> Expr:
    return scalar(step, FLOAT64) * slope + first


def _geometric(step: Index, first: float, ratio: float) -> Expr:
    return power(scalar(ratio, FLOAT64), scalar(step, FLOAT64)) * first


@dataclass(frozen=True)
class _Symbolic:
    """An expression of sizes and float arguments, such as `t * dt`. Some of its constants count the steps."""

    template: Expr
    holes: tuple[Scalar, ...]

    def __call__(self, step: Index, *parameters: Any) -> Expr:
        pairs = zip(self.holes, parameters[::2], parameters[1::2], strict=True)
        given = {hole: scalar(step * slope + first, FLOAT64) for hole, first, slope in pairs}
        return rewrite([self.template], given=given)[self.template]


def fit(context: TraceContext, column: Sequence[Any], is_rounded: bool, may_wrap: bool) -> Progression:
    """The formula that holds longest. Floats that `is_rounded` need only agree as float32."""
    if isinstance(column[0], int | Index):
        return _of_ints(context, column, may_wrap)
    if any(isinstance(number, Expr) for number in column):
        return _of_expressions(column)
    values, best = np.array(column, np.float64), None
    with np.errstate(all="ignore"):
        for formula, parameters, predicted in _guesses(values):
            bits = (np.float32, np.int32) if is_rounded and formula is not constant else (np.float64, np.int64)
            ours, theirs = (np.asarray(each, bits[0]).view(bits[1]) for each in (predicted, values))
            guess = Progression(formula, parameters, ours == theirs)
            if guess.holds.all():
                return guess
            best = guess if best is None or _reach(guess) > _reach(best) else best
    assert best is not None
    return best


def is_strided(number: Progression) -> bool:
    return number.formula is affine and isinstance(slope := number.parameters[1], int) and type(slope) is not Draws


def longest_run(holds: np.ndarray) -> tuple[int, int]:
    return max(runs_of(holds, 1), key=lambda run: run[1] - run[0], default=(0, 0))


def _reach(guess: Progression) -> int:
    start, stop = longest_run(guess.holds)
    return stop - start


def _of_ints(context: TraceContext, column: Sequence[Any], may_wrap: bool) -> Progression:
    best = _line(context, column)
    if best.holds.all() or isinstance(column[0], Draws):
        return best
    if symbolic := [number for number in column if isinstance(number, Index)]:
        if _reach(best) >= len(column) - 2 * PEELED or not any(isinstance(n, Quotient) for n in postorder(symbolic)):
            return best
        context.fix_all(symbolic)  # each step of `t % size` has a quotient of its own, so only their values compare
        column = list(map(context.hint, column))
        best = _line(context, column)
    for skipped in (0, PEELED) if may_wrap else ():
        found = staircase_through(column[skipped : len(column) - skipped])
        if found is not None and not found.overflows(len(column)):
            found = found.from_step(-skipped)
            holds = np.array([number == staircase(step, *found) for step, number in enumerate(column)])
            return max(best, Progression(staircase, found.marked(), holds), key=_reach)
    return best


def _line(context: TraceContext, column: Sequence[Any]) -> Progression:
    middle = len(column) // 2
    if column.count(column[middle]) == len(column):
        return Progression(constant, (column[middle],), np.ones(len(column), bool))
    kind = Draws if isinstance(column[middle], Draws) else Length
    if not all(isinstance(number, int) for number in column):
        column = list(map(context.canonical, column))
    slope = column[middle + 1] - column[middle]
    first = column[middle] - slope * middle
    holds = np.array([number == first + slope * step for step, number in enumerate(column)])
    first, slope = _plain(first), _plain(slope)
    if isinstance(slope, int) and not slope:
        return Progression(constant, (column[middle],), holds)
    slope = Draws(slope) if kind is Draws else slope
    return Progression(affine, (kind(first) if isinstance(first, int) else first, slope), holds)


def _plain(number: Any) -> Any:
    return number if index(number).constant is None else index(number).constant


def _guesses(values: np.ndarray) -> Iterator[tuple[Formula, Numbers, Any]]:
    steps, count = np.arange(len(values), dtype=np.float64), len(values)
    for at in (count // 2, count // 4):
        yield constant, (float(values[at]),), values[at]

    def counts(line: np.ndarray, low: int, high: int) -> Iterator[tuple[tuple[Any, int], np.ndarray, float]]:
        """Ways to read the line as a count times a factor, first with the factor positive."""
        slope = (line[high] - line[low]) / (high - low)
        if math.isfinite(slope) and slope and math.isfinite(offset := line[low] / slope - low) and abs(offset) < 2**31:
            for direction in (1, -1) if slope > 0 else (-1, 1):
                first = round(offset * direction * 2) / 2  # as in (t + 0.5) * dt
                own = Length(first) if first.is_integer() else first
                yield (own, direction), steps * direction + first + 0.0, slope * direction

    for span in ((0, count - 1), (count // 2, count - 2)):
        for start, line, slope in counts(values, *span):
            for divisor in _near(1 / slope):
                whole = Length(divisor) if divisor.is_integer() and 0 < divisor < 2**31 else divisor
                yield _quotient, (*start, whole), line / divisor
            yield from ((_product, (*start, factor), line * factor) for factor in _near(slope))
        for start, line, slope in counts(1 / values, *span):
            yield from ((_reciprocal, (*start, dividend), dividend / line) for dividend in _near(1 / slope))
        for start, line, slope in sorted(counts(np.log(values), *span), key=lambda way: way[1].sum() < 0):
            yield from ((_power, (*start, base), base**line) for base in _near(np.exp(slope)))
        for slope in _near((values[span[1]] - values[span[0]]) / (span[1] - span[0])):
            yield from ((_sum, (at, slope), steps * slope + at) for at in _near(values[span[0]] - span[0] * slope))
    if values[0] and values[1] / values[0] > 0:
        yield from ((_geometric, (float(values[0]), r), r**steps * values[0]) for r in _near(values[1] / values[0]))


def _near(number: Any) -> list[float]:
    """What it may have been, before it was recovered with a rounding error."""
    number = float(number)
    neighbours = (math.nextafter(number, side) for side in (-math.inf, math.inf))
    return list(dict.fromkeys([float(f"{number:.12g}"), number, *neighbours]))


def _of_expressions(column: Sequence[Any]) -> Progression:
    column = [number if isinstance(number, Expr) else const(number, FLOAT64) for number in column]
    at = len(column) - 3
    same = Progression(constant, (column[at],), np.array([number is column[at] for number in column]))
    ours, theirs = postorder([column[at]]), postorder([column[at + 1]])
    if column[at] is column[at + 1] or len(ours) != len(theirs):
        return same
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a is not b and isinstance(a, Const)]
    if not all(isinstance(b, Const) and a.dtype is FLOAT64 and (a.value % 1, b.value % 1) == (0, 0) for a, b in pairs):
        return same
    holes = {a: Scalar(-1 - n) for n, (a, _) in enumerate(pairs)}
    formula = _Symbolic(rewrite([column[at]], given=holes)[column[at]], tuple(holes.values()))
    slopes = [(int(a.value), int(b.value - a.value)) for a, b in pairs]
    parameters = tuple(number for value, slope in slopes for number in (Length(value - slope * at), slope))
    holds = [formula(index(step), *parameters) is number for step, number in enumerate(column)]
    return Progression(formula, parameters, np.array(holds))
