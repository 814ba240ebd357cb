"""Putting work on values on the tape of a body's calls, as lowerings are, so that a loop around it can be rolled up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from opwright.trace.complex import Complex
from opwright.trace.context import TraceContext
from opwright.trace.trees import leaves_of
from opwright.trace.value import Value

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class OnValues:
    """A function that finds the context in its operands."""

    function: Callable[..., Any]

    def __call__(self, context: TraceContext, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class Fresh:
    """A function that makes another placeholder at each call, which a later call binds."""

    function: Callable[..., Any]

    def __call__(self, context: TraceContext, *args: Any) -> Any:
        return self.function(context, *args)


def record(context: TraceContext, function: Callable[..., Any], *args: Any) -> Any:
    """`function(context, *args)`, which depends on nothing else."""
    return context.tape.record(function, list(args), {}) if context.tape else function(context, *args)


def recorded(function: F) -> F:
    """For a pure function of values."""

    def call(*args: Any) -> Any:
        first = next((leaf for leaf in leaves_of(args) if isinstance(leaf, Value | Complex)), None)
        return record(first.context, OnValues(function), *args) if first else function(*args)

    return call  # type: ignore[return-value]
