"""Calls that read or write a part of a tensor, under any of their names."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from opwright.ir.definitions import Scatter
from opwright.trace.complex import Form, memory_of
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.indexing.subscripts import get_item, is_basic, with_item, written_through
from opwright.trace.lowerings.shapes.slices import select
from opwright.trace.operators import Operator
from opwright.trace.recording import OnValues
from opwright.trace.rolling.calls import Call, Function
from opwright.trace.value import Value

GET_ITEM, WITH_ITEM = OnValues(get_item), OnValues(with_item)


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
    return function.lowering.function if isinstance(function, Operator) else getattr(function, "function", None)


def is_subscript(call: Call) -> bool:
    return _lowering(call.form.function) in (get_item, with_item, select)


def is_write(function: Function) -> bool:
    return _lowering(function) in ((get_item, select) if isinstance(function, ThroughView) else (with_item,))


def as_subscript(call: Call) -> Subscript | None:
    if not is_subscript(call):
        return None
    (args, kwargs), lowering, value = call.arguments(), _lowering(call.form.function), None
    if isinstance(call.form.function, ThroughView):
        value = args.pop(0)
    elif lowering is with_item:
        value = args.pop()
    if kwargs or len(args) != 2 + (lowering is select):
        return None
    if lowering is select:
        return Subscript(args[0], (*[slice(None)] * (args[1] % len(args[0].kind.shape)), args[2]), value)
    key = args[1] if isinstance(args[1], tuple) else (args[1],)
    return Subscript(args[0], key, value) if is_basic(key) and not any(isinstance(k, Call) for k in key) else None
