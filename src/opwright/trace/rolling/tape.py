"""The calls that a body makes, in order. The first are lowered as they come, and the rest when they are needed."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opwright.ir.node import postorder
from opwright.trace.context import TraceContext, Unsupported
from opwright.trace.rolling.calls import (
    FEWEST_STEPS,
    LEAF,
    Call,
    Form,
    Function,
    Kind,
    Length,
    Numbers,
    Recorded,
    Unrecordable,
    is_fresh,
    values_in,
    with_values,
)
from opwright.trace.rolling.domains import Outcome
from opwright.trace.rolling.joins import as_join
from opwright.trace.rolling.recorder import Recorder
from opwright.trace.rolling.replay import lowered, unknown_under
from opwright.trace.rolling.roller import rolled
from opwright.trace.value import Value

MOST_OPERATIONS = 50_000  # once loops are rolled up
MOST_CALLS = 1_000_000  # before that
_LOWERED_AT_ONCE = 128  # calls. Most bodies have no more, and so are lowered only once.


class Tape:
    def __init__(self, context: TraceContext, is_kept: bool) -> None:
        """Unless the tape `is_kept`, each call is lowered as it comes, and no loop is rolled up."""
        self.unrolled: set[Call] = set()  # the calls that were lowered for a result, each on its own
        # Whether a backward that is not linear is in use already. Rolling would lower it again, and each of the two
        # copies would get only a part of its cotangent.
        self.is_pinned = False
        self._context, self._is_kept = context, is_kept
        self._recorder = Recorder(context)
        self._calls: list[Call] = []
        self._asked: set[Call] = set()  # those whose values have been needed
        self._count = 0
        self._is_lowering = False
        self._may_roll = True
        self._lengths: set[int] = set()  # that the body has been shown as plain ints, and their neighbours

    def record(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], check: Callable[[], Any] | None = None
    ) -> Any:
        """`function(context, *args, **kwargs)`. `check` may raise, and is skipped if the same call has passed it."""
        context, recorder = self._context, self._recorder
        if self._is_lowering or context.has_ended:
            return function(context, *args, **kwargs)
        self._count += 1
        if self._count > MOST_CALLS:
            raise Unsupported(_too_many(MOST_CALLS))
        if (recorder.lowerings if self._is_kept else self._count) > MOST_OPERATIONS:
            raise Unsupported(_too_many(MOST_OPERATIONS))
        try:
            if not self._is_kept:
                raise Unrecordable
            form, operands, numbers = recorder.taken_apart(function, args, kwargs)
        except Unrecordable:
            if check is not None:
                check()
            return function(context, *args, **kwargs)
        if self._lengths and not self._lengths.isdisjoint(numbers):
            numbers = tuple(Length(n) if type(n) is int and n in self._lengths else n for n in numbers)

        result, self._is_lowering = None, True
        try:
            if len(self._calls) < _LOWERED_AT_ONCE and len(operands) < FEWEST_STEPS:
                result, outcome = self._lowered_now(form, operands, numbers, check)
            else:
                outcome = recorder.outcome(form, operands, numbers, check)
        finally:
            self._is_lowering = False
        calls = recorder.calls_for(form, operands, numbers, outcome, self._calls)
        if result is not None:
            for call, value in zip(calls, values_in(result), strict=True):
                call.value = call.value or value
        if len(operands) >= FEWEST_STEPS and (join := as_join(function, *calls[0].arguments())):
            self.note_length(calls[0].kind.shape[join.dim].constant or 0)
        if type(outcome.structure) is Kind:
            return Recorded(context, calls[0], self._value, outcome.is_reduction)
        given, made = values_in((args, kwargs)), iter(calls)

        def tensor(like: Kind | int) -> Value:
            call = next(made)
            return given[like] if isinstance(like, int) else Recorded(context, call, self._value, outcome.is_reduction)

        return with_values(outcome.structure, tensor)

    def note_length(self, length: int) -> None:
        if length >= FEWEST_STEPS:
            self._lengths.update(range(length - 1, length + 2))

    def finish(self, roots: Sequence[Value], may_roll: bool = True) -> Callable[[Value], Value | None]:
        """Lower the roots. The result gives any tensor's value, or None for one that was not lowered on its own."""
        self._may_roll = may_roll
        own = [root for root in roots if isinstance(root, Recorded)]
        lookup = self._lower([root.call for root in own], is_last=True)
        for root in own:
            root.definition = lookup(root.call).definition
        return lambda value: lookup(value.call) if isinstance(value, Recorded) else value

    def _lowered_now(
        self, form: Form, operands: Sequence[Call], numbers: Numbers, check: Callable[[], Any] | None
    ) -> tuple[Any, Outcome]:
        context, recorder = self._context, self._recorder
        if any(operand.value is None for operand in operands):
            return None, recorder.outcome(form, operands, numbers, check)
        if check is not None:
            check()
        values, before = [operand.value for operand in operands], context.random_draws
        result = form.apply(context, values, numbers)
        draws, context.random_draws = context.random_draws - before, before
        outcome = recorder.outcome_of(result, values, draws)
        if any(isinstance(tensor, int) for tensor in outcome.tensors):  # it may not be so for other operands
            outcome = recorder.outcome(form, operands, numbers)
        return result, outcome

    def _value(self, call: Call) -> Value:
        if call.value is None or call not in self._asked:
            call.value = self._lower([call], is_last=False)(call)
        return call.value

    def _lower(self, roots: Sequence[Call], is_last: bool) -> Callable[[Call], Any]:
        """Before the end of the trace, the tape is searched only if a loop may lie among what is newly asked for."""
        with self._lowering():
            is_first = not self._asked
            asked = {*_missing(roots), *unknown_under(roots, () if is_last else self._asked)}
            self._asked |= asked
            forms = Counter(call.form for call in asked if call.form is not LEAF)
            may_repeat = self._may_roll and not self.is_pinned and max(forms.values(), default=0) >= FEWEST_STEPS // 2
            if may_repeat and is_last and is_first and self._context.cotangents:
                self._context.cotangents = 0  # or their numbers would depend on how many steps were lowered at once
                for call in self._calls:
                    call.value = None
            is_symbolic = not self._context.has_ended  # the trace's sizes are settled by then
            found = rolled(self._recorder, self._calls, roots, MOST_OPERATIONS, is_symbolic) if may_repeat else None
            lends_rule = not is_last and any(map(is_fresh, forms))
            if found and not (lends_rule and self._context.has_nonlinear_backward):
                self.unrolled = (self.unrolled - asked) | {call for call in asked if found.value(call)}
                return found.value
            if len(missing := _missing(roots)) > MOST_OPERATIONS:
                raise Unsupported(_too_many(MOST_OPERATIONS))
            self.unrolled |= asked
            known = {call: call.value for call in missing if call.value is not None}
            for call, value in lowered(self._context, roots, known).items():
                call.value = value
            self.is_pinned |= lends_rule and self._context.has_nonlinear_backward
        return lambda call: call.value

    @contextmanager
    def _lowering(self) -> Iterator[None]:
        outer, self._is_lowering = self._is_lowering, True
        try:
            yield
        finally:
            self._is_lowering = outer


def _missing(roots: Sequence[Call]) -> list[Call]:
    """The calls that must be lowered for the roots, and their operands."""
    return postorder(roots, lambda call: call.operands if call.value is None else ())


def _too_many(limit: int) -> str:
    return f"the body has more than {limit:,} operations. Use scan for a long loop, or call the op in a loop instead."
