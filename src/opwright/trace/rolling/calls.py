"""A call of a lowering as plain data: a form, which the steps of a loop share, with its operands and its numbers."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from opwright.ir.definitions import Definition, defined
from opwright.ir.dtypes import INT64, DType
from opwright.ir.expressions import Expr, Primitive
from opwright.ir.index import Index, Shape
from opwright.trace.complex import Complex, memory_of
from opwright.trace.context import OpenStep, TraceContext
from opwright.trace.recording import Fresh
from opwright.trace.trees import leaves_of, tree_map
from opwright.trace.value import Number, Value, scalar

FEWEST_STEPS = 16  # a shorter loop stays unrolled
PEELED = 4  # the most steps at either end of a loop that are taken to differ from the rest

Function = Callable[..., Any]  # of a context, and then of values and numbers. It is hashable, and depends on no more.
Numbers = tuple[Number, ...]

_CONSTANTS = (type(None), type(...), bool, str, range, type, torch.dtype, torch.device, torch.layout)
_CONSTANTS += (torch.memory_format, DType, Primitive, Enum)  # type: ignore[assignment]


class Length(int):
    """An int that may have come from the length of a loop. If it is near one, it is written in terms of it."""


class Draws(int):
    """A count of random draws, which may hold a multiple of a loop's length."""


class Periodic(int):
    """An int that may hold a multiple of a period. If a size has that value, it is written in terms of the size."""

    period: int

    def __new__(cls, value: int, period: int) -> "Periodic":
        number = super().__new__(cls, value)
        number.period = int(period)
        return number


@dataclass(frozen=True, eq=False)
class Kind:
    """A shape and a dtype. A trace has one object for each."""

    shape: Shape
    dtype: DType
    hints: tuple[int, ...]


SEVERAL = Kind((), INT64, ())  # of a call with several results, from which calls of `Item` pick


class Call:
    """Without a form it is a leaf: an input, or anything else that was made off the tape."""

    __slots__ = ("form", "kind", "numbers", "operands", "position", "value")

    def __init__(self, form: "Form", operands: "tuple[Call, ...]", numbers: Numbers, kind: Kind) -> None:
        self.form = form
        self.operands = operands
        self.numbers = numbers
        self.kind = kind
        self.position = -1  # in the tape that is being searched
        self.value: Any = None  # once it has been lowered

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """With calls for tensors."""
        return self.form.assemble(self.operands, self.numbers)

    def with_operands(self, operands: "Sequence[Call]") -> "Call":
        return self if (own := tuple(operands)) == self.operands else Call(self.form, own, self.numbers, self.kind)


class Recorded(Value):
    """The result of a call. It is lowered when its definition is first asked for."""

    __setattr__ = object.__setattr__

    def __init__(self, context: TraceContext, call: Call, lower: Callable[[Call], Value], is_reduction: bool) -> None:
        self.context, self.dtype = context, call.kind.dtype  # type: ignore[misc]
        self.call, self._lower, self._is_reduction = call, lower, is_reduction

    @cached_property
    def definition(self) -> Definition:
        return self._lower(self.call).definition

    @property
    def shape(self) -> Shape:
        return tuple(map(self.context.canonical, self.call.kind.shape))

    @property
    def ndim(self) -> int:
        return len(self.call.kind.shape)

    @property
    def hints(self) -> Sequence[int]:
        return self.call.kind.hints

    @property
    def is_reduction(self) -> bool:
        return self._is_reduction


class Stream(NamedTuple):
    """What random numbers depend on, besides how many were drawn before."""

    seed: Definition
    steps: tuple[OpenStep, ...]


@dataclass(eq=False)
class Form:
    """A function, and its arguments with a `Kind` for each tensor and `int` or `float` for each number.

    If it draws from a `stream`, a call has one more number, its last: how many draws came before.
    """

    function: Function
    pattern: tuple[Any, ...]
    stream: Stream | None = None
    outcomes: dict[Numbers, Any] = field(default_factory=dict)
    domains: list[Any] = field(default_factory=list)

    def assemble(self, operands: Iterable[Any], numbers: Iterable[Number]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = _assembled(self.pattern, iter(operands), iter(numbers))
        return args, kwargs

    def apply(self, context: TraceContext, operands: Iterable[Any], numbers: Numbers, **more: Any) -> Any:
        numbers = tuple(int(number) if isinstance(number, int) else number for number in numbers)
        args, kwargs = self.assemble(operands, numbers)
        if self.stream is None:
            return self.function(context, *args, **kwargs, **more)
        outer, (seed, steps), earlier = (context.seed, context.steps, context.random_draws), self.stream, numbers[-1]
        if not isinstance(earlier, int):
            seed, earlier = defined((), seed.element + scalar(earlier, INT64)), 0
        context.seed, context.steps, context.random_draws = seed, steps, earlier
        try:
            return self.function(context, *args, **kwargs)
        finally:
            context.seed, context.steps, context.random_draws = outer


def _leaf(context: TraceContext) -> None:
    raise AssertionError("a leaf has its value from the start")


LEAF = Form(_leaf, ())


@dataclass(frozen=True)
class Item:
    """Picks one of several results."""

    number: int

    def __call__(self, context: TraceContext, results: Sequence[Value]) -> Value:
        return results[self.number]


def is_fresh(form: Form) -> bool:
    return isinstance(form.function, Fresh)


class Unrecordable(Exception):
    """An argument may change, or may run the user's code."""


def split(items: Iterable[Any], call_of: Callable[[Value], Call], operands: list[Call], numbers: list[Any]) -> Any:
    """The pattern of each item. Their tensors and numbers are appended to the lists."""
    pattern: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is Recorded or kind is Call or kind is Value:
            call = item.call if kind is Recorded else item if kind is Call else call_of(item)
            operands.append(call)
            pattern.append(call.kind)
        elif kind is int or kind is Index or kind is Length or kind is Draws or kind is Periodic:
            numbers.append(item)
            pattern.append(int)
        elif kind is tuple or kind is list:
            pattern.append((kind, *split(item, call_of, operands, numbers)))
        elif kind is slice:
            pattern.append((slice, *split((item.start, item.stop, item.step), call_of, operands, numbers)))
        elif kind is dict:
            pattern.append((dict, tuple(item), *split(item.values(), call_of, operands, numbers)) if item else _NO_KEYS)
        elif kind is float or isinstance(item, Expr):
            numbers.append(item)
            pattern.append(float)
        elif isinstance(item, _CONSTANTS):
            pattern.append((None, item))
        elif kind is Complex:
            pattern.append((Complex, *split((item.memory, item.form), call_of, operands, numbers)))
        elif kind is complex:
            pattern.append((None, item, repr(item)))  # which tells 0.0 from -0.0
        elif kind is np.ndarray and not item.dtype.hasobject:
            pattern.append((_array, (None, item.tobytes()), (None, item.dtype), (None, item.shape)))
        else:
            raise Unrecordable
    return pattern


def _array(data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape)


_NO_KEYS = dict, ()


def values_in(tree: Any) -> list[Any]:
    """Its tensors. A complex one is the real one that holds it."""
    return [memory_of(leaf) for leaf in leaves_of(tree) if isinstance(leaf, Value | Complex)]


def with_values(tree: Any, change: Callable[[Any], Any]) -> Any:
    """For a tree of results."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, Complex):
            return Complex(change(leaf.memory), leaf.form)
        return None if leaf is None else change(leaf)

    return tree_map(changed, tree)


def with_kinds(pattern: Any, change: Callable[[Kind], Hashable]) -> Any:
    if type(pattern) is tuple:
        return tuple([with_kinds(item, change) for item in pattern])
    return change(pattern) if type(pattern) is Kind else pattern


def _assembled(patterns: Sequence[Any], operands: Iterator[Any], numbers: Iterator[Number]) -> list[Any]:
    items: list[Any] = []
    for pattern in patterns:
        if type(pattern) is not tuple:
            items.append(next(operands if type(pattern) is Kind else numbers))
        elif pattern[0] is None:
            items.append(pattern[1])
        elif pattern[0] is dict:
            items.append(dict(zip(pattern[1], _assembled(pattern[2:], operands, numbers), strict=True)))
        else:
            inner = _assembled(pattern[1:], operands, numbers)
            items.append(pattern[0](inner) if pattern[0] in (tuple, list) else pattern[0](*inner))
    return items
