"""Running a body on symbolic tensors, to get a program and the conditions under which it holds."""

import gc
import itertools
import operator
import os
import threading
import traceback
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opwright.errors import TraceError
from opwright.ir.definitions import Definition, MemoryRule, Program, program
from opwright.ir.dtypes import DType
from opwright.ir.expressions import Expr, Scalar
from opwright.ir.index import Index, Size
from opwright.ir.pairwise_scans import with_recurrences_for_scans
from opwright.ir.primitives import check_gradient
from opwright.ir.sizes import Sizes, SizeValues
from opwright.torch_internals import ThreadModes, private, size_hint
from opwright.trace.body import Body
from opwright.trace.complex import PARTS, Form, held_as
from opwright.trace.context import TraceContext, Unsupported, float_guards_hold, size_symbol
from opwright.trace.dispatch import Dispatcher
from opwright.trace.diversions import Diversions
from opwright.trace.functions import Functions
from opwright.trace.guards.observer import Observer
from opwright.trace.interrupts import then_always
from opwright.trace.lowerings.elementwise.casts import contiguous, detach
from opwright.trace.lowerings.rules import cotangent_for, failing, for_each_step, with_gradients
from opwright.trace.names import Origin, place
from opwright.trace.numbers import SymbolicFloat, SymbolicNumber
from opwright.trace.recording import recorded
from opwright.trace.rolling.calls import FEWEST_STEPS
from opwright.trace.rolling.diagnosis import PATCHED, PINNED, why_unrolled
from opwright.trace.settled import replace_in_holders, settle
from opwright.trace.state import State
from opwright.trace.symbolic import COMPILED_CODE, Cell, Symbolic, stored
from opwright.trace.trees import VALUES, Structure, flatten, tensors_of, tree_map, unflatten
from opwright.trace.updates import Twins, Updates, Visibility, Writes
from opwright.trace.value import MOST_DIMENSIONS, Value, from_torch

_INTERNAL = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


@dataclass(frozen=True)
class Settings:
    """What a body's meaning depends on besides its arguments and the state that it reads."""

    device: torch.device
    default_dtype: torch.dtype
    autocast: torch.dtype | None


Kind = tuple[torch.dtype, tuple[int, ...], Form]  # with, for each dimension, 0, 1 or 2 for "more"


def kind_of(tensor: torch.Tensor) -> Kind:
    return tensor.dtype, tuple([min(size_hint(extent), 2) for extent in tensor.shape]), Form.of(tensor)


def _held_shape(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (*tensor.shape, 2) if tensor.dtype.is_complex else tuple(tensor.shape)


@dataclass(frozen=True)
class Trace:
    program: Program
    result: Structure
    extras: tuple[int | None, ...]  # the inputs after the arguments: a tensor of the state, or None for a random seed
    kinds: tuple[Kind | None, ...]
    guards: Sizes
    derived: Mapping[Size, Index]
    float_guards: dict[Expr, bool]
    absent: tuple[tuple[int, str], ...] = ()  # the attributes that inputs were asked for, and did not have
    origins: tuple[tuple[Definition, Origin], ...] = ()  # where the body made its tensors, in order
    updates: Updates | None = None  # if it writes to inputs, whose new values are then the leading outputs
    forms: tuple[Form, ...] | None = None  # of the result's tensors, if any of them or of the inputs is complex
    why_unrolled: str | None = None  # if it has a long loop that could not be rolled up

    def inputs(self, arguments: Sequence[Any], captured: Sequence[Any], seed: Any = None) -> list[Any]:
        return [*arguments, *(seed if slot is None else captured[slot] for slot in self.extras)]

    def sizes_for(self, inputs: Sequence[torch.Tensor | None], floats: Sequence[float]) -> SizeValues | None:
        """None if the trace does not hold for this call."""
        values: dict[Size, Any] = {}
        if any(hasattr(inputs[slot], name) for slot, name in self.absent):
            return None
        for slot, (tensor, kind) in enumerate(zip(inputs, self.kinds, strict=True)):
            if tensor is not None:
                if kind_of(tensor) != kind:
                    return None
                values.update((size_symbol(slot, dim), extent) for dim, extent in enumerate(_held_shape(tensor)))
        try:
            for size, formula in self.derived.items():
                values[size] = formula.evaluate(values)
            if not self.guards.hold_for(values):
                return None
        except ZeroDivisionError:  # a divisor is zero only where an earlier guard fails
            return None
        return values if self.holds_for(values, floats) else None

    def holds_for(self, values: SizeValues, floats: Sequence[float]) -> bool:
        plain = {size: int(value) for size, value in values.items()} if self.float_guards else values
        return float_guards_hold(self.float_guards, plain, list(map(size_hint, floats)))


class _Active(threading.local):
    tracer: "Tracer | None" = None


ACTIVE = _Active()
DIVERSIONS = Diversions(lambda: ACTIVE.tracer.functions if ACTIVE.tracer else None)


def trace(
    body: Body,
    structure: Structure,
    tensors: Sequence[torch.Tensor],
    floats: Sequence[float],
    state: State,
    captured: Sequence[torch.Tensor],
    settings: Settings,
) -> Trace:
    """`structure` is that of `(args, kwargs)`, and `captured` stand for the state's tensors. All are real."""
    return Tracer(floats, state, captured, settings, takes_complex=False).trace(body, structure, tensors)


def _location(error: BaseException, body: Body) -> str:
    frames = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [(code, line) for code, line in frames if not code.co_filename.startswith((*_INTERNAL, "<frozen"))]
    if not own and (code := getattr(body.function, "__code__", None)):
        own = [(code, code.co_firstlineno)]
    return place(*own[-1]) if own else ""


class Tracer:
    """Makes one trace. With an observer, the state that the body is seen to read may grow as it runs.

    Without `twins`, the body may not write to its inputs.
    """

    def __init__(
        self,
        floats: Sequence[float],
        state: State,
        captured: Sequence[torch.Tensor],
        settings: Settings,
        observer: Observer | None = None,
        twins: Twins | None = None,
        takes_complex: bool = True,
    ) -> None:
        self.captured = list(captured)
        self.kept_tensors: list[Symbolic] = []  # those that outlive the trace, and depend on its inputs
        self.has_left_anything = False
        self._context = TraceContext(
            list(map(size_hint, floats)), from_torch(settings.default_dtype), settings.device.type
        )
        self._context.takes_complex = takes_complex
        self._observer = observer
        self._watch = observer.watch if observer else None
        self._dispatcher = Dispatcher(self._context, settings.device, self._capture, self._watch)
        self._slots = {id(tensor): slot for slot, tensor in enumerate(state.tensors())}
        self._lifted: dict[int, Symbolic] = {}
        self._writes = Writes()
        self._twins = twins
        self._shown: dict[int, Symbolic] = {}  # by position among the arguments and then the state's tensors
        self._positions: dict[Definition, int] = {}
        self._argument_count = 0
        self._kinds: dict[Definition, Kind] = {}
        self._absent: dict[tuple[int, str], None] = {}
        self.functions: Functions = Functions(self._dispatcher)
        self._in_backward: set[Body] = set()

    def trace(self, body: Body, structure: Structure, tensors: Sequence[torch.Tensor]) -> Trace:
        modes, outer = ThreadModes(self._context.device_type), ACTIVE.tracer

        def work() -> Trace:
            modes.set_aside()  # the trace serves every caller, so it must not see this one's modes
            DIVERSIONS.start(self)
            found = self._run(body, structure, tensors)
            self._context.has_ended = True
            self._lifted.clear()
            self._shown.clear()
            if self._observer is not None:
                self._settle_leftovers()
            return found

        def clean_up() -> None:
            if self._watch is not None:
                self._watch.stop()
            ACTIVE.tracer = outer
            DIVERSIONS.stop(self)
            modes.restore()
            self._context.has_ended, self._context.tape = True, None
            self._settle_numbers()
            self._context.stand_ins = [each for each in self._context.stand_ins if each() is not None]

        try:
            return then_always(work, clean_up)
        except Unsupported as error:
            raise TraceError(f"{_location(error, body)}{error}") from None
        except RuntimeError as error:  # TorchScript turns whatever is raised under it into this
            if self._context.has_met_compiled_code and not isinstance(error, TraceError):
                raise TraceError(f"{_location(error, body)}{COMPILED_CODE}") from None
            raise

    def _leftovers(self, kind: type) -> list[Any]:
        alive = filter(partial(operator.is_not, None), map(operator.call, self._context.stand_ins))
        return [each for each in alive if issubclass(type(each), kind)]

    def _settle_numbers(self) -> list[Any]:
        numbers = self._leftovers(SymbolicNumber)
        for number in numbers:
            settle(number, number.example())
        return numbers

    def _settle_leftovers(self) -> None:
        """Give what the body has kept the values that it would have had in PyTorch."""
        if not self._leftovers(object):
            return
        gc.collect(1)  # some are held only by cycles of the body's closures
        self.has_left_anything = bool(self._leftovers(object))
        if numbers := self._settle_numbers():
            replace_in_holders(numbers)
        tensors = self._leftovers(Symbolic)
        self._dispatcher.tape.finish([tensor.cell.last_value for tensor in tensors])  # together, for those of a loop
        for tensor in tensors:
            if (real := tensor.evaluated()) is not None:
                tensor.turn_into(real)
            else:
                self.kept_tensors.append(tensor)

    def _run(self, body: Body, structure: Structure, tensors: Sequence[torch.Tensor]) -> Trace:
        context, tape, origins = self._context, self._dispatcher.tape, self._dispatcher.origins
        scalars = (SymbolicFloat(context, Scalar(slot)) for slot in range(len(context.floats)))
        self._argument_count = len(tensors)
        args, kwargs = unflatten(structure, iter([self._input(t, n) for n, t in enumerate(tensors)]), scalars)
        ACTIVE.tracer = self
        self._dispatcher.outermost = Tracer._run.__code__ if self._observer else None
        with self._dispatcher:
            if self._watch is not None:
                self._watch.start()
            result = self.inline(body, args, kwargs)
            if self._watch is not None:
                self._watch.stop()
        if self._observer is not None and self._observer.reaches_script:
            for extent in (extent for tensor in context.inputs for extent in tensor.shape):
                context.fix(extent)
        results: list[Symbolic] = []
        layout = flatten(tree_map(self._result, result), results, None)
        logs = self._writes.written
        is_patched = any(log.is_patched and log.count >= FEWEST_STEPS for log in logs)  # by steps that must stay apart
        values = [*(tensor.cell.read() for tensor in results), *(log.value for log in logs)]
        lowered = tape.finish(values, may_roll=not is_patched)
        obstacle = PATCHED if is_patched else PINNED if tape.is_pinned else None
        made = [(value.definition, origin) for each, origin in origins if (value := lowered(each))]
        outputs, updates = self._outputs(results)
        resolved = context.resolved([*context.inputs, *outputs, *(updates.definitions if updates else ())])
        slots = {tensor: position - len(tensors) for tensor, position in self._positions.items()}
        traced = program((resolved[tensor] for tensor in context.inputs), (resolved[output] for output in outputs))
        if body.memory_limit is not None:
            traced = traced.with_memory(MemoryRule(traced.memory.allowance, body.memory_limit, False, False))
        if context.runs_steps_in_kernels:
            traced = with_recurrences_for_scans(traced, context)
        is_complex = any(tensor.form is not Form.REAL for tensor in (*self._shown.values(), *results))
        return Trace(
            traced,
            layout,
            tuple(slots.get(tensor) for tensor in context.inputs[len(tensors) :]),
            tuple(self._kinds.get(tensor) for tensor in context.inputs),
            context,
            context.derived,
            context.float_guards,
            tuple(self._absent),
            tuple((resolved[tensor], origin) for tensor, origin in made if tensor in resolved),
            updates and updates.rewritten(resolved),
            tuple(tensor.form for tensor in results) if is_complex else None,
            why_unrolled(context, origins, tape.unrolled, obstacle),
        )

    def _outputs(self, results: list[Symbolic]) -> tuple[list[Definition], Updates | None]:
        fresh = [stored(tensor.cell.read()) for tensor in results if not tensor.cell.updates]
        if not (logs := self._writes.written):
            return fresh, None
        places, numbers = {log: n for n, log in enumerate(logs)}, itertools.count(len(logs))
        returned = [places[log] if (log := tensor.cell.updates) else next(numbers) for tensor in results]
        new = [stored(log.value if log.visibility is Visibility.RECORDED else detach(log.value)) for log in logs]
        return [*new, *fresh], self._writes.summary([stored(log.value) for log in logs], returned)

    def inline(self, body: Body, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make an op's body part of this trace, with its registered backward if it has one."""
        if body.backward is None or body in self._in_backward:  # a backward may call its own op
            return body.function(*args, **kwargs)
        dispatcher = self._dispatcher

        def each_tensor(function: Any, tree: Any) -> Any:
            with private("without_functions")():
                return tree_map(lambda x: function(dispatcher.lifted(x)) if isinstance(x, torch.Tensor) else x, tree)

        def values_of(tree: Any) -> list[Value]:
            return [tensor.cell.read() for tensor in tensors_of(each_tensor(lambda x: x, tree))]

        def argument(like: Symbolic, value: Value) -> Symbolic:
            tensor = dispatcher.symbolic(like.form.read(value), True)
            tensor._missed = like._missed
            return tensor

        bound = body.bind(*each_tensor(lambda x: argument(x, x.cell.read()), (args, kwargs)))
        cut = each_tensor(lambda x: argument(x, recorded(detach)(x.cell.read())), (bound.args, bound.kwargs))
        result = body.function(*cut[0], **cut[1])
        arguments, results = values_of([bound.args, bound.kwargs]), values_of(result)
        cotangents = list(map(cotangent_for, results))
        forms, result_forms = (
            [tensor.form for tensor in tensors_of(each_tensor(lambda x: x, tree))]
            for tree in ([bound.args, bound.kwargs], result)
        )
        given = [dispatcher.symbolic(form.read(c), True) for c, form in zip(cotangents, result_forms, strict=True)]
        self._in_backward.add(body)
        try:
            with torch.enable_grad(), self._context.tracing_backward():
                found = each_tensor(lambda x: x, body.given_gradients(given, bound))
            gradients = [None if g is None else held_as(g.read(), form) for g, form in zip(found, forms, strict=True)]
        except NotImplementedError:  # PyTorch's way to say "no gradient", which must not stop the forward pass
            gradients = [failing(check_gradient, argument) for argument in arguments]
        finally:
            self._in_backward.remove(body)
        ruled = iter(for_each_step(with_gradients(results, arguments, cotangents, gradients)))
        return each_tensor(lambda x: dispatcher.symbolic(x.form.read(next(ruled))), result)

    def _input(self, tensor: torch.Tensor, position: int) -> Symbolic:
        form, shape = Form.of(tensor) if self._context.takes_complex else Form.REAL, _held_shape(tensor)
        if len(shape) > MOST_DIMENSIONS:
            raise Unsupported(
                f"a tensor has {len(shape)} dimensions, and the limit is {MOST_DIMENSIONS}. Flatten some."
            )
        dtype: DType = from_torch(tensor.dtype if form is Form.REAL else tensor.dtype.to_real())
        definition = self._context.add_input(map(size_hint, shape), dtype)
        if form is not Form.REAL:
            self._context.same(definition.shape[-1], PARTS)
        self._kinds[definition] = kind_of(tensor)
        self._positions[definition] = position
        first = self._twins.get(position, position) if self._twins else position
        if first in self._shown:
            return self._shown[first]
        value = Value(self._context, definition, dtype)
        cell = Cell(value, True, None if self._twins is None else self._writes.new_log(definition.slot, value))
        symbolic = self._shown[first] = Symbolic.of(cell, self._dispatcher.device, form)
        symbolic._missed = partial(_note_absent, self._absent, len(self._context.inputs) - 1, weakref.ref(tensor))
        return symbolic

    def _capture(self, tensor: torch.Tensor) -> Symbolic:
        if id(tensor) not in self._slots and self._observer is not None:  # it may have been found since the start
            self._learn_tensors(self._observer.tensors())
        slot = self._slots.get(id(tensor))
        if slot is None:
            raise Unsupported(
                "this uses a tensor that is not an argument, and that no global, closure or attribute held "
                "when the call began. Pass it as an argument."
            )
        if slot not in self._lifted:
            self._lifted[slot] = self._input(self.captured[slot], self._argument_count + slot)
        return self._lifted[slot]

    def _learn_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors[len(self.captured) :]:
            self._slots.setdefault(id(tensor), len(self.captured))
            self.captured.append(tensor)

    def _result(self, item: Any) -> Any:
        if isinstance(item, SymbolicNumber):
            return item.plain()
        if not isinstance(item, (*VALUES, float, complex, torch.Tensor)):
            raise Unsupported(
                f"an op cannot return a {type(item).__name__}. It takes and returns tensors, in tuples or dicts."
            )
        item = self._dispatcher.lifted(item)
        if isinstance(item, Symbolic) and item.form is not Form.REAL and not item.cell.is_argument:
            return self._dispatcher.symbolic(item.form.read(recorded(contiguous)(item.cell.read())))  # parts together
        return item


def _note_absent(absent: dict[tuple[int, str], None], slot: int, real: weakref.ref[torch.Tensor], name: str) -> None:
    with private("without_functions")():
        if hasattr(real(), name):
            raise Unsupported(
                f"`{name}` is a Python attribute of a tensor argument, and a body sees only the tensor's values. "
                "Pass it as an argument of its own."
            )
    absent[slot, name] = None
