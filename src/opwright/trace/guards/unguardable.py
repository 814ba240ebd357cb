"""The Python state that no guard can follow: a library's own, which is trusted, and what a body may not read."""

import functools
import os
import sys
import types
from typing import Any, NoReturn

import torch

from opwright.errors import TraceError

_LIBRARIES = frozenset({"torch", "numpy", "scipy", "einops", "opwright", *sys.stdlib_module_names})
CHANGING_MODULES = ("random", "_random", "secrets", "time", "uuid", "numpy.random")
_CHANGING_NAMES = {"now", "utcnow", "today", "urandom", "getpid", "open", "input", "getenv"}
_MODES: tuple[Any, ...] = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.vmap,
    torch.func.grad,
    torch.func.jvp,
    torch.func.vjp,
    torch.func.jacrev,
    torch.func.jacfwd,
    torch.func.hessian,
)
_OPAQUE = (globals, eval, exec, __import__)
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def is_library(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return is_library_module(value.__globals__.get("__name__"))
    if isinstance(value, types.ModuleType):
        return is_library_module(getattr(value, "__name__", None))
    name = getattr(value, "__module__", None)
    if not is_library_module(name):
        return False
    if isinstance(value, type) and not value.__flags__ & _IMMUTABLE_TYPE:
        # A class that a library makes for a user is the user's, as those of `torch.fx` and `parametrize` are.
        module = sys.modules.get(str(name))
        path = value.__qualname__
        return module is None or (path.partition(".")[0] in vars(module) and "<locals>" not in path)
    return True


def is_installed(path: str) -> bool:
    """Whether a file is some package's, and not one that the user is working on."""
    return "site-packages" in path or "dist-packages" in path


def package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_library_module(name: object) -> bool:
    return _is_library_package(str(name).partition(".")[0])


@functools.cache
def _is_library_package(package: str) -> bool:
    if package not in _LIBRARIES:
        return False
    # A user's own module may share its name with one of the standard library's, as `test` and `code` often do.
    path = getattr(sys.modules.get(package), "__file__", None)
    return package not in sys.stdlib_module_names or not path or path.startswith(os.path.dirname(os.__file__))


def is_unguardable(value: Any) -> bool:
    return _changes_by_itself(value) or any(value is each for each in (*_OPAQUE, *_MODES))


def _changes_by_itself(value: Any) -> bool:
    if isinstance(value, types.ModuleType) or not is_library(value if callable(value) else type(value)):
        owner = getattr(value, "__self__", None) if isinstance(value, types.BuiltinMethodType) else None
        return owner is not None and not isinstance(owner, types.ModuleType) and _changes_by_itself(owner)
    module = str(getattr(value, "__module__", ""))
    is_named = callable(value) and getattr(value, "__name__", None) in _CHANGING_NAMES
    return (
        is_named or module in CHANGING_MODULES or module.startswith("numpy.random") or hasattr(type(value), "__next__")
    )


def refuse_unguardable(value: Any, place: str, text: str) -> None:
    if _changes_by_itself(value):
        refuse_changing(place, text)
    if any(value is builtin for builtin in _OPAQUE):
        raise TraceError(f"{place}`{text}` reaches state that cannot be guarded. Name the variables in the code.")
    if any(value is query for query in _MODES):
        raise TraceError(f"{place}`{text}` cannot be used inside an op, whose derivatives are its own. Use it outside.")


def refuse_changing(place: str, text: str) -> NoReturn:
    raise TraceError(
        f"{place}`{text}` gives a new value each time, and a compiled op would keep the first. "
        "Pass the value as an argument, or use torch.rand_like for random numbers."
    )
