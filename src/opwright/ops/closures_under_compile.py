"""Taking a function apart while Dynamo traces. Dynamo itself imports this module, and traces `closure_in_graph`."""

import types
from typing import Any

from opwright.ops.closures import Closure, factory_for
from opwright.ops.torch_internals import at_compile_time, function_parts
from opwright.trace.guards.unguardable import is_library_module

_FACTORIES = types.SimpleNamespace()  # a graph can hold only a name for one


def closure_in_graph(function: Any) -> Closure | None:
    parts: Any = None
    at_compile_time(_set_parts)
    if parts is None:
        return None
    name, contents = parts
    if contents is None:  # it was made before the graph, and Dynamo can look into it
        variables = tuple([cell.cell_contents for cell in function.__closure__ or ()])
        contents = variables, function.__defaults__, function.__kwdefaults__
    return Closure(getattr(_FACTORIES, name), *contents)


def _set_parts(context: Any) -> None:
    function_parts(context, "function", "parts", _factory_name)


def _factory_name(code: types.CodeType, namespace: dict[str, Any], modules: list[Any]) -> str | None:
    if is_library_module(namespace.get("__name__")):
        return None
    factory = factory_for(code, namespace, modules)
    vars(_FACTORIES)[name := f"factory{id(factory)}"] = factory
    return name
