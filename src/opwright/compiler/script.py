"""A generated Python function. Values reach it through its globals, so no text of the user's is ever part of it."""

import itertools
import linecache
import weakref
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

_NUMBERS = itertools.count()


class Script:
    def __init__(self, name: str, *parameters: str) -> None:
        self._name = name
        self.parameters = parameters
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._globals: dict[str, Any] = {"__name__": __name__}  # a trace knows it for our own code by this

    def name(self, value: Any) -> str:
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += lines

    def function(self) -> Callable[..., Any]:
        exec(_code("\n    ".join(self._lines)), self._globals)
        return self._globals.pop(self._name)


@lru_cache(maxsize=2048)
def _code(source: str) -> CodeType:
    """Its lines show in tracebacks for as long as the function's code lives."""
    path = f"<opwright {next(_NUMBERS)}>"
    module = compile(source, path, "exec")
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    function = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    weakref.finalize(function, linecache.cache.pop, path, None).atexit = False
    return module
