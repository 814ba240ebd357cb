"""What a body sees in place of a size or a float argument.

Arithmetic on them stays symbolic. Anything that needs the number itself gets it, and the trace records a guard.
They derive from PyTorch's symbolic numbers only so that its argument parser lets them through untouched.
"""

import math
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.dtypes import FLOAT64
from opwright.ir.expressions import Expr
from opwright.ir.index import Index, index, product
from opwright.trace.context import TraceContext, Unsupported
from opwright.trace.lowerings.complex_numbers.scalars import Pair
from opwright.trace.lowerings.elementwise.divisions import floored_quotient, floored_remainder
from opwright.trace.value import scalar


class _NoNode:
    """PyTorch reaches for the node of a symbolic number when it wants to compute with it in its own way."""

    def is_nested_int(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        raise Unsupported("this function needs plain Python numbers. Wrap sizes in int() and floats in float().")


class SymbolicNumber:
    context: TraceContext
    symbol: Any

    def __init__(self, context: TraceContext, symbol: Index | Expr | Pair) -> None:
        self.context = context
        self.symbol = symbol
        context.stand_ins.append(weakref.ref(self))

    @property
    def node(self) -> Any:
        return _NoNode()

    def plain(self) -> Any:
        return self.context.static(self.symbol)

    def example(self) -> Any:
        """The number in this call, unguarded."""
        return self.context.hint(self.symbol) if isinstance(self.symbol, Index) else self.context.number(self.symbol)

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        # PyTorch's symbolic sizes have no hash. einops skips its cache for those, and one trace then serves all sizes.
        if sys._getframe(1).f_globals.get("__name__") == "einops.einops":
            raise TypeError("a symbolic size is unhashable")
        return hash(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (self.plain(),)

    def __repr__(self) -> str:
        return repr(self.plain())

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.plain())


class SymbolicInt(SymbolicNumber, torch.SymInt):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # so that isinstance(size, int) holds


class SymbolicFloat(SymbolicNumber, torch.SymFloat):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float


class SymbolicComplex(SymbolicNumber):
    """What arithmetic on a complex number and a symbolic one gives, as in `1j * frequency`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return complex

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented  # having one gets it past PyTorch's argument parser, and the dispatcher then answers

    @property
    def real(self) -> Any:
        return wrap(self.context, self.symbol.real)

    @property
    def imag(self) -> Any:
        return wrap(self.context, self.symbol.imag)

    def conjugate(self) -> Any:
        return wrap(self.context, self.symbol.conjugate())

    def plain(self) -> complex:
        return complex(self.context.static(self.symbol.real), self.context.static(self.symbol.imag))

    def example(self) -> complex:
        return complex(self.context.number(self.symbol.real), self.context.number(self.symbol.imag))


def wrap(context: TraceContext, symbol: Index | Expr | Pair) -> Any:
    if isinstance(symbol, Pair):
        return SymbolicComplex(context, symbol)
    if isinstance(symbol, Expr):
        return SymbolicFloat(context, symbol)
    symbol = context.canonical(symbol)
    return SymbolicInt(context, symbol) if symbol.constant is None else symbol.constant


def _int_power(context: TraceContext, a: Index, b: Index) -> Any:
    return product([a] * b.constant) if b.constant is not None and 0 <= b.constant <= 8 else None


_ON_INTS: dict[str, Callable[[TraceContext, Index, Index], Any]] = {
    "add": lambda c, a, b: a + b,
    "sub": lambda c, a, b: a - b,
    "mul": lambda c, a, b: a * b,
    "floordiv": lambda c, a, b: c.floor_div(a, b),
    "mod": lambda c, a, b: a - c.floor_div(a, b) * b,
    "pow": _int_power,
    "eq": lambda c, a, b: c.same(a, b),
    "ne": lambda c, a, b: not c.same(a, b),
    "lt": lambda c, a, b: not c.at_least(a, b),
    "le": lambda c, a, b: c.at_least(b, a),
    "gt": lambda c, a, b: not c.at_least(b, a),
    "ge": lambda c, a, b: c.at_least(a, b),
}
_ON_FLOATS: dict[str, Callable[[Expr, Expr], Expr]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge")},
    **{"eq": p.eq, "ne": p.ne, "pow": el.power, "floordiv": floored_quotient, "mod": floored_remainder},
}
_ON_PAIRS = ("add", "sub", "mul", "truediv")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _binary(name: str, reflected: bool) -> Callable[[SymbolicNumber, Any], Any]:
    python: Any = getattr(operator, f"__{name}__", divmod)

    def method(self: SymbolicNumber, other: Any) -> Any:
        other = other.item() if isinstance(other, np.generic) else other
        if not isinstance(other, int | float | complex):
            is_sequence = name == "mul" and isinstance(other, list | tuple | str)
            return other * self.plain() if is_sequence else NotImplemented
        context, pair = self.context, (other, self) if reflected else (self, other)
        example = python(*(n.example() if isinstance(n, SymbolicNumber) else n for n in pair))  # raises as Python does
        a: Any
        b: Any
        a, b = (n.symbol if isinstance(n, SymbolicNumber) else n for n in pair)
        on_ints = isinstance(a, int | Index) and isinstance(b, int | Index) and isinstance(example, int)
        result = None
        if any(isinstance(n, complex) for n in pair):
            if name in _ON_PAIRS:
                return wrap(context, python(Pair.of(a, FLOAT64), Pair.of(b, FLOAT64)))
            return python(*(n.plain() if isinstance(n, SymbolicNumber) else n for n in pair))
        if on_ints and name in _ON_INTS:
            result = _ON_INTS[name](context, index(a), index(b))
        elif not on_ints and name in _ON_FLOATS and not isinstance(example, complex):
            result = _ON_FLOATS[name](scalar(a, FLOAT64), scalar(b, FLOAT64))
        if result is None:
            return python(context.static(a), context.static(b))
        return context.holds(result) if name in _COMPARISONS else wrap(context, result)

    return method


def _on_plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: function(self.plain(), *arguments)


def _method_of_plain(name: str) -> Callable[..., Any]:
    return lambda self, *arguments: getattr(self.plain(), name)(*arguments)


_METHODS: dict[str, Any] = {f"__{name}__": _binary(name, False) for name in _COMPARISONS}
for _name in "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift".split():
    _METHODS |= {f"__{_name}__": _binary(_name, False), f"__r{_name}__": _binary(_name, True)}
for _function in (int, float, complex, round, format, math.floor, math.ceil, math.trunc, operator.index):
    _METHODS[f"__{_function.__name__}__"] = _on_plain(_function)
_METHODS |= {name: _method_of_plain(name) for name in ("as_integer_ratio", "bit_length", "is_integer", "hex")}
_METHODS |= {
    "__neg__": lambda self: wrap(self.context, -self.symbol),
    "__pos__": lambda self: self,
    "__abs__": lambda self: wrap(self.context, abs(self.symbol)) if type(self) is not SymbolicInt else max(self, -self),
    "__invert__": lambda self: -1 - self,
    "__sym_float__": lambda self: self * 1.0,
    "__sym_max__": lambda self, other: max(self, other),
    "__sym_min__": lambda self, other: min(self, other),
    "__sym_sqrt__": lambda self: self**0.5,
}
del _METHODS["__index__"]
for _name, _method in _METHODS.items():
    setattr(SymbolicNumber, _name, _method)
SymbolicInt.__index__ = _on_plain(operator.index)  # type: ignore[method-assign]
