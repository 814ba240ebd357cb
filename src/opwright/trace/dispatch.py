"""Catching each call that a body makes to PyTorch, and answering it from the operator table."""

import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from opwright.ir.index import ZERO
from opwright.torch_internals import private, redispatch
from opwright.trace import foreach, lowerings  # noqa: F401  (fills the table)
from opwright.trace.autocast import cast_for
from opwright.trace.complex import Complex, Form, complex_dtype, form_of, held_as, memory_of
from opwright.trace.composites import COMPOSITES
from opwright.trace.context import TraceContext, Unsupported
from opwright.trace.guards.watch import Watch
from opwright.trace.lowerings.complex_numbers.operators import complex_lowering, is_complex_call
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.casts import detach, labelled
from opwright.trace.lowerings.indexing.scatters import patch_of
from opwright.trace.lowerings.indexing.subscripts import is_basic
from opwright.trace.names import Origin, stack_from
from opwright.trace.numbers import SymbolicNumber, wrap
from opwright.trace.operators import Operator
from opwright.trace.overloads import in_schema_order, own_lowering, with_tensors_for_numbers
from opwright.trace.recording import recorded
from opwright.trace.rolling.pieces import CUTS, cuts_of
from opwright.trace.rolling.tape import Tape
from opwright.trace.rolling.views import View
from opwright.trace.settled import Settled
from opwright.trace.symbolic import COMPILED_CODE, Cell, Symbolic
from opwright.trace.table import OPERATORS, Aliasing, Lowering, WithStatistics
from opwright.trace.torch_internals import Overload
from opwright.trace.trees import PACKED, tensors_of, tree_map
from opwright.trace.updates import Visibility
from opwright.trace.value import Value, normalise_dim, to_torch

# Facts that are part of a trace's key, which the symbolic tensor can answer itself.
_STATIC = frozenset(
    "dtype device layout is_floating_point is_complex is_signed element_size itemsize is_cpu "
    "is_cuda is_meta is_mps is_xpu is_sparse is_nested is_quantized is_mkldnn result_type promote_types can_cast "
    "_set_grad_enabled __hash__ __dir__".split()
)
_BRANCHES = "this branches on a tensor's values, which are not known while compiling. Use torch.where(condition, a, b)."
_READS = "this turns a tensor's values, which are not known while compiling, into Python's. Keep them in a tensor."
_DATA_SHAPED = "has a shape that depends on data. Use torch.where and a mask, or call it outside the op."
_REFUSED = {
    **dict.fromkeys("__bool__ is_nonzero __contains__ equal allclose".split(), _BRANCHES),
    "_pack_padded_sequence": PACKED,
    "_is_all_true": "this checks a tensor's values in Python. Give a distribution validate_args=False.",
    **dict.fromkeys("item tolist numpy __array__ __float__ __int__ __index__ __complex__".split(), _READS),
    **{name: f"`{name}` {_DATA_SHAPED}" for name in "nonzero argwhere masked_select unique".split()},
    **dict.fromkeys(
        "backward grad_fn requires_grad requires_grad_ register_hook retain_grad".split(),
        "autograd cannot be used inside an op, whose gradient is derived. Use .detach() or register_backward.",
    ),
    "grad": "a body cannot read a tensor's `grad`. Pass the gradients as arguments.",
    **dict.fromkeys(
        "stride storage_offset data_ptr untyped_storage as_strided".split(),
        "one body serves every memory layout, so it cannot ask about or set one. Use views such as unfold.",
    ),
}
_AUGMENTED = {"__iand__": "bitwise_and", "__ior__": "bitwise_or", "__ixor__": "bitwise_xor"}
_AUGMENTED |= {"__ilshift__": "__lshift__", "__irshift__": "__rshift__", "__setitem__": "__setitem__"}
_AUGMENTED |= {"__ifloordiv__": "floor_divide", "__imod__": "remainder", "__idiv__": "div"}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "axis0": "dim0", "axis1": "dim1"}
_DETACHED = {"detach": Visibility.COUNTED, "data": Visibility.UNSEEN}
_RANKS = ("ndim", "dim", "ndimension")
_MEASURES: tuple[str, ...] = (*_RANKS, "shape", "size", "sym_size", "numel", "sym_numel", "nelement", "__len__")
_MEASURES += ("is_contiguous", "is_conj")
_NEVER_PLAIN = ("where", "type", *CUTS)  # what they mean depends on their arguments
_PLAIN = frozenset((int, float, bool, type(None), type(...)))
_SCRIPTED = (torch.jit.ScriptFunction, torch.ScriptMethod)
_TENSORS = (Symbolic, tuple, list)


class _Spelling(NamedTuple):
    name: str
    base: str  # the name of the form that is not in place
    in_place: bool
    lowering: Lowering


class Dispatcher(TorchFunctionMode):
    """`capture` gives the symbolic tensor for a real one that the body has reached."""

    def __init__(
        self,
        context: TraceContext,
        device: torch.device,
        capture: Callable[[Any], Symbolic],
        watch: Watch | None = None,
    ) -> None:
        super().__init__()
        self.context = context
        self.device = device
        self._capture = capture
        self._watch = watch
        self.tape = context.tape = Tape(context, is_kept=watch is not None)  # only the body of an op is watched
        self._spellings: dict[Any, _Spelling] = {}  # of the functions that have gone straight to a real lowering
        self._operators: dict[Any, Operator] = {}
        self._trained: Sequence[Symbolic] | None = None  # inside an autograd function, its arguments with gradients
        self._depth = 0  # of the calls of PyTorch's Python functions, whose own variables mean nothing to the user
        self.origins: list[tuple[Value, Origin]] = []
        self.outermost: types.CodeType | None = None  # the code that runs the body, if `origins` are wanted

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if private("function_modes")():  # after an interrupt, PyTorch may not have put this mode back
            super().__exit__(kind, error, traceback)

    def symbolic(self, value: Value | Complex, is_argument: bool = False) -> Symbolic:
        return Symbolic.of(Cell(memory_of(value), is_argument), self.device, form_of(value))

    @contextmanager
    def requiring_gradients(self, tensors: Sequence[Symbolic]) -> Iterator[None]:
        """Inside, `requires_grad` may be read. It is true of these tensors alone."""
        outer, self._trained = self._trained, tensors
        try:
            yield
        finally:
            self._trained = outer

    def lifted(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item if isinstance(item, Symbolic) else self._capture(item)
        return item.value if isinstance(item, Settled) else item

    def __torch_function__(self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if self._watch is not None:
            self._watch.pause()
        self._depth += 1
        try:
            result = self._answer(func, kinds, args, kwargs)
            if self._depth == 1 and self.outermost and isinstance(result, _TENSORS):
                self._note_origins(func.__name__, result, stack_from(sys._getframe(1), self.outermost))
            if isinstance(result, Symbolic) and result.cell.updates:
                # `self.total += 1` assigns this, and must not put a stand-in where a real tensor was.
                return next((given for given in tensors_of((args, kwargs)) if self.lifted(given) is result), result)
            return result
        finally:
            self._depth -= 1
            if self._watch is not None:
                self._watch.resume()

    def _note_origins(self, operator: str, result: Any, stack: Any) -> None:
        for position, tensor in [(None, result)] if isinstance(result, Symbolic) else enumerate(result):
            if isinstance(tensor, Symbolic):
                self.origins.append((tensor.cell.last_value, Origin(operator, position, stack)))

    def _answer(self, func: Any, kinds: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if isinstance(func, _SCRIPTED):
            raise Unsupported(COMPILED_CODE)
        if not kwargs and (spelling := self._spellings.get(func)) and (values := self._plain(args)) is not None:
            check = partial(_judge, func, args, {}, None) if spelling.lowering.is_pointwise else None
            return self._call(spelling, args, {}, values, {}, None, check)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__.partition(".")[0]
        if func.__name__ == "__set__" and self._is_own_data(func.__self__.__name__, *args):
            return None
        if func.__name__ == "__set__":
            raise Unsupported(f"a tensor's `{func.__self__.__name__}` cannot be set inside an op. Set it outside.")
        args, kwargs = tree_map(self.lifted, (tuple(args), kwargs or {}))
        if name == "requires_grad" and self._trained is not None:
            return any(tensor is args[0] for tensor in self._trained)
        if name in _REFUSED and name not in OPERATORS:
            raise Unsupported(_REFUSED[name])
        if name in _STATIC or (name == "type" and len(args) + len(kwargs) == 1):
            with private("without_subclass_functions")():
                return func(*args, **kwargs)
        if name in _MEASURES:
            return self._measure(name, args[0].read(), *args[1:], **kwargs)
        if name.startswith(foreach.PREFIX):
            with self:
                return foreach.for_each(name, args, kwargs)
        # Functions written in Python call the operators in the table. `Tensor.unflatten` reports itself as its callee.
        # `einsum` would ask opt_einsum, if that is installed, for an order that holds for these sizes alone.
        if isinstance(func, types.FunctionType) and name != "unflatten" and func is not torch.einsum:
            if self._watch is not None:
                self._watch.resume()
            with self:
                return redispatch(func, kinds, args, kwargs)
        if name in COMPOSITES:
            with self:
                return COMPOSITES[name](*args, **kwargs)
        return self._operate(func, name.removeprefix("special_"), list(args), kwargs)

    def _is_own_data(self, attribute: str, tensor: Any, value: Any = None) -> bool:
        """`x.data += y` ends by assigning the `data` that it has updated."""
        if attribute != "data":
            return False
        if not isinstance(value, Symbolic) or not value.cell.is_data_of(self.lifted(tensor).cell):
            raise Unsupported("a tensor's `data` cannot be set inside an op. Write `x.data.copy_(y)` for `x.data = y`.")
        return True

    def _measure(self, name: str, x: Value | Complex, dim: int | None = None, **options: Any) -> Any:
        if name == "is_contiguous":
            return True
        if name == "is_conj":
            return form_of(x) is Form.CONJUGATE
        if name in _RANKS:
            return x.ndim
        if name in ("numel", "sym_numel", "nelement"):
            return wrap(self.context, x.numel)
        if name == "__len__" or dim is not None:
            if not x.ndim:
                raise (IndexError if dim is not None else TypeError)("a 0-d tensor has no dimensions, and no len()")
            if name == "__len__":
                self.tape.note_length(self.context.hint(x.shape[0]))
            return wrap(self.context, x.shape[normalise_dim(dim or 0, x.ndim)])
        return torch.Size([wrap(self.context, extent) for extent in x.shape])

    def _operate(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        base = _AUGMENTED.get(name, name[:-1] if in_place else name)
        is_overload = isinstance(func, Overload)
        lowering = (own_lowering(func) if is_overload else None) or OPERATORS.get(name) or OPERATORS.get(base)
        if is_complex := self.context.takes_complex and is_complex_call(base, (args, {**kwargs, "out": None})):
            lowering = complex_lowering(base)
        if lowering is None:
            raise Unsupported(
                f"`{name}` is not supported inside an op. Write it with supported operators, or call it outside the op."
            )
        target = kwargs.pop("out", None)
        check = partial(_judge, func, args, dict(kwargs), target) if lowering.is_pointwise else None
        if is_overload:
            args, kwargs = in_schema_order(func, lowering, args, kwargs)
        else:
            args, kwargs = _normalised(func, name, args, kwargs)
        values, options = tree_map(self._unwrapped, (args, kwargs))
        if target is None and (cuts := cuts_of(name, values, options)):
            return tuple(self._operate(None, "narrow" if cut[2:] else "select", [args[0], *cut], {}) for cut in cuts)
        spelling = _Spelling(name, base, in_place, lowering)
        if func is not None and not (is_overload or is_complex or name in _NEVER_PLAIN):
            self._spellings[func] = spelling
        return self._call(spelling, args, kwargs, values, options, target, check)

    def _plain(self, items: Sequence[Any]) -> list[Any] | None:
        """The arguments as a lowering takes them, if all are of the commonest kinds. A long loop has little else."""
        values = []
        for item in items:
            kind = type(item)
            if kind is Symbolic and item.form is Form.REAL and (value := item.cell.read()).context is self.context:
                values.append(value)
            elif kind in _PLAIN or (kind is slice and {type(item.start), type(item.stop), type(item.step)} <= _PLAIN):
                values.append(item)
            elif (kind is tuple or kind is list) and (inner := self._plain(item)) is not None:
                values.append(kind(inner))
            else:
                return None
        return values

    def _call(
        self,
        spelling: _Spelling,
        args: Sequence[Any],
        named: dict[str, Any],
        values: list[Any],
        options: dict[str, Any],
        target: Any,
        check: Callable[[], None] | None,
    ) -> Any:
        name, base, in_place, lowering = spelling
        operator = self._operator(name, lowering)
        result = self.tape.record(operator, values, options, check)
        if isinstance(result, WithStatistics):
            tensors = {id(tensor.cell.read()): tensor for tensor in tensors_of((args, named))}
            for old, new in result.updates:
                tensors[id(old)].cell.write(new, visibility=Visibility.UNSEEN)
            result = result.result

        changes_view = in_place and lowering.aliasing in (Aliasing.VIEW, Aliasing.MAYBE)
        if target is not None and isinstance(target, Sequence):
            return tuple(map(self._write_out, target, result.values() if isinstance(result, dict) else result))
        if target is not None:
            return self._write_out(target, result)
        if in_place and not changes_view:
            return self._write(args[0], result)
        aliasing = Aliasing.VIEW if name == "__getitem__" and is_basic(values[1]) else lowering.aliasing
        if aliasing is Aliasing.SELF and values and _is_same(result, values[0]):
            return args[0]
        if not torch.is_grad_enabled():
            result = tree_map(lambda value: value and self._without_gradient(value), result)
        operands = tensors_of(args) if aliasing is Aliasing.EACH else []

        def wrapped(made: Value | Complex, position: int | None = None) -> Symbolic:
            value, form = memory_of(made), form_of(made)
            if aliasing in (Aliasing.VIEW, Aliasing.MAYBE):
                view = View(self.tape, operator, form_of(values[0]), values[1:], options, position)
                shows = _DETACHED.get(base, Visibility.RECORDED)
                cell = args[0].cell.child(value, view if aliasing is Aliasing.VIEW else None, shows)
                return Symbolic.of(cell, self.device, form)
            if aliasing is Aliasing.EACH and (position is not None or (len(operands) == 1 and not value.is_reduction)):
                return Symbolic.of(operands[position or 0].cell.child(value, None), self.device, form)
            return self.symbolic(made)

        if changes_view:
            return args[0].become(wrapped(result).cell)
        if isinstance(result, dict):
            return getattr(torch.return_types, base)(list(map(wrapped, result.values())))
        if isinstance(result, (Value, Complex)):
            return wrapped(result)
        return tuple(value and wrapped(value, position) for position, value in enumerate(result))

    def _operator(self, name: str, lowering: Lowering) -> Operator:
        """One for all the spellings of a lowering, so that `x += y` repeats `x + y`."""
        key = lowering.function, cast_for(self.context.device_type, name, lowering)
        return self._operators.get(key) or self._operators.setdefault(key, Operator(name, lowering, key[1]))

    def _unwrapped(self, item: Any) -> Any:
        if isinstance(item, Symbolic):
            value = item.read()
            if value.context is not self.context:
                raise Unsupported(
                    "this tensor was kept from an earlier run of an op's body. Pass real tensors instead."
                )
            return value
        if isinstance(item, SymbolicNumber):
            return item.symbol
        return item.item() if isinstance(item, np.generic) else item

    def _without_gradient(self, value: Any) -> Any:
        if not private("forward_grad_enabled")() and not torch.is_inference_mode_enabled():
            raise Unsupported(
                "this autograd function is not applied through torch.autograd.Function.apply, so its backward cannot "
                "be compiled. Make its forward an op, and give that op the backward with register_backward."
            )
        return recorded(_detached)(value)

    def _write_out(self, target: Symbolic, made: Value | Complex) -> Symbolic:
        old, result = target.cell.read(), held_as(made, target.form)
        if old.numel is ZERO and not self.context.same_shape(old.shape, result.shape):  # `out=` resizes an empty tensor
            target.become(Cell(filled(self.context, result.shape, 0, old.dtype)))
        return self._write(target, made)

    def _write(self, target: Symbolic, made: Value | Complex) -> Symbolic:
        old = target.cell.read()
        result = memory_of(made) if form_of(made) is target.form else recorded(held_as)(made, target.form)
        if not torch.can_cast(to_torch(result.dtype), to_torch(old.dtype)):
            raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {old.dtype}")
        if not self.context.same_shape(old.shape, result.shape):
            shapes = [self.context.hints(value.shape) for value in (target.read(), made)]
            raise RuntimeError(f"output with shape {shapes[0]} doesn't match the broadcast shape {shapes[1]}")
        patch = patch_of(result, old) if target.cell.keeps_patches else None
        result = result if result.dtype is old.dtype else recorded(labelled)(result, old.dtype)
        if not torch.is_grad_enabled() and old.dtype.is_float:
            result = self._without_gradient(result)
        target.cell.write(result, patch, Visibility.RECORDED if torch.is_grad_enabled() else Visibility.COUNTED)
        return target


def _normalised(func: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments under the names and in the order that lowerings use."""
    for first in ("input", "self", "tensor", "tensors"):
        if not args and first in kwargs and "condition" not in kwargs:
            args = [kwargs.pop(first)]
    if name == "where" and isinstance(func, types.MethodDescriptorType):
        args = [args[1] if len(args) > 1 else kwargs.pop("condition"), args[0], *args[2:]]
    return args, {_KEYWORDS.get(key, key): value for key, value in kwargs.items()}


def _is_same(a: Any, b: Any) -> bool:
    return memory_of(a) is memory_of(b) and form_of(a) is form_of(b)


def _detached(value: Value | Complex) -> Value | Complex:
    return value.map(detach) if isinstance(value, Complex) else detach(value)


def _judge(func: Any, args: Sequence[Any], kwargs: dict[str, Any], target: Any) -> None:
    """PyTorch itself judges the types and settings of a pointwise operator, on tensors of one element."""
    small, named = tree_map(_miniature, (args, kwargs))
    if isinstance(func, Overload):
        small = with_tensors_for_numbers(func, small)
        named |= {} if target is None else {"out": _miniature(target).resize_(0)}
    func(*small, **named)


def _miniature(item: Any) -> Any:
    if isinstance(item, Symbolic):
        value = item.read()
        dtype = complex_dtype(value.memory.dtype) if isinstance(value, Complex) else to_torch(value.dtype)
        return torch.ones([int(n is not ZERO) for n in value.shape], dtype=dtype, device="cpu")
    return item.example() if isinstance(item, SymbolicNumber) else item
