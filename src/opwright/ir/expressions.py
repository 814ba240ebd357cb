"""Scalar expressions, and the record that describes a primitive."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opwright.ir.dtypes import BOOL, FLOAT64, INT64, DType
from opwright.ir.index import ZERO, Index, index, never_negative
from opwright.ir.node import Node

PRIMITIVES: "dict[str, Primitive]" = {}


def _operator(name: str, swapped: bool = False) -> "Callable[[Expr, Operand], Expr]":
    return lambda a, b: PRIMITIVES[name](b, a) if swapped else PRIMITIVES[name](a, b)


class _Typed:
    dtype: DType


class Expr(Node, _Typed):
    """Operators build expressions, and a Python number takes the other operand's type. `==` stays identity."""

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> "Expr":
        return PRIMITIVES["neg"](self)

    def __abs__(self) -> "Expr":
        return PRIMITIVES["abs"](self)

    def __invert__(self) -> "Expr":
        return PRIMITIVES["not"](self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value while compiling")


Operand = Expr | float


class Const(Expr):
    literal: str  # as text, so that 0.0 differs from -0.0 and NaN equals itself
    dtype: DType

    @cached_property
    def value(self) -> Any:
        return float(self.literal) if self.dtype.is_float else int(self.literal)


def const(value: Any, dtype: DType) -> Const:
    converted = dtype.convert(value).item()
    return Const(repr(converted if dtype.is_float else int(converted)), dtype)


TRUE: Expr = const(True, BOOL)
FALSE: Expr = const(False, BOOL)


class Scalar(Expr):
    """A Python float that is passed at the call."""

    slot: int
    dtype = FLOAT64


class IndexValue(Expr):
    index: Index
    dtype = INT64

    @classmethod
    def build(cls, *fields: Any) -> Expr:
        return cls(*fields) if fields[0].constant is None else const(fields[0].constant, INT64)


class NotNegative(Expr):
    """The condition `index >= 0`. Masks are made of these, so that they vanish where ranges decide them."""

    index: Index
    dtype = BOOL

    @classmethod
    def build(cls, *fields: Any) -> Expr:
        (value,) = fields
        if never_negative(value):
            return TRUE
        return FALSE if never_negative(-1 - value) else cls(value)


class Lookup(Node):
    """An int64 expression used as a term of an index."""

    value: Expr

    @classmethod
    def build(cls, *fields: Any) -> Index:
        (value,) = fields
        if isinstance(value, Const):
            return index(value.value)
        return value.index if isinstance(value, IndexValue) else index(cls(value))


def within(position: Index, extent: Index) -> Expr:
    return NotNegative.build(position) & NotNegative.build(extent - 1 - position)


def same_index(a: Index, b: Index) -> Expr:
    difference = a - b
    return TRUE if difference is ZERO else NotNegative.build(difference) & NotNegative.build(-difference)


@dataclass(frozen=True, eq=False)
class Primitive:
    """Everything about one scalar operation. Calling the record builds the expression.

    `derivative(g, y, *operands)` gives the cotangent of each operand, or None, from the result `y` and its
    cotangent `g`. `simplify(*operands)` gives an expression with the same value and the same gradient, or None.
    """

    name: str
    reference: Callable[..., Any]
    derivative: Callable[..., Any] | None = None
    result: DType | None = None  # the operands' own type if None
    conditions: int = 0  # how many leading operands are booleans, whatever the type of the rest
    cost: int = 1  # roughly, in vector instructions
    simplify: Callable[..., Expr | None] | None = None
    folds: bool = True  # whether constant operands may be evaluated while compiling
    reinterprets: bool = False  # whether `reference` also takes the operand's dtype and the result's

    def __post_init__(self) -> None:
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Operand) -> Expr:
        dtype = next(operand.dtype for operand in operands[self.conditions :] if isinstance(operand, Expr))
        typed = tuple([operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands])
        return Apply.build(self, typed, self.result or dtype)


class Apply(Expr):
    primitive: Primitive
    operands: tuple[Expr, ...]
    dtype: DType

    @classmethod
    def build(cls, *fields: Any) -> Expr:
        primitive, operands, dtype = fields
        if primitive.simplify and (simpler := primitive.simplify(*operands)) is not None:
            return simpler
        node = cls(primitive, operands, dtype)
        if primitive.folds and all(isinstance(operand, Const) for operand in operands):
            return const(node.evaluate(*(operand.dtype.convert(operand.value) for operand in operands)), dtype)
        return node

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        extra = (self.operands[0].dtype, self.dtype) if self.primitive.reinterprets else ()
        with np.errstate(all="ignore"):
            return self.dtype.convert(self.primitive.reference(*operands, *extra))


def is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, Const) and expr.value == value


def operands_of(expr: Node, primitive: Primitive) -> tuple[Expr, ...]:
    """The operands if `expr` applies `primitive`, and otherwise none."""
    return expr.operands if isinstance(expr, Apply) and expr.primitive is primitive else ()
