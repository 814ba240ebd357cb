"""The operator table: each of PyTorch's operators, by its ATen name, written once in terms of the IR."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar

from opwright.ir.expressions import Expr
from opwright.ir.index import Index
from opwright.trace.value import Value, elementwise, scalar

F = TypeVar("F", bound=Callable[..., Any])


class Aliasing(Enum):
    NONE = auto()
    VIEW = auto()  # the result shares memory with the first argument
    MAYBE = auto()  # it does for some strides
    EACH = auto()  # each result may share memory with the tensor argument in its position
    SELF = auto()  # a result that is the first argument is that very tensor


class Autocast(Enum):
    KEEP = auto()
    LOW = auto()
    FLOAT32 = auto()


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    aliasing: Aliasing = Aliasing.NONE
    autocast: Autocast = Autocast.KEEP
    is_pointwise: bool = False
    kinds: str = "biuf"  # the kinds of dtype that its first tensor may have

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def plain_ints(self) -> frozenset[str]:
        """The parameters declared `int`, not `IndexLike`. A size that is passed for one is fixed at its value."""
        return frozenset(name for name, p in self.signature.parameters.items() if p.annotation in (int, int | None))

    @property
    def wants_context(self) -> bool:
        return "context" in self.signature.parameters


class WithStatistics(NamedTuple):
    """What a lowering gives if it also updates running statistics, which autograd does not see."""

    result: Any
    updates: Sequence[tuple[Value, Value]]  # one of its arguments, and that one's new value


OPERATORS: dict[str, Lowering] = {}


def lowers(names: str, **traits: Any) -> Callable[[F], F]:
    """Register a function on `Value`s under space-separated names. A constructor's first parameter is `context`."""

    def register(function: F) -> F:
        for name in names.split():
            assert name not in OPERATORS, f"{name} is lowered twice"
            OPERATORS[name] = Lowering(function, **traits)
        return function

    return register


def pointwise(
    names: str = "", *, floating: bool = False, operands: int | None = None
) -> Callable[[Callable[..., Expr]], Callable[..., Value]]:
    """Register a function on scalar expressions. The result is the lowering, which works on `Value`s.

    Without `names` it is a building block for other lowerings, and stays out of the table.

    Its first `operands` parameters, by default those without a default value, are broadcast and promoted; with
    `floating`, integers are promoted to the default float type. Symbolic numbers among the rest take that type too.
    """

    def register(function: Callable[..., Expr]) -> Callable[..., Value]:
        @wraps(function)
        def lowering(*args: Any, **kwargs: Any) -> Value:
            signature = inspect.signature(function)
            given = signature.bind(*args, **kwargs).arguments
            required = sum(parameter.default is parameter.empty for parameter in signature.parameters.values())
            keys = [key for key in list(signature.parameters)[: operands or required] if given.get(key) is not None]
            keys += [key for key, value in given.items() if isinstance(value, Value) and key not in keys]

            def element(*values: Expr) -> Expr:
                symbolic = {k: scalar(v, values[0].dtype) for k, v in given.items() if isinstance(v, Index | Expr)}
                return function(**{**given, **symbolic, **dict(zip(keys, values, strict=True))})

            return elementwise(element, *(given[key] for key in keys), floating=floating)

        return lowers(names, is_pointwise=True)(lowering)

    return register
