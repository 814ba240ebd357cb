"""What kind of thing the search has come upon."""

import enum
import inspect
import types
from typing import Any

import numpy as np
import torch

from opwright.torch_internals import MODULE_TABLES
from opwright.trace.body import OWN_ATTRIBUTE, Body
from opwright.trace.guards.unguardable import (
    is_library,
)
from opwright.trace.numbers import SymbolicNumber
from opwright.trace.settled import Settled
from opwright.trace.state import MISSING
from opwright.trace.symbolic import Symbolic
from opwright.trace.trees import VALUES

MOST_ARRAY_BYTES = 1 << 16
ATOMS = (*VALUES, float, complex, np.generic, types.CodeType)


def is_atom(value: Any) -> bool:
    """A user's enum, or subclass of a number or a string, may have attributes too."""
    if value is MISSING or issubclass(type(value), Settled | SymbolicNumber):
        return True
    if isinstance(value, np.void):  # a view of its array
        return False
    return isinstance(value, ATOMS) and (not hasattr(value, "__dict__") or is_library(type(value)))


def make_real(value: Any) -> None:
    """A constant that a failed trace has left in a cache."""
    if type(value) is Symbolic and (real := value.evaluated()) is not None:
        value.turn_into(real)


def is_real_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, Symbolic)


def is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.BuiltinFunctionType | type)


def is_stored(owner: Any, name: str) -> bool:
    """Whether an attribute that is written in C gives the same value each time."""
    if isinstance(owner, np.ndarray) or name.startswith("__"):
        return False
    value = getattr(owner, name, MISSING)
    return is_atom(value) or value is getattr(owner, name, None)


def ancestry(value: Any) -> tuple[type, ...]:
    return value.__mro__ if isinstance(value, type) else type(value).__mro__


def is_public(name: Any) -> bool:
    return type(name) is str and not name.startswith(("__", "_abc_", OWN_ATTRIBUTE))


def is_code(found: Any) -> bool:
    return hasattr(type(found), "__get__") and not isinstance(found, types.MemberDescriptorType)


def is_small_buffer(value: Any) -> bool:
    try:
        with memoryview(value) as view:
            return view.nbytes <= MOST_ARRAY_BYTES
    except (TypeError, ValueError):
        return False


def body_of(value: Any) -> Body | None:
    """If the value is an op."""
    body = inspect.getattr_static(value.__func__ if type(value).__name__ == "BoundOp" else value, "_body", None)
    return body if isinstance(body, Body) else None


def is_users(tensor: torch.Tensor, name: str) -> bool:
    """Whether a tensor has an attribute that PyTorch did not give it."""
    return name in vars(tensor) or any(name in vars(kind) and not is_library(kind) for kind in type(tensor).__mro__)


def may_have(holder: Any, name: str) -> bool:
    if isinstance(holder, torch.Tensor):
        return is_users(holder, name)
    if isinstance(holder, types.FunctionType):
        return name in vars(holder)
    if isinstance(holder, enum.Enum) and name in ("name", "value"):
        return name == "value" and not is_atom(holder.value)
    if name in getattr(holder, "__dict__", ()) or inspect.getattr_static(holder, name, MISSING) is not MISSING:
        return True
    return isinstance(holder, torch.nn.Module) and any(name in vars(holder).get(table, ()) for table in MODULE_TABLES)
