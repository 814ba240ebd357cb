"""Calls that read or write a part of a tensor, under any of their names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opwright.ir.definitions import Scatter
from opwright.ir.index import Index
from opwright.trace.complex import Form, form_of, memory_of
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.complex_numbers.operators import COMPLEX_OPERATORS
from opwright.trace.lowerings.indexing.subscripts import get_item, is_basic, with_item, written_through
from opwright.trace.lowerings.shapes.slices import select
from opwright.trace.operators import Operator
from opwright.trace.recording import OnValues
from opwright.trace.rolling.calls import Call, Function, Length
from opwright.trace.table import OPERATORS
from opwright.trace.value import Value, replaced

GET_ITEM, WITH_ITEM = OnValues(get_item), OnValues(with_item)
_REAL: dict[Any, Any] = {
    COMPLEX_OPERATORS[name].function: OPERATORS[name].function for name in ("__getitem__", "__setitem__", "select")
}


@dataclass(frozen=True)
class ThroughView:
    """A tensor after a write to one of its views. It takes the view's new value, and then the view's own arguments."""

    view: Function
    form: Form  # of the tensor
    position: int | None  # among the view's results, if it has several
    patch: Scatter | None = None

    def __call__(self, context: TraceContext, new: Value, whole: Value, *args: Any, **kwargs: Any) -> Value:
        def view(x: Value) -> Value:
            result = self.view(context, self.form.read(x), *args, **kwargs)
            return memory_of(result if self.position is None else result[self.position])

        return written_through(whole, view, new, self.patch)


class Subscript(NamedTuple):
    tensor: Call
    key: tuple[Any, ...]  # of ints, slices, None and an ellipsis
    value: Any  # that is written, or None


def _lowering(function: Function) -> Any:
    function = function.view if isinstance(function, ThroughView) else function
    lowering = function.lowering.function if isinstance(function, Operator) else getattr(function, "function", None)
    return _REAL.get(lowering, lowering)


def is_subscript(call: Call) -> bool:
    return _lowering(call.form.function) in (get_item, with_item, select)


def is_write(function: Function) -> bool:
    return _lowering(function) in ((get_item, select) if isinstance(function, ThroughView) else (with_item,))


def as_subscript(call: Call) -> Subscript | None:
    """That of a complex tensor is one of the real tensor that holds it."""
    if not is_subscript(call):
        return None
    (args, kwargs), function, value = call.arguments(), call.form.function, None
    lowering, form = _lowering(function), form_of(args[0])
    if isinstance(function, ThroughView):
        value, form = args.pop(0), function.form
    elif lowering is with_item and form_of(value := args.pop()) is not form:
        return None
    if kwargs or len(args) != 2 + (lowering is select):
        return None
    tensor: Any = memory_of(args[0])
    parts = [slice(None)] * (form is not Form.REAL)
    if lowering is select:
        key = (*[slice(None)] * (args[1] % (len(tensor.kind.shape) - len(parts))), args[2])
    else:
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
    if not is_basic(key) or any(isinstance(item, Call) for item in key):
        return None
    return Subscript(tensor, (*key, *parts), memory_of(value))  # type: ignore[arg-type]


def spelled_out(key: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """With an item for each dimension, besides the Nones."""
    missing = [slice(None)] * (rank - sum(item is not None and item is not ... for item in key))
    return replaced(key, key.index(...), *missing) if ... in key else (*key, *missing)


def from_the_start(context: TraceContext, column: Sequence[Call]) -> Sequence[Call]:
    """Calls of one form, with the same values. An index that changes sign, as `t % n - 1` does, is never negative."""
    model = column[-1]
    for n in range(len(model.numbers)) if is_subscript(model) else ():
        numbers: list[Any] = [call.numbers[n] for call in column]
        if not isinstance(numbers[0], int | Index) or len({context.hint(number) < 0 for number in numbers}) == 1:
            continue
        marker = Length(context.hint(numbers[-1]))
        found = as_subscript(Call(model.form, model.operands, replaced(model.numbers, n, marker), model.kind))
        if found is None or not any(item is marker for item in found.key):
            continue
        # The dimension that `select` takes is one of its numbers.
        if _lowering(model.form.function) is select and len({call.numbers[0] for call in column}) > 1:
            continue
        shape = found.tensor.kind.shape
        items = [item for item in spelled_out(found.key, len(shape)) if item is not None]
        extent = context.fix(next(extent for extent, item in zip(shape, items, strict=True) if item is marker))
        context.fix_all(number for number in numbers if isinstance(number, Index))
        column = [
            Call(call.form, call.operands, replaced(call.numbers, n, context.hint(number) % extent), call.kind)
            for call, number in zip(column, numbers, strict=True)
        ]
    return column
