"""What a body sees in place of a tensor. In-place updates become new values, which the tensor's views see too."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from opwright.errors import TraceError
from opwright.ir.definitions import Cotangent, Definition, Input, Scatter, defined, program
from opwright.ir.interpreter import interpret
from opwright.ir.node import postorder
from opwright.ir.primitives import cast, with_gradient_of
from opwright.torch_internals import private
from opwright.trace.complex import Complex, Form, complex_dtype
from opwright.trace.context import OpenStep, Unsupported
from opwright.trace.lowerings.elementwise.casts import detach
from opwright.trace.recording import recorded
from opwright.trace.rolling.views import View
from opwright.trace.trees import tree_map
from opwright.trace.updates import Visibility, WriteLog
from opwright.trace.value import Value, elementwise, to_torch

_AMBIGUOUS = (
    "an in-place update passes through reshape, flatten, contiguous or the like, where it may or may not be "
    "seen by the other side. Use .view() to share memory, or .clone() not to."
)
_READ_ONLY = (
    "this writes to an argument of a function that must leave its arguments alone, as one with a gradient of its own "
    "must. Write `x = x + 1` for `x += 1`, or update a `.clone()`."
)
_RESHAPES = (
    "an op can change the values of an argument or a captured tensor, but not its shape or its strides. "
    "Write `x = x.unsqueeze(0)` for `x.unsqueeze_(0)`."
)
COMPILED_CODE = (
    "this passes a tensor to TorchScript or to other compiled code, which an op cannot see into. "
    "Call the plain Python function, without torch.jit.script: the op fuses it."
)
_OUTLIVES_STEP = (
    "this tensor was made by the step of a scan, which runs only once, to be compiled. Return it from the step as a y."
)
_NOT_THE_STEPS = (
    "the step of a scan can update in place only the tensors that it makes, and not its carry, its input or what it "
    "closes over. Write `h = h + x` for `h += x`, or update a `.clone()`, and return that as a carry."
)


@dataclass(eq=False)
class _Memory:
    is_argument: bool = False
    log: WriteLog | None = None  # of an argument that may be written
    version: int = 0
    is_unknown: bool = False  # it may have been written through a tensor that is only sometimes its view
    steps: tuple[OpenStep, ...] | None = ()  # that it was made in, and may be written in; None for a step's argument


class Cell:
    """The current value of one tensor."""

    def __init__(self, value: Value, is_argument: bool = False, log: WriteLog | None = None) -> None:
        self._value = value
        self._memory = _Memory(is_argument, log)
        self._seen = 0
        self._steps = value.context.steps
        self._memory.steps = () if is_argument else self._steps
        self._parent: Cell | None = None
        self._view: Callable[[Value], Value] | None = None  # None with a parent: it is a view for some strides only
        self._shows = Visibility.RECORDED  # to the parent, of a write; less if this is the parent, detached

    def child(self, value: Value, view: View | None, shows: Visibility = Visibility.RECORDED) -> "Cell":
        cell = Cell(value)
        cell._shows = shows
        cell._memory, cell._seen, cell._parent, cell._view = self._memory, self._memory.version, self, view
        return cell

    @staticmethod
    def given_to_step(value: Value) -> "Cell":
        cell = Cell(value)
        cell._memory.steps = None
        return cell

    def check_step_may_write(self) -> None:
        """The next step would see such an update in a plain loop, and would not here."""
        if self._memory.steps != self._value.context.steps:
            raise Unsupported(_NOT_THE_STEPS)

    def outlives_step(self) -> bool:
        """Whether its step has ended, and it was not the same at every step, as a cached constant is."""
        if ended := [step for step in self._steps if step not in self._value.context.steps]:
            nodes = postorder([self._value.definition])
            if not all(step.variables.isdisjoint(nodes) for step in ended):
                return True
            self._steps = self._steps[: -len(ended)]
        return False

    @property
    def is_argument(self) -> bool:
        """Whether this is an argument itself, and not merely a view of one."""
        return self._memory.is_argument and self._parent is None

    @property
    def shares_argument(self) -> bool:
        return self._memory.is_argument

    @property
    def updates(self) -> WriteLog | None:
        """The writes to it, if it is an argument itself and there are any."""
        return self._memory.log if self.is_argument and self._memory.version else None

    @property
    def keeps_patches(self) -> bool:
        """Whether it matters which elements a write changes."""
        return self._memory.log is not None and self._memory.log.is_patched

    def is_data_of(self, other: "Cell") -> bool:
        return self._parent is other and self._shows is Visibility.UNSEEN

    @property
    def last_value(self) -> Value:
        """As it was when last read or written. Unlike `read`, this can neither fail nor add a guard."""
        return self._value

    def read(self) -> Value:
        if self._steps and self.outlives_step():
            raise Unsupported(_OUTLIVES_STEP)
        if self._memory.is_unknown:
            raise Unsupported(_AMBIGUOUS)
        cell, stale = self, []
        while cell._seen != cell._memory.version and cell._parent is not None:
            if cell._view is None or cell._parent._memory.is_unknown:
                raise Unsupported(_AMBIGUOUS)
            stale.append((cell, cell._view))
            cell = cell._parent
        value = cell._value
        for cell, view in reversed(stale):
            value = cell._value = view(value)
            cell._seen = cell._memory.version
        return value

    def restate(self, value: Value) -> None:
        """Hold another form of the value that was just read. This is no write."""
        self._value = value

    def write(self, value: Value, patch: Scatter | None = None, visibility: Visibility = Visibility.RECORDED) -> None:
        """`patch` is what turns the present value into `value`, if that is known."""
        if self._memory.is_argument and self._memory.log is None:
            raise Unsupported(_READ_ONLY)
        self.check_step_may_write()
        base, old, written = self, self.read(), []
        while True:
            value = value if visibility is Visibility.RECORDED else _with_history(old, value)
            written.append((base, value))
            if base._parent is None or base._view is None:
                break
            old = base._parent.read()
            if base._shows is Visibility.RECORDED and isinstance(base._view, View):
                patch = base._view.patch(old, value, patch) if self.keeps_patches else None
                value = base._view.written(old, value)
            else:  # a detached tensor has a history of its own
                base._view, visibility = partial(_with_history, value), min(visibility, base._shows)
            base = base._parent
        if base._parent is None:
            base._memory.version += 1
            if (log := base._memory.log) is not None:  # its views take their values from it again
                written = [(base, log.note(value, patch, visibility))]
        elif base._memory.is_argument:
            raise Unsupported(_AMBIGUOUS)
        else:
            base._memory.is_unknown = True
            base._memory, base._parent = _Memory(steps=base._memory.steps), None
        for cell, value in written:
            cell._value, cell._memory, cell._seen = value, base._memory, base._memory.version


def _part(name: str) -> property:
    """PyTorch's own setter, as in `z.real += x`, copies without telling any `__torch_function__`."""
    get = getattr(torch.Tensor, name).__get__
    return property(get, lambda tensor, value: get(tensor).__setitem__(..., value))


class Symbolic(torch.Tensor):
    """It has a dtype, a device and an example's shape, and no data. The tracer intercepts everything done to it."""

    cell: Cell  # of a complex tensor, it holds the real view
    form = Form.REAL
    _missed: Callable[[str], None] | None = None  # told of each attribute that an input is asked for, and lacks

    real, imag = _part("real"), _part("imag")

    @staticmethod
    def of(cell: Cell, device: torch.device, form: Form = Form.REAL) -> "Symbolic":
        value = cell.read()
        shape, dtype = value.hints, to_torch(value.dtype)
        if form is not Form.REAL:
            shape, dtype = shape[:-1], complex_dtype(value.dtype)
        tensor = private("wrapper_subclass")(Symbolic, shape, dtype=dtype, device=device)
        tensor.cell, tensor.form = cell, form
        value.context.stand_ins.append(weakref.ref(tensor))
        return tensor

    def read(self) -> Value | Complex:
        return self.form.read(self.cell.read())

    def __getattr__(self, name: str) -> Any:
        asker = str(sys._getframe(1).f_globals.get("__name__"))
        if self._missed and not name.startswith("__") and not asker.startswith(("torch.", "opwright.")):
            self._missed(name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def final_definition(self) -> Definition | None:
        """What it came to, once its trace has ended. None if it shares an argument's memory or is a gradient."""
        try:
            value = self.cell.read()
        except Unsupported:
            return None
        if self.cell.shares_argument or not value.context.has_ended:
            return None
        whole = stored(value)
        whole = value.context.resolved([whole])[whole]
        return None if any(isinstance(node, Cotangent) for node in program((), [whole]).definitions) else whole

    def evaluated(self) -> torch.Tensor | None:
        """Its value, if its trace has ended and no tensor went into it, as for a mask or a table of sines."""
        if (definition := self.final_definition()) is None:
            return None
        alone, value = program((), [definition]), self.cell.read()
        if any(isinstance(each, Input) for each in alone.definitions):
            return None
        with np.errstate(all="ignore"):
            (array,) = interpret(alone, (), value.context.values, value.context.floats)
        with private("without_functions")():
            return self.copied_from(torch.from_numpy(np.array(array, order="C")).to(self.device, to_torch(value.dtype)))

    def copied_from(self, memory: torch.Tensor) -> torch.Tensor:
        """A new tensor of this one's form, from the value of its definition."""
        return self.form.viewed(memory.contiguous() if self.form is not Form.REAL else memory).clone()

    def turn_into(self, real: torch.Tensor) -> None:
        """Become an ordinary tensor, in every place that holds this one."""
        with private("without_functions")():
            private("swap_tensors")(self, real)
            self.__class__ = torch.Tensor  # type: ignore[assignment]
            del self.cell, self.form

    def become(self, cell: Cell) -> "Symbolic":
        """Change shape in place, as `unsqueeze_` does. Views taken before keep the old cell."""
        if self.cell.is_argument:
            raise Unsupported(_RESHAPES)
        self.cell.check_step_may_write()
        self.cell = cell
        return self

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        value = self.read()
        dtype = complex_dtype(value.memory.dtype) if isinstance(value, Complex) else value.dtype
        return f"<symbolic {str(dtype).removeprefix('torch.')} tensor of shape {value.context.hints(value.shape)}>"

    def __format__(self, specification: str) -> str:
        return repr(self)

    @classmethod
    def __torch_dispatch__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map(_outside, (tuple(args), kwargs or {}))
        return func(*args, **kwargs)


@recorded
def _with_history(old: Value, new: Value) -> Value:
    return elementwise(with_gradient_of, detach(new), old) if old.dtype.is_float else new


def stored(value: Value) -> Definition:
    return defined(value.definition.shape, cast(value.definition.element, value.dtype))


def _outside(item: Any) -> Any:
    if not isinstance(item, Symbolic):
        return item
    if not (context := item.cell.read().context).has_ended:
        context.has_met_compiled_code = True
        raise Unsupported(COMPILED_CODE)
    if (real := item.evaluated()) is None:  # a trace that failed leaves its constants symbolic
        raise TraceError("a tensor from inside an op's body was used outside it. Return it from the op instead.")
    return real
