"""Loops over time, of which one step is traced. `ir/stepping.py` then makes all the steps from it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from opwright.ir.definitions import Definition, define
from opwright.ir.expressions import const
from opwright.ir.index import ONE, ZERO, Index, Size, index
from opwright.ir.stepping import StandIn, over_steps
from opwright.trace.context import OpenStep, TraceContext
from opwright.trace.value import Value

Values = Sequence[Value]
# From the carries and the step's position in time to the next carries, which are like them, and what the step yields.
Step = Callable[[Values, Index], tuple[Values, Values]]


def over_time(
    context: TraceContext,
    step: Step,
    initials: Values,
    length: Index,
    is_reversed: bool = False,
    is_rolled: bool = False,
) -> tuple[list[Value], list[Value]]:
    """The last carries, and what the steps yield, stacked along a new first dimension. `step` is called once."""
    length = context.extent(length)
    if length in (ZERO, ONE):
        with _opened(context, OpenStep(ZERO, length, frozenset(), is_rolled)):
            nexts, ys = step(initials, ZERO)
        if length is ONE:
            return list(nexts), [y.view((ONE, *y.shape), lambda i: i[1:]) for y in ys]
        return list(initials), list(map(_none_of, ys))

    first = context.step_variables
    context.step_variables += 1 + len(initials)
    number = Size(f"step{first}")
    # An empty carry is the same at every step.
    carries = {n: StandIn(first + n, x.shape, x.dtype.compute) for n, x in enumerate(initials) if x.numel is not ZERO}

    def in_place_of_initials(tensors: Iterable[Definition]) -> list[Value]:
        own = dict(zip(carries, tensors, strict=True))
        return [Value(context, own.get(n, x.definition), x.dtype) for n, x in enumerate(initials)]

    with _opened(context, OpenStep(index(number) - 1, length, frozenset([number, *carries.values()]), is_rolled)):
        nexts, ys = step(in_place_of_initials(carries.values()), index(number) - 1)
    ends, starts = ([define(carry.shape, xs[n].at) for n, carry in carries.items()] for xs in (nexts, initials))
    yielded = [y.definition for y in ys]
    finals, stacked = over_steps([*carries.values()], ends, starts, yielded, number, length, is_reversed)
    return in_place_of_initials(finals), [Value(context, whole, y.dtype) for whole, y in zip(stacked, ys, strict=True)]


def at_step(x: Value, position: Index) -> Value:
    """A slice along the first dimension. If that is empty it is zeros, which only show what a step would yield."""
    if x.shape[0] is ZERO:
        return x.new(x.shape[1:], lambda i: const(0, x.dtype.compute))
    return x.view(x.shape[1:], lambda i: (position, *i))


def _none_of(y: Value) -> Value:
    return y.new((ZERO, *y.shape), lambda i: const(0, y.dtype.compute))


@contextmanager
def _opened(context: TraceContext, step: OpenStep) -> Iterator[None]:
    outer = context.steps
    context.steps = (*outer, step)
    try:
        yield
    finally:
        context.steps = outer
