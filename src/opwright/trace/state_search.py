"""Finding the Python state that a body can read, from its bytecode and that of the helpers it can reach.

A chain such as `config.layer.scale` is followed exactly. An object that is passed on or kept in a variable escapes
that analysis, and is then guarded for every attribute name that any of the code mentions.
"""

import array
import builtins
import collections
import enum
import functools
import importlib
import inspect
import logging
import operator
import os
import types
import weakref
from collections.abc import Mapping, MappingView
from typing import Any

import numpy as np
import torch

from opwright.errors import TraceError
from opwright.trace.body import OWN_ATTRIBUTE, Body
from opwright.trace.bytecode import reads_of
from opwright.trace.state import MISSING, READERS, Read, State
from opwright.trace.trees import VALUES
from opwright.trace.unguardable import CHANGING_MODULES, is_library, refuse_changing, refuse_unguardable

MOST_READS = 20_000
MOST_ARRAY_BYTES = 1 << 16

_ATOMS = (*(kind for kind in VALUES if kind is not enum.Enum), float, complex, np.generic)
_WRITE_ONLY = {"append", "add", "extend"}
_BY_COMPUTED_NAME = (getattr, hasattr, vars, AttributeError, operator.attrgetter)
_LIBRARY_PROTOCOL = {"__getitem__", "__contains__", "__iter__", "__len__", "__getattr__"}
_NOT_CALLED_BY_USE = {"__init__", "__new__", "__post_init__", "__repr__", "__del__", "__setstate__", "__getstate__"}


def find_state(body: Body, arguments: Mapping[str, Any]) -> State:
    """`arguments` are those of this call that are neither tensors nor floats, by parameter name."""
    search = _Search()
    search.function(body.function, arguments, "")
    if body.backward is not None:
        search.pending += [
            (body.backward, "", "the backward"),
            *((item, "", name) for name, item in arguments.items()),
        ]
    return search.finish()


class _Search:
    def __init__(self) -> None:
        self.state = State()
        self.pending: list[tuple[Any, str, str]] = []  # values that escape, where they were reached, and as what
        self.names: set[str] = set()
        self.any_name = False
        self.holders: list[tuple[Any, str, str, set[str]]] = []  # with the names already looked up on each
        self.seen: dict[Any, Any] = {}

    def finish(self) -> State:
        while self.pending:
            while self.pending:
                self.escape(*self.pending.pop())
            for holder, place, text, done in list(self.holders):
                own = [*getattr(holder, "__dict__", ()), *getattr(holder, "__slots__", ())] if self.any_name else []
                if self.any_name and isinstance(getattr(holder, "__dict__", None), dict):  # one may yet be added
                    self.read("members", holder.__dict__, None, place, text)
                for name in sorted(self.names.union(n for n in own if not n.startswith(("__", OWN_ATTRIBUTE))) - done):
                    done.add(name)
                    if _may_have(holder, name):
                        self.pending.append((self.attribute(holder, name, place, text), place, f"{text}.{name}"))
        return self.state

    def is_new(self, *key: Any) -> bool:
        identity = tuple(part if isinstance(part, str) else id(part) for part in key)
        return identity not in self.seen and self.seen.setdefault(identity, key) is key

    def read(self, kind: str, owner: Any, key: Any, place: str, text: str) -> Any:
        try:
            value = READERS[kind](owner, key)
        except (LookupError, ValueError):  # an empty cell, or a __getattr__ that raises the wrong error
            return MISSING
        if self.is_new(kind, owner, key):
            self.state.reads.append(Read(kind, owner, key, value, text))
        if len(self.state.reads) > MOST_READS:
            raise TraceError(
                f"{place}`{text}` holds over {MOST_READS:,} values to guard. Pass what the op needs as arguments."
            )
        return value

    def function(self, function: Any, bound: Mapping[str, Any], place: str) -> None:
        # Of a library's code only methods are read, and only for what they do with their own object.
        is_foreign = is_library(function)
        is_opaque = not bound or any(isinstance(value, torch.nn.Module | logging.Logger) for value in bound.values())
        if not isinstance(function, types.FunctionType) or (is_foreign and (is_opaque or not place)):
            self.pending += [(function, place, "the body"), *((value, place, name) for name, value in bound.items())]
            return
        if not self.is_new("function", function, *bound.values()):
            return
        code = function.__code__
        reads, cells = reads_of(code), dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        place = f"{code.co_filename}:{code.co_firstlineno}, in {code.co_name}: "
        self.names |= reads.attributes
        self.read("attribute", function, "__code__", place, code.co_name)  # which a notebook's autoreload swaps
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) and not is_foreign:
                self.pending.append((self.read("attribute", function, name, place, name), place, "a default argument"))
        if "__class__" in cells:  # super() passes `self` on without naming it
            self.pending += [(value, place, name) for name, value in bound.items()]
        for chain in reads.chains:
            text = chain.root
            if is_foreign and (chain.scope != "local" or text not in bound):
                continue
            if chain.scope == "module":
                value = _imported(text)
                if text in CHANGING_MODULES:
                    refuse_changing(place, text)
            elif chain.scope == "global":
                value = self.read("entry", function.__globals__, text, place, text)
                value = getattr(builtins, text, None) if value is MISSING else value
            elif text in cells:
                value = self.read("attribute", cells[text], "cell_contents", place, text)
            else:
                value = bound.get(text)
            for name in chain.attributes:
                if isinstance(value, list | set | collections.deque) and name in _WRITE_ONLY:
                    value = None
                if (isinstance(value, (*_ATOMS, torch.Tensor)) or value is MISSING) and not _has_own(value, name):
                    break
                value, text = self.attribute(value, name, place, text), f"{text}.{name}"
            self.pending.append((value, place, text))

    def attribute(self, owner: Any, name: str, place: str, text: str) -> Any:
        """Guard `owner.name`, and return it if it is state in its turn."""
        text = f"{text}.{name}"
        if isinstance(owner, types.ModuleType | type) and is_library(owner):
            return getattr(owner, name, None)
        found = inspect.getattr_static(owner, name, MISSING)
        is_own = isinstance(owner, type | types.ModuleType) or name in getattr(owner, "__dict__", ())
        is_method = isinstance(found, types.FunctionType | staticmethod | property)
        if isinstance(found, staticmethod) and is_own:
            self.read("attribute", owner, name, place, text)
        if is_method and not is_own and not is_library(type(owner)):
            self.read("attribute", owner, "__class__", place, text)
            self.read("attribute", type(owner), name, place, text)
        if isinstance(found, classmethod | staticmethod):
            self.pending += [
                (found.__func__, place, text),
                (owner if isinstance(found, classmethod) else None, place, text),
            ]
        elif is_own or not hasattr(found, "__get__") or isinstance(found, types.MemberDescriptorType):
            return self.read("attribute", owner, name, place, text)
        elif isinstance(found, types.FunctionType | property | functools.cached_property) or _body_of(found):
            if isinstance(getattr(owner, "__dict__", None), dict) and not isinstance(found, property):
                self.read("entry", owner.__dict__, name, place, text)  # an instance may come to hide its class's method
            # Every version in the class's ancestry, because super() may reach any.
            for kind in type(owner).__mro__:
                if name in vars(kind):
                    self.method(owner, kind, name, place, text)
        else:
            self.pending += [(owner, place, text), (getattr(owner, name, None), place, text)]
        return None

    def method(self, owner: Any, kind: type, name: str, place: str, text: str) -> None:
        found = vars(kind)[name]
        if isinstance(found, types.FunctionType) and not is_library(kind):
            self.read("attribute", kind, name, place, text)
        function = found.fget if isinstance(found, property) else getattr(found, "func", found)
        if isinstance(function, types.FunctionType) and function.__code__.co_argcount:
            self.function(function, {function.__code__.co_varnames[0]: owner}, place)
        else:
            self.pending += [(function, place, text), (owner, place, text)]

    def escape(self, value: Any, place: str, text: str) -> None:
        if isinstance(value, (*_ATOMS, torch.Tensor)) or not self.is_new("value", value):
            return
        refuse_unguardable(value, place, text)
        self.any_name |= any(value is builtin for builtin in _BY_COMPUTED_NAME)
        self.any_name |= isinstance(value, operator.attrgetter)
        inside: list[Any] = []
        if (body := _body_of(value)) is not None:
            inside = [
                body.function,
                self.read("attribute", body, "backward", place, text),
                getattr(value, "__self__", None),
            ]
        elif isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            self.function(value.__func__, {value.__func__.__code__.co_varnames[0]: value.__self__}, place)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            inside = [getattr(value, "__func__", None), value.__self__]
        elif isinstance(value, weakref.ref):
            inside = [value()]
        elif isinstance(value, functools.partial):
            inside = [value.func, value.args, value.keywords]
        elif isinstance(value, types.FunctionType):
            if not is_library(value):
                self.function(value, {}, place)
            inside = [vars(value)] if vars(value) else []  # `__wrapped__`, a dispatch registry, or a user's attributes
        elif isinstance(value, np.ndarray):
            if value.nbytes > MOST_ARRAY_BYTES:
                raise TraceError(
                    f"{place}the NumPy array `{text}` is too large to guard. Make it a tensor outside the op."
                )
            self.read("bytes", value, None, place, text)
        elif not (isinstance(value, types.ModuleType | type) and is_library(value)):
            self._contents(value, place, text)
            self._instance(value, place, text)
        self.pending += [(item, place, text) for item in inside]

    def _contents(self, value: Any, place: str, text: str) -> None:
        if isinstance(value, dict | set | frozenset | types.MappingProxyType | MappingView) or value is os.environ:
            members = self.read("members", value, None, place, text)
            is_mapping = isinstance(value, Mapping)
            items = [(key, self.read("item", value, key, place, text) if is_mapping else key) for key in members]
        elif isinstance(value, list | tuple | collections.deque | bytearray | array.array):
            length = self.read("length", value, None, place, text)
            items = [(position, self.read("item", value, position, place, text)) for position in range(length)]
        else:
            return
        self.pending += [(item, place, f"{text}[{key!r}]") for key, item in items]

    def _instance(self, value: Any, place: str, text: str) -> None:
        if type(value) in (dict, list, tuple, set, collections.OrderedDict):
            return
        self.holders.append((value, place, text, set()))
        self.pending.append((inspect.getattr_static(value, "__wrapped__", None), place, text))
        if isinstance(value, torch.nn.Module):  # it may be called, and PyTorch's own layers are not searched
            self.names.add("forward")
            state = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
            for name in [name for name in vars(value) if name in state or (name[0] != "_" and is_library(type(value)))]:
                self.pending.append((self.read("attribute", value, name, place, f"{text}.{name}"), place, text))
        for kind in value.__mro__ if isinstance(value, type) else type(value).__mro__:
            for name, found in vars(kind).items():
                is_used = name in _LIBRARY_PROTOCOL if is_library(kind) else name.startswith("__")
                if is_used and isinstance(found, types.FunctionType) and value is not os.environ:
                    if isinstance(value, type):
                        self.pending.append((found, place, text))
                    elif name not in _NOT_CALLED_BY_USE:
                        self.method(value, kind, name, place, text)


def _body_of(value: Any) -> Body | None:
    """If the value is an op."""
    body = inspect.getattr_static(value.__func__ if type(value).__name__ == "BoundOp" else value, "_body", None)
    return body if isinstance(body, Body) else None


def _imported(name: str) -> Any:
    """A module that the body is about to import, so that what it reads there is guarded from the first call."""
    try:
        return importlib.import_module(name)
    except (ImportError, ValueError):
        return None


def _has_own(value: Any, name: str) -> bool:
    return isinstance(value, torch.Tensor) and name in vars(value)


def _may_have(holder: Any, name: str) -> bool:
    is_declared = inspect.getattr_static(holder, name, MISSING) is not MISSING
    return is_declared or (hasattr(type(holder), "__getattr__") and isinstance(holder, torch.nn.Module))
