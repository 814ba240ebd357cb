"""Lowering calls. The step of a loop is lowered once, with a symbol for its position."""

import enum
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from opwright.ir.index import ONE, Index, Quotient, Size, index
from opwright.ir.node import postorder, rewrite
from opwright.ir.sizes import guards_hold
from opwright.trace.complex import memory_of
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.rolling.calls import LEAF, SEVERAL, Call, Form, Item, Kind, is_fresh, values_in
from opwright.trace.rolling.extents import with_steady_extents
from opwright.trace.rolling.progressions import Formula
from opwright.trace.rolling.windows import with_time_last
from opwright.trace.steps import Values, at_step, over_time
from opwright.trace.value import Value

Known = dict[Call, Any]


class Irregular(Exception):
    """A step is not lowered in the same way at every position."""


class Origin(enum.Enum):
    CARRY = enum.auto()
    INVARIANT = enum.auto()
    SEQUENCE = enum.auto()
    INSTRUCTION = enum.auto()


class Source(NamedTuple):
    origin: Origin
    number: int


class Term(NamedTuple):
    """One of an instruction's numbers."""

    formula: Formula
    parameters: int  # how many of the loop's own numbers it takes
    follows_time: bool  # it is a function of the position in time, and otherwise of how many steps came before


class Instruction(NamedTuple):
    form: Form
    sources: tuple[Source, ...]
    terms: tuple[Term, ...]
    kind: Kind


class Step(NamedTuple):
    instructions: tuple[Instruction, ...]
    nexts: tuple[Source, ...]  # for each carry
    invariants: int
    is_reversed: bool


class Output(NamedTuple):
    source: Source
    is_stacked: bool  # otherwise it is the value after the last step


@dataclass(frozen=True)
class Loop:
    """Its arguments are the initial carries, invariants and sequences, and then the length and the parameters."""

    step: Step
    outputs: tuple[Output, ...]

    def __call__(self, context: TraceContext, tensors: Values, numbers: Sequence[Any], wanted: Collection[int]) -> Any:
        """Only the `wanted` outputs are computed, and the carries that those need."""
        step, length = self.step, index(numbers[0])
        outputs = {n: self.outputs[n] for n in sorted(wanted)}
        carried = self._carries_under(output.source for output in outputs.values())
        # The last value of anything that is not a carry already is carried too.
        lasts = [o.source for o in outputs.values() if not o.is_stacked and o.source.origin is not Origin.CARRY]
        stacked = [source for source, is_stacked in outputs.values() if is_stacked]
        kinds = [step.instructions[source.number].kind for source in lasts]
        initials = [*(tensors[n] for n in carried), *(filled(context, kind.shape, 0, kind.dtype) for kind in kinds)]
        first_sequence = len(step.nexts) + step.invariants

        def one_step(carries: Values, position: Index) -> tuple[Values, Values]:
            symbol: Any = (position + 1).atom
            context.values[symbol] = context.hint(length) // 2 + 1
            given = {Source(Origin.CARRY, n): carry for n, carry in zip(carried, carries, strict=False)}
            given |= {Source(Origin.INVARIANT, n): x for n, x in enumerate(tensors[len(step.nexts) : first_sequence])}
            given |= {Source(Origin.SEQUENCE, n): at_step(x, position) for n, x in enumerate(tensors[first_sequence:])}
            calls = self._calls(given, position, length, numbers[1:])
            roots = [calls[source] for source in (*(step.nexts[n] for n in carried), *lasts, *stacked)]
            known = lowered(context, roots, {calls[source]: value for source, value in given.items()})
            extents = (n for call, x in known.items() if call.kind is not SEVERAL for n in x.shape)
            steady = with_steady_extents([known[root] for root in roots], symbol)
            if steady is None or symbol in postorder(extents):
                raise Irregular
            results = with_time_last(context, steady, symbol, length)
            fits = all(context.same_shape(x.shape, y.shape) for x, y in zip(carries, results, strict=False))
            if not fits or not _holds_at_every_step(context, symbol, length):
                raise Irregular
            return results[: len(carries)], results[len(carries) :]

        finals, ys = over_time(context, one_step, initials, length, step.is_reversed, is_rolled=True)
        sources = [*(Source(Origin.CARRY, n) for n in carried), *lasts]
        results = {Output(source, False): final for source, final in zip(sources, finals, strict=True)}
        results |= {Output(source, True): y for source, y in zip(stacked, ys, strict=True)}
        return {n: results[output] for n, output in outputs.items()}

    def _carries_under(self, roots: Iterable[Source]) -> list[int]:
        def reads(source: Source) -> Sequence[Source]:
            if source.origin is Origin.INSTRUCTION:
                return self.step.instructions[source.number].sources
            return [self.step.nexts[source.number]] if source.origin is Origin.CARRY else []

        return sorted(source.number for source in postorder(roots, reads) if source.origin is Origin.CARRY)

    def _calls(
        self, given: dict[Source, Value], position: Index, length: Index, parameters: Sequence[Any]
    ) -> dict[Source, Call]:
        before, remaining = length - 1 - position if self.step.is_reversed else position, iter(parameters)
        calls = {source: Call(LEAF, (), (), Kind(x.shape, x.dtype, ())) for source, x in given.items()}
        for n, (form, sources, terms, kind) in enumerate(self.step.instructions):
            numbers = tuple(
                term.formula(position if term.follows_time else before, *islice(remaining, term.parameters))
                for term in terms
            )
            if all(source in calls for source in sources):  # or it reads a carry that nothing needs
                calls[Source(Origin.INSTRUCTION, n)] = Call(form, tuple(map(calls.__getitem__, sources)), numbers, kind)
        return calls


def unknown_under(roots: Iterable[Call], known: Collection[Call] = ()) -> list[Call]:
    """Operands first."""
    return postorder([c for c in roots if c not in known], lambda call: [c for c in call.operands if c not in known])


def lowered(context: TraceContext, roots: Sequence[Call], known: Known) -> Known:
    """`known`, with the value of each call under `roots`. A leaf or a placeholder keeps the one that it has."""
    order = unknown_under(roots, known)
    wanted: dict[Call, set[int]] = {}
    for call in order:
        if isinstance(call.form.function, Item):
            wanted.setdefault(call.operands[0], set()).add(call.form.function.number)
    for call in order:
        operands = [known[operand] for operand in call.operands]
        if call.value is not None and (call.form is LEAF or is_fresh(call.form)):
            known[call] = call.value
        elif isinstance(call.form.function, Loop):
            known[call] = call.form.apply(context, operands, call.numbers, wanted=wanted[call])
        else:
            known[call] = _value_of(context, call, operands)
            call.value = known[call] if is_fresh(call.form) else call.value
    return known


def _value_of(context: TraceContext, call: Call, operands: Iterable[Any]) -> Any:
    result = call.form.apply(context, operands, call.numbers)
    return values_in(result) if call.kind is SEVERAL else memory_of(result)


def _holds_at_every_step(context: TraceContext, symbol: Size, length: Index) -> bool:
    """Each guard on the position is asked again for the steps, which leaves guards that are free of it."""
    guards = {key: context.guards.pop(key) for key in list(context.guards) if symbol in postorder([key[1]])}
    on_floats = {key: context.float_guards.pop(key) for key in list(context.float_guards) if symbol in postorder([key])}

    def at_each(node: Any, is_monotonic: bool = False) -> Iterable[Any]:
        steps = (ONE, length) if is_monotonic else map(index, range(1, context.fix(length) + 1))
        return (rewrite([node], given={symbol: step})[node] for step in steps)

    outer = {variable for step in context.steps for variable in step.variables} - {symbol}
    for (is_equality, difference), answer in guards.items():
        is_linear = symbol not in postorder(difference.divided(index(symbol)))
        if not is_linear and _divides(difference, symbol) and outer.isdisjoint(postorder([difference])):
            context.fix_all(node for node in postorder([difference]) if isinstance(node, Size) and node is not symbol)
            values, guard = dict(context.values), {(is_equality, difference): answer}
            if not all(guards_hold(guard, values | {symbol: step}) for step in range(1, context.fix(length) + 1)):
                return False
            continue
        ask = context.equal if is_equality else context.at_least
        if any(ask(value, 0) != answer for value in at_each(difference, is_linear and (answer or not is_equality))):
            return False
    is_settled = all(context.holds(value) == answer for key, answer in on_floats.items() for value in at_each(key))
    return is_settled and context.forget(symbol)


def _divides(value: Index, symbol: Size) -> bool:
    """Such a guard is evaluated at each step, which is far cheaper than asking it."""
    return any(isinstance(node, Quotient) and symbol in postorder([node]) for node in postorder([value]))
