"""Reductions: the ways of combining many values, and the expression that applies one over some axes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opwright.ir.dtypes import INT64, DType
from opwright.ir.expressions import Const, Expr, Primitive, const
from opwright.ir.index import ONE, Axis, Index, in_order
from opwright.ir.node import Node
from opwright.ir.primitives import add, maximum, minimum, mul

REDUCERS: "dict[str, Reducer]" = {}


@dataclass(frozen=True, eq=False)
class Reducer:
    name: str
    combine: Primitive
    start: Callable[[DType], Any]
    reference: Any  # a NumPy ufunc, or a function of an array and an axis
    finds_position: bool = False  # the result is the first place of the extreme along a single axis

    def __post_init__(self) -> None:
        REDUCERS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def identity(self, dtype: DType) -> Const:
        return const(self.start(dtype), dtype)


SUM = Reducer("sum", add, lambda dtype: 0, np.add)
PRODUCT = Reducer("product", mul, lambda dtype: 1, np.multiply)
MAX = Reducer("max", maximum, lambda dtype: dtype.limits[0], np.maximum)  # on booleans, "any"
MIN = Reducer("min", minimum, lambda dtype: dtype.limits[1], np.minimum)  # on booleans, "all"
ARGMAX = Reducer("argmax", maximum, MAX.start, np.argmax, finds_position=True)
ARGMIN = Reducer("argmin", minimum, MIN.start, np.argmin, finds_position=True)


def axes_outside(over: Iterable[Axis], body: Node) -> frozenset[Axis]:
    """The axes that remain free when `over` are bound around `body`."""
    return body.axes.union(*(axis.axes for axis in over)).difference(over)


def bound_axes(entries: Iterable[Axis | Index]) -> tuple[Axis, ...]:
    """A binder's axes after a rewrite, in which an axis replaced by an index stands for the axes of that index."""
    axes = (axis for entry in entries for axis in ([entry] if isinstance(entry, Axis) else _terms_of(entry)))
    return tuple(axis for axis in dict.fromkeys(axes) if axis.extent is not ONE)


def _terms_of(position: Index) -> list[Axis]:
    return in_order({atom for atom in position.children if isinstance(atom, Axis)})


class Reduce(Expr):
    reducer: Reducer
    over: tuple[Axis, ...]
    body: Expr

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return INT64 if self.reducer.finds_position else self.body.dtype

    def free_axes(self) -> frozenset[Axis]:
        return axes_outside(self.over, self.body)

    @classmethod
    def build(cls, *fields: Any) -> Expr:
        reducer, over, body = fields
        over = bound_axes(over)
        if not over:
            return const(0, INT64) if reducer.finds_position else body
        return cls(reducer, over, body)
