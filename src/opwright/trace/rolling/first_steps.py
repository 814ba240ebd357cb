"""Reading a first step as one like the others, where it only looks different.

It may make its state among its own calls, start from a state that is broadcast, or start from a Python number.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from opwright.trace.lowerings.shapes.views import expand
from opwright.trace.operators import Operator
from opwright.trace.recording import OnValues
from opwright.trace.rolling.calls import FEWEST_STEPS, Call, Kind
from opwright.trace.rolling.recorder import Likeness, Recorder
from opwright.trace.table import OPERATORS
from opwright.trace.value import to_torch

_EXPAND, _FULL = OnValues(expand), OPERATORS["full"].function
_COMMUTATIVE = (OPERATORS["add"].function, OPERATORS["mul"].function)


def is_pointwise(call: Call) -> bool:
    function = call.form.function
    return isinstance(function, Operator) and function.lowering.is_pointwise and call.form.stream is None


class FirstSteps:
    def __init__(self, tape: Sequence[Call], recorder: Recorder, likeness: Likeness) -> None:
        self.stand_ins: dict[Call, Call] = {}  # for a call on the tape, one of another form that has its value
        self._tape, self._recorder, self._likeness = tape, recorder, likeness
        self._wider: dict[Call, Call] = {}  # the same, where the value may be broadcast
        self._broadcasts: dict[Hashable, Call] = {}

    def row_like(self, like: Sequence[Call], stop: int) -> list[Call] | None:
        """Calls of these forms, from just before `stop`. Whether their operands fit is not yet known."""
        found = []
        for wanted in reversed(like):
            nearby = reversed(self._tape[max(stop - FEWEST_STEPS, 0) : stop])
            if (match := next((call for call in nearby if self._may_stand_for(call, wanted)), None)) is None:
                return None
            found.append(match)
            stop = match.position
        row = []
        for call, wanted in zip(reversed(found), like, strict=True):
            if (own := call if self._has_form_of(call, wanted) else self._widened(call, wanted)) is None:
                return None
            row.append(own)
        return row

    def _has_form_of(self, call: Call, other: Call) -> bool:
        return self._likeness.of_form(call.form) == self._likeness.of_form(other.form)

    def _is_alike(self, kind: Kind, other: Kind) -> bool:
        return self._likeness.of_kind(kind) == self._likeness.of_kind(other)

    def _may_stand_for(self, call: Call, wanted: Call) -> bool:
        is_similar = call.form.function is wanted.form.function and call.kind.dtype is wanted.kind.dtype
        return self._has_form_of(call, wanted) or (is_similar and is_pointwise(call))

    def _widened(self, call: Call, wanted: Call) -> Call | None:
        """f(a) broadcast is f(a broadcast), since f is pointwise."""
        (args, kwargs), (models, _) = call.arguments(), wanted.arguments()
        lowering = call.form.function.lowering.function  # type: ignore[attr-defined]
        commutes = lowering in _COMMUTATIVE and len(args) == 2 and not kwargs
        if len(args) != len(models):
            return None
        if commutes and isinstance(models[1], Call) and self._is_swapped(call, wanted):
            args.reverse()  # Python computes `0 + x` as `x + 0`
        for n, (given, model) in enumerate(zip(args, models, strict=True)):
            if isinstance(model, Call):
                args[n] = self._broadcast(given, model.kind, commutes and model.kind.dtype is call.kind.dtype)
        form, operands, numbers = self._recorder.taken_apart(call.form.function, args, kwargs)
        wider = Call(form, operands, numbers, wanted.kind)
        if not self._has_form_of(wider, wanted):
            return None
        wider.position, self._wider[call] = call.position, wider
        if self._is_alike(call.kind, wider.kind):
            self.stand_ins[call] = wider
        return wider

    def _is_swapped(self, call: Call, wanted: Call) -> bool:
        """Whether its one tensor is like the second of the wanted call's, rather than the first."""
        if len(call.operands) != 1 or len(wanted.operands) != 2:
            return False
        own = self._wider.get(call.operands[0], call.operands[0])
        first, second = ((own is other, self._has_form_of(own, other)) for other in wanted.operands)
        return second >= first

    def _broadcast(self, given: Any, kind: Kind, takes_numbers: bool) -> Any:
        """`given` as a tensor of this kind, if it can be."""
        if not isinstance(given, Call):
            if not takes_numbers or not isinstance(given, int | float) or kind.dtype.convert(given).item() != given:
                return given
            key: Hashable = repr(given), self._likeness.of_kind(kind)
            function, arguments = _FULL, [kind.shape, given]
        else:
            given = given if self._is_alike(given.kind, kind) else self._wider.get(given, given)
            extents = zip(reversed(given.kind.hints), reversed(kind.hints), strict=False)
            fits = len(given.kind.hints) <= len(kind.hints) and all(own in (1, other) for own, other in extents)
            if not fits or given.kind.dtype is not kind.dtype or self._is_alike(given.kind, kind):
                return given
            key, function, arguments = (given, self._likeness.of_kind(kind)), _EXPAND, [given, kind.shape]
        if key not in self._broadcasts:
            options = {} if isinstance(given, Call) else {"dtype": to_torch(kind.dtype)}
            self._broadcasts[key] = Call(*self._recorder.taken_apart(function, arguments, options), kind)
        return self._broadcasts[key]
