"""How a view is taken, so that it can be taken again of an updated tensor, or written through."""

from dataclasses import dataclass
from typing import Any

from opwright.ir.definitions import Scatter
from opwright.trace.complex import Form, memory_of
from opwright.trace.lowerings.indexing.scatters import patch_of
from opwright.trace.rolling.calls import Function
from opwright.trace.rolling.subscripts import ThroughView
from opwright.trace.rolling.tape import Tape
from opwright.trace.value import Value


@dataclass(eq=False, slots=True)
class View:
    tape: Tape
    function: Function
    form: Form  # of the tensor that it is a view of
    args: list[Any]  # after the tensor
    kwargs: dict[str, Any]
    position: int | None  # among the function's results, if it has several

    def __call__(self, whole: Value) -> Value:
        result = self.tape.record(self.function, [self.form.read(whole), *self.args], self.kwargs)
        return memory_of(result if self.position is None else result[self.position])

    def written(self, whole: Value, new: Value) -> Value:
        """`whole`, with `new` in the elements that this shows."""
        return self.tape.record(
            ThroughView(self.function, self.form, self.position), [new, whole, *self.args], self.kwargs
        )

    def patch(self, whole: Value, new: Value, inner: Scatter | None) -> Scatter | None:
        """What turns `whole` into that. `inner` is what turns the view into `new`, if that is known."""
        write = ThroughView(self.function, self.form, self.position, inner)
        return patch_of(write(whole.context, new, whole, *self.args, **self.kwargs), whole)
