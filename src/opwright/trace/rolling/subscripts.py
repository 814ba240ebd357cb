"""Calls that read or write a part of a tensor, under any of their names."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from opwright.ir.definitions import Scatter
from opwright.trace.complex import Form, form_of, memory_of
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.complex_numbers.operators import COMPLEX_OPERATORS
from opwright.trace.lowerings.indexing.subscripts import get_item, is_basic, with_item, written_through
from opwright.trace.lowerings.shapes.slices import select
from opwright.trace.operators import Operator
from opwright.trace.recording import OnValues
from opwright.trace.rolling.calls import Call, Function
from opwright.trace.table import OPERATORS
from opwright.trace.value import Value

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
