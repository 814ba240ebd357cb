"""For which numbers a call has the same outcome, as `x[t]` has for every `t` that is in range.

The call is lowered once with symbols for the numbers that vary. The guards that this leaves are the answer.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opwright.ir.definitions import Input
from opwright.ir.expressions import Expr, Scalar
from opwright.ir.index import Index, Size, index
from opwright.ir.node import postorder
from opwright.ir.sizes import Guards, guards_hold
from opwright.trace.context import TraceContext, Unsupported, float_guards_hold
from opwright.trace.rolling.calls import Form, Kind, Numbers, values_in
from opwright.trace.value import Value

# What lowerings raise for arguments that they do not take.
REFUSALS = (Unsupported, RuntimeError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError)

Varying = Mapping[int, int | None]  # by position among a call's numbers, the least value if that is known


@dataclass(frozen=True)
class Outcome:
    """What a call returns. Each of its tensors is new and has a `Kind`, or is the operand at a position."""

    structure: Any  # the result, with those for its tensors
    tensors: tuple[Kind | int, ...]
    draws: int
    is_reduction: bool


@dataclass(frozen=True)
class Domain:
    context: TraceContext
    outcome: Outcome
    constants: list[tuple[int, Any]]  # by position among the numbers
    ints: list[tuple[int, Size, int, int]]  # the int is the size times a sign, plus an offset. A size is at least 1.
    floats: list[int]
    guards: Guards
    float_guards: dict[Expr, bool]
    values: dict[Size, Any]

    def contains(self, numbers: Numbers) -> bool:
        for position, constant in self.constants:
            if numbers[position] != constant:
                return False
        values = self.values
        for position, size, sign, offset in self.ints:
            number: Any = numbers[position]
            number = self.context.hint(number) if type(number) is Index else number
            values[size] = (number - offset) * sign
            if values[size] < 1:
                return False
        if not guards_hold(self.guards, values):
            return False
        if not self.float_guards:
            return True
        floats: list[Any] = [numbers[position] for position in self.floats]
        if any(isinstance(number, Expr) for number in floats):
            return False
        return float_guards_hold(self.float_guards, values, [*self.context.floats, *floats])

    def make_exact(self, numbers: Numbers) -> None:
        """Have the trace guard what `contains` takes from this call's sizes."""
        asked = [*(guard for _, guard in self.guards), *self.float_guards]
        self.context.fix_all(asked)
        self.guard(numbers)

    def guard(self, numbers: Numbers) -> None:
        for position, *_ in self.ints:
            if type(number := numbers[position]) is Index:
                self.context.fix_all([number])


def placeholders(context: TraceContext, kinds: Sequence[Kind]) -> list[Value]:
    """They show a lowering all that its outcome may depend on."""
    return [Value(context, Input(-1 - n, kind.shape, kind.dtype.compute), kind.dtype) for n, kind in enumerate(kinds)]


def domain_around(
    context: TraceContext, form: Form, kinds: Sequence[Kind], numbers: Numbers, varying: Varying, outcome: Outcome
) -> Domain | None:
    """`outcome` is that for `numbers`. None if the lowering cannot take symbols for those at the `varying` places."""
    trial, symbols = context.fork(), list(numbers)
    ints, floats = [], []
    for position, least in varying.items():
        number = numbers[position]
        if isinstance(number, int | Index):
            size, value = Size(f"varying{position}"), context.hint(number)
            sign, offset = (-1, 0) if least is None and value < 0 else (1, (least or 0) - 1)
            trial.values[size], symbols[position] = (value - offset) * sign, index(size) * sign + offset
            ints.append((position, size, sign, offset))
        else:
            symbols[position] = Scalar(len(trial.floats))
            trial.floats = [*trial.floats, context.number(number) if isinstance(number, Expr) else number]
            floats.append(position)
    operands = placeholders(trial, kinds)
    try:
        results = values_in(form.apply(trial, operands, tuple(symbols)))
    except REFUSALS:
        return None
    is_alike = len(results) == len(outcome.tensors) and all(
        result is operands[like]
        if isinstance(like, int)
        else result.dtype is like.dtype and trial.same_shape(result.shape, like.shape)
        for result, like in zip(results, outcome.tensors, strict=True)
    )
    if not is_alike or len(trial.derived) > len(context.derived):
        return None
    holes = {*(size for _, size, *_ in ints), *(symbols[position] for position in floats)}
    guards = {key: answer for key, answer in trial.guards.items() if not holes.isdisjoint(postorder([key[1]]))}
    on_floats = {key: answer for key, answer in trial.float_guards.items() if not holes.isdisjoint(postorder([key]))}
    context.guards.update(trial.guards.items() - guards.items())
    context.float_guards.update(trial.float_guards.items() - on_floats.items())
    constants = [(position, number) for position, number in enumerate(numbers) if position not in varying]
    return Domain(context, outcome, constants, ints, floats, guards, on_floats, trial.values)
