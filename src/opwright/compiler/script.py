"""A generated Python function. Values reach it through its globals, so no text of the user's is ever part of it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any


class Script:
    def __init__(self, name: str, *parameters: str) -> None:
        self._name = name
        self.parameters = parameters
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._globals: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += lines

    def function(self) -> Callable[..., Any]:
        exec(_code("\n    ".join(self._lines)), self._globals)
        return self._globals.pop(self._name)


@lru_cache(maxsize=2048)
def _code(source: str) -> Any:
    return compile(source, "<opwright>", "exec")
