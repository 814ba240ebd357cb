"""Making calls without lowering them. A call's outcome is that of an earlier one of its form, where that is certain."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from opwright.ir.definitions import Definition
from opwright.ir.dtypes import DType
from opwright.ir.index import Index, Shape, index, total
from opwright.ir.node import rewrite
from opwright.trace.complex import Complex, memory_of
from opwright.trace.context import TraceContext
from opwright.trace.rolling.calls import (
    FEWEST_STEPS,
    LEAF,
    SEVERAL,
    Call,
    Draws,
    Form,
    Function,
    Item,
    Kind,
    Numbers,
    Stream,
    split,
    values_in,
    with_kinds,
    with_values,
)
from opwright.trace.rolling.domains import Outcome, domain_around, placeholders
from opwright.trace.rolling.joins import CAT, STACK, as_join
from opwright.trace.value import Value, replaced

_MISSES = 2 * FEWEST_STEPS  # a form that has met this many numbers is lowered for a whole domain of them


class Recorder:
    def __init__(self, context: TraceContext) -> None:
        self.context = context
        self.lowerings = 0  # that it has run to learn an outcome
        self._kinds: dict[tuple[Shape, DType], Kind] = {}
        self._forms: dict[Hashable, Form] = {}
        self._leaves: dict[tuple[Definition, DType], Call] = {}

    def kind(self, shape: Shape, dtype: DType) -> Kind:
        key = shape, dtype
        return self._kinds.get(key) or self._kinds.setdefault(key, Kind(*key, tuple(self.context.hints(shape))))

    def leaf(self, value: Value) -> Call:
        if (call := self._leaves.get((value.definition, value.dtype))) is None:
            call = self._leaves[value.definition, value.dtype] = Call(LEAF, (), (), self.kind(value.shape, value.dtype))
            call.value, call.position = value, -len(self._leaves)
        return call

    def form(self, function: Function, pattern: tuple[Any, ...], stream: Stream | None = None) -> Form:
        key = function, pattern, stream
        return self._forms.get(key) or self._forms.setdefault(key, Form(*key))

    def taken_apart(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Form, tuple[Call, ...], Numbers]:
        operands: list[Call] = []
        numbers: list[Any] = []
        pattern = tuple(split((args, kwargs), self.leaf, operands, numbers))
        return self.form(function, pattern), tuple(operands), tuple(numbers)

    def outcome(
        self, form: Form, operands: Sequence[Call], numbers: Numbers, check: Callable[[], Any] | None = None
    ) -> Outcome:
        """`check` is run for numbers that are new to the form."""
        if (found := form.outcomes.get(numbers)) is not None:
            return found
        if check is not None:
            check()
        for domain in form.domains:
            if domain.contains(numbers):
                domain.guard(numbers)
                return domain.outcome
        kinds, before = [operand.kind for operand in operands], next(reversed(form.outcomes), numbers)
        found = form.outcomes[numbers] = self._of_join(form, operands, numbers) or self._lowered(form, kinds, numbers)
        if (misses := len(form.outcomes)) >= _MISSES and misses.bit_count() == 1:
            # Those that have just changed, and for the loops around this one, those that ever have
            recent = [n for n, pair in enumerate(zip(before, numbers, strict=True)) if pair[0] != pair[1]]
            ever = [n for n, seen in enumerate(zip(*form.outcomes, strict=True)) if len(set(seen)) > 1]
            for varying in dict.fromkeys(map(tuple, (recent, ever))):
                if domain := domain_around(self.context, form, kinds, numbers, dict.fromkeys(varying), found):
                    domain.make_exact(numbers)
                    form.domains.insert(0, domain)
        return found

    def outcome_of(self, result: Any, operands: Sequence[Value], draws: int) -> Outcome:
        places = {id(operand): n for n, operand in enumerate(operands)}

        tensors = tuple(places.get(id(x), self.kind(x.shape, x.dtype)) for x in values_in(result))
        described, single = iter(tensors), memory_of(result)
        structure = with_values(result, lambda _: next(described))
        return Outcome(structure, tensors, draws, isinstance(single, Value) and single.is_reduction)

    def calls_for(
        self, form: Form, operands: tuple[Call, ...], numbers: Numbers, outcome: Outcome, tape: list[Call]
    ) -> list[Call]:
        """One for each tensor of the outcome. The new ones are appended to `tape`."""
        if outcome.draws:
            context = self.context
            assert context.seed is not None
            form = self.form(form.function, form.pattern, Stream(context.seed, context.steps))
            numbers = (*numbers, Draws(context.random_draws))
            context.random_draws += outcome.draws
        if type(single := memory_of(outcome.structure)) is Kind:
            tape.append(Call(form, operands, numbers, single))
            return tape[-1:]
        whole, calls = Call(form, operands, numbers, SEVERAL), []
        if not all(isinstance(tensor, int) for tensor in outcome.tensors):
            tape.append(whole)
        for n, tensor in enumerate(outcome.tensors):
            if isinstance(tensor, Kind):
                tape.append(Call(self.item(n), (whole,), (), tensor))
            calls.append(tape[-1] if isinstance(tensor, Kind) else operands[tensor])
        return calls

    def item(self, number: int) -> Form:
        return self.form(Item(number), ((list, SEVERAL), (dict, ())))

    def call(self, tape: list[Call], function: Function, *args: Any) -> Call:
        """For a function with one result."""
        form, operands, numbers = self.taken_apart(function, list(args), {})
        return self.calls_for(form, operands, numbers, self.outcome(form, operands, numbers), tape)[0]

    def _lowered(self, form: Form, kinds: Sequence[Kind], numbers: Numbers) -> Outcome:
        context = self.context
        counters = context.random_draws, context.cotangents, context.step_variables
        operands = placeholders(context, kinds)
        self.lowerings += 1
        try:
            return self.outcome_of(form.apply(context, operands, numbers), operands, context.random_draws - counters[0])
        finally:
            context.random_draws, context.cotangents, context.step_variables = counters

    def _of_join(self, form: Form, operands: Sequence[Call], numbers: Numbers) -> Outcome | None:
        """Of many tensors, only one of each kind is joined."""
        if len(operands) < FEWEST_STEPS or not (join := as_join(form.function, *form.assemble(operands, numbers))):
            return None
        counts = Counter(operand.kind for operand in operands)
        if len(counts) >= FEWEST_STEPS:
            return None
        few = (STACK if join.is_stack else CAT)(self.context, placeholders(self.context, list(counts)), join.dim)
        lengths = (index(count) if join.is_stack else kind.shape[join.dim] * count for kind, count in counts.items())
        kind = self.kind(replaced(few.shape, join.dim, self._as_size(total(lengths))), few.dtype)
        is_complex = isinstance(form.assemble(operands, numbers)[0][0][0], Complex)
        return Outcome(Complex(kind) if is_complex else kind, (kind,), 0, False)  # type: ignore[arg-type]

    def _as_size(self, length: Index) -> Index:
        """A list has a length that is a number, but it may have come from a size that the loop has fixed."""
        for size, value in self.context.fixed_sizes().items() if length.constant else ():
            if abs(value - self.context.hint(length)) <= 1:
                return self.context.canonical(index(size) + length - value)
        return self.context.canonical(length)


class Likeness:
    """Forms and kinds that were made at different times may differ only in what the trace has since learnt."""

    def __init__(self, context: TraceContext) -> None:
        self._context = context
        self._fixed = {size: index(value) for size, value in context.fixed_sizes().items()}
        self._kinds: dict[Kind, Hashable] = {SEVERAL: None}
        self._forms: dict[Form, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def of_kind(self, kind: Kind) -> Hashable:
        if kind not in self._kinds:
            shape = tuple(map(self._context.canonical, kind.shape))
            extents = rewrite(shape, given=self._fixed)
            self._kinds[kind] = tuple(extents[extent] for extent in shape), kind.dtype
        return self._kinds[kind]

    def of_form(self, form: Form) -> int:
        if (number := self._forms.get(form)) is None:
            key = form.function, with_kinds(form.pattern, self.of_kind), form.stream
            number = self._forms[form] = self._numbers.setdefault(key, len(self._numbers))
        return number
