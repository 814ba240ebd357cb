"""Closure conversion: a function taken apart into code that lasts, and values that an op can take as arguments.

A nested `def` or a lambda is a new object each time that its line runs, and an op would be traced again for each.
"""

import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from opwright.runtime.bounded_cache import BoundedCache
from opwright.trace.guards.unguardable import is_library
from opwright.trace.trees import is_container, rebuild

_MOST_FACTORIES = 1024
_DEEPEST = 8  # of functions and containers inside each other, which also ends a function that refers to itself


class Closure(NamedTuple):
    factory: Callable[..., Any]  # it makes the function from the values of its free variables
    variables: tuple[Any, ...]
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None


class Partial(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


_FACTORIES: BoundedCache[tuple[types.CodeType, int], Callable[..., Any]] = BoundedCache(_MOST_FACTORIES)


def taken_apart(value: Any, outer: tuple[Any, ...] = ()) -> Any:
    """With each of the user's functions in it as a `Closure`. `outer` are the things that it was found in."""
    if len(outer) > _DEEPEST or any(value is each for each in outer):
        return value
    inner = functools.partial(taken_apart, outer=(*outer, value))
    if type(value) is functools.partial:
        return Partial(*map(inner, (value.func, value.args, value.keywords)))
    if type(value) is not types.FunctionType:
        return _each(inner, value)
    if is_library(value) or vars(value):
        return value
    try:
        variables = tuple(cell.cell_contents for cell in value.__closure__ or ())
    except ValueError:  # a variable that has no value yet
        return value
    return Closure(_factory(value), *map(inner, (variables, value.__defaults__, value.__kwdefaults__)))


def put_together(value: Any) -> Any:
    if type(value) is Partial:
        function, args, keywords = map(put_together, value)
        return functools.partial(function, *args, **keywords)
    if type(value) is not Closure:
        return _each(put_together, value)
    function = value.factory(*put_together(value.variables))
    function.__defaults__, function.__kwdefaults__ = map(put_together, value[2:])
    return function


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    return rebuild(type(value), list(map(function, value))) if is_container(value) else value


def _factory(function: types.FunctionType) -> Callable[..., Any]:
    """An ordinary function of the same module with this one nested in it, so that the guards find what it reads."""
    code, key = function.__code__, (function.__code__, id(function.__globals__))
    if factory := _FACTORIES.get(key):
        return factory
    names = ", ".join(code.co_freevars)
    outline: types.CodeType = eval(compile(f"lambda {names}: lambda: [{names}]", code.co_filename, "eval")).__code__
    constants = tuple(code if isinstance(each, types.CodeType) else each for each in outline.co_consts)
    own = outline.replace(co_consts=constants, co_firstlineno=code.co_firstlineno)
    return _FACTORIES.remember(key, types.FunctionType(own, function.__globals__))
