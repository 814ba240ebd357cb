"""Closure conversion: a function taken apart into code that lasts, and values that an op can take as arguments.

A nested `def` or a lambda is a new object each time that its line runs, and an op would be traced again for each.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opwright.runtime.bounded_cache import BoundedCache
from opwright.trace.guards.unguardable import is_library
from opwright.trace.trees import is_container, rebuild

_MOST_FACTORIES = 1024


class Closure(NamedTuple):
    factory: Callable[..., Any]  # it makes the function from the values of its free variables
    variables: tuple[Any, ...]
    defaults: tuple[Any, ...] | None
    keyword_defaults: dict[str, Any] | None


class Partial(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


_FACTORIES: BoundedCache[tuple[Any, ...], Callable[..., Any]] = BoundedCache(_MOST_FACTORIES)


def closure_of(function: Any) -> Closure | None:
    """None if it is better left whole."""
    if is_library(function) or vars(function):
        return None
    try:
        variables = tuple(cell.cell_contents for cell in function.__closure__ or ())
    except ValueError:  # a variable that has no value yet
        return None
    factory = factory_for(function.__code__, function.__globals__, variables)
    return Closure(factory, variables, function.__defaults__, function.__kwdefaults__)


def taken_apart(value: Any, read: Callable[[Any], Closure | None] = closure_of, outer: tuple[Any, ...] = ()) -> Any:
    """With each of the user's functions in it as a `Closure`. `outer` are the factories of those around it."""
    if type(value) is functools.partial:
        return Partial(*taken_apart((value.func, value.args, value.keywords), read, outer))
    if isinstance(value, types.MethodType):
        return Partial(taken_apart(value.__func__, read, outer), (value.__self__,), {})
    if not isinstance(value, types.FunctionType):
        return _each(lambda item: taken_apart(item, read, outer), value)
    if (closure := read(value)) is None or any(closure.factory is each for each in outer):  # it is recursive
        return value
    return Closure(closure.factory, *taken_apart(closure[1:], read, (*outer, closure.factory)))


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


def factory_for(code: types.CodeType, namespace: dict[str, Any], variables: Sequence[Any]) -> Callable[..., Any]:
    """An ordinary function of a module with this code nested in it, so that the guards find what the code reads.

    It closes over those of the `variables` that are modules, since the guards follow `random.random` only from a cell.
    """
    pairs = zip(code.co_freevars, variables, strict=True)
    modules = {name: value for name, value in pairs if isinstance(value, types.ModuleType)}
    key = code, id(namespace), *modules.items()
    if factory := _FACTORIES.get(key):
        return factory
    parameters = [f"{name}_unused" if name in modules else name for name in code.co_freevars]
    source = f"lambda {', '.join(modules)}: lambda {', '.join(parameters)}: lambda: [{', '.join(code.co_freevars)}]"
    factory = eval(compile(source, code.co_filename, "eval"), namespace)(*modules.values())
    constants = tuple(code if isinstance(each, types.CodeType) else each for each in factory.__code__.co_consts)
    factory.__code__ = factory.__code__.replace(co_consts=constants, co_firstlineno=code.co_firstlineno)
    return _FACTORIES.remember(key, factory)
