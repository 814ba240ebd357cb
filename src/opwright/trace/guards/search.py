"""Finding the Python state that some code can read, from its bytecode and the objects that it starts with.

A chain such as `config.layer.scale` is followed exactly. An object that is passed on or kept in a variable escapes
that analysis, and is then guarded for every attribute name that any of the code mentions.

The search starts before a trace, with the body and the helpers that it names. `guards.observer` carries it on with
each function that the trace really enters. Until then a helper is idle, and nothing that it reads is refused.
"""

import array
import builtins
import collections
import contextlib
import contextvars
import enum
import functools
import gc
import importlib
import importlib.util
import inspect
import logging
import operator
import os
import sys
import types
import weakref
from collections.abc import Iterable, Mapping, MappingView
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from opwright.errors import TraceError
from opwright.torch_internals import GLOBAL_MODULE_HOOKS, MODULE_TABLES, starts_dynamo
from opwright.trace.body import Body
from opwright.trace.guards.bytecode import Import, Namespace, names_in_template, reads_of
from opwright.trace.guards.kinds import (
    ATOMS,
    MOST_ARRAY_BYTES,
    ancestry,
    body_of,
    is_atom,
    is_code,
    is_function,
    is_public,
    is_real_tensor,
    is_small_buffer,
    is_stored,
    is_users,
    make_real,
    may_have,
)
from opwright.trace.guards.memo import Memoised, results_of, table_of
from opwright.trace.guards.paths import Path, Use
from opwright.trace.guards.unguardable import (
    CHANGING_MODULES,
    is_installed,
    is_library,
    is_library_module,
    is_unguardable,
    package_of,
    refuse_changing,
    refuse_unguardable,
)
from opwright.trace.state import MISSING, READERS, UNREADABLE, Read, ReadKind, State
from opwright.trace.symbolic import Symbolic

MOST_READS = 20_000
_NEWEST_ENTRIES = 8  # of a memoised function are guarded, which shows when it has been cleared

_PLAIN_CONTAINERS = (dict, list, tuple, set, frozenset, collections.OrderedDict, torch.Size)
_CONSTANTS = {"pi", "e", "tau", "inf", "nan", "__name__"}
_OF_EVERY_MODULE = {name for name in vars(torch.nn.Module()) if name.startswith("_")}
_TENSOR_CLASS = "Parameter"  # code that names it, or another subclass, may ask which a tensor is
_RUN_BY_APPLY = ("forward", "setup_context", "backward", "vjp")
_WRITE_ONLY = {"append", "add", "extend"}
_BY_COMPUTED_NAME = (getattr, hasattr, vars, dir, AttributeError, operator.attrgetter, operator.methodcaller)
_COMPUTES_NAMES = {"__getattribute__", "__match_args__"}
_LIBRARY_PROTOCOL = {"__getitem__", "__contains__", "__iter__", "__len__", "__getattr__"}
_NOT_CALLED_BY_USE = {"__init__", "__new__", "__post_init__", "__repr__", "__del__", "__setstate__", "__getstate__"}
_WRITES_LOGS = (logging.Handler, logging.Manager)  # which bear on no result, and lead to streams and to every logger
_WRAPPERS = (slice, property, staticmethod, classmethod, operator.itemgetter, operator.methodcaller)


@dataclass(eq=False)
class _Holder:
    """An object that has escaped."""

    value: Any
    path: Path
    looked_up: set[tuple[str, bool]] = field(default_factory=set)  # and whether only idle code had named it


class StateSearch:
    """`arguments` are those of the call that are neither tensors nor floats, by parameter name.

    `early` are reads to make now, though only the trace will lead to them: by then the body may have changed them.
    """

    def __init__(self, body: Body, arguments: Mapping[str, Any], early: Iterable[Read] = ()) -> None:
        self.reads: list[Read] = []
        self.functions: dict[types.CodeType, list[types.FunctionType]] = {}  # all that were reached
        self.searched: set[types.CodeType] = set()  # users' code, nested functions included
        self.packages: set[str] = set()  # that this code is in
        self.memoised: list[tuple[Any, Path]] = []
        self.reaches_script = False  # which reads sizes behind the tracer's back
        self.reaches_dynamo = False  # which would go on to compile the tracer
        self.refused_if_called: dict[Any, Path] = {}  # functions written in C, which a watch sees being called
        self._is_watched = True
        self._state = State()
        self._pending: list[tuple[Any, Path]] = []  # values that escape
        self._names: set[str] = set()
        self._idle_names: set[str] = set()
        self._words: set[str] = set()
        self._helpers: list[tuple[Any, Mapping[str, Any], Path]] = []  # that were searched as idle
        self._any_name = False
        self._holders: list[_Holder] = []
        self._progress = 0, 0, 0, False
        self._looked_at = 0  # how many holders have been looked at under every name so far
        self._reached: dict[int, Any] = {}
        self._early: dict[tuple[Any, ...], bool] = {}  # and whether a trace has since led to each
        self._seen: dict[Any, Any] = {}
        self.function(body.function, arguments, Path("", "the body"), is_running=True)
        if body.backward is not None:
            self.escape(body.backward, Path("", "the backward"))
            for name, value in arguments.items():
                self.escape(value, Path("", name))
        self.finish()
        for read in early:
            self._read(read.kind, read.owner, read.key, Path("", read.description))
            self._early[_identity(read.kind, read.owner, read.key)] = False
        self._late = len(self.reads)

    def unsteady(self) -> list[Read]:
        """Just after a trace: the reads that the next search must make early, as the body changes them for a while."""
        again = [read for read in self.reads if self._early.get(_identity(read.kind, read.owner, read.key))]
        return again + [read for read in self.reads[self._late :] if not read.holds()]

    @property
    def state(self) -> State:
        """Reads are only ever added, so a tensor keeps its slot."""
        if len(self._state.reads) != len(self.reads):
            self._state = State(list(self.reads))
        return self._state

    def has_reached(self, value: Any) -> bool:
        return id(value) in self._reached

    def escape(self, value: Any, path: Path) -> None:
        self._pending.append((value, path))

    def finish(self) -> None:
        """Follow everything that has escaped, under every name."""
        while True:
            while self._pending:
                self._follow(*self._pending.pop())
            progress = len(self._names), len(self._idle_names), len(self._words), self._any_name
            if progress != self._progress:
                self._progress, self._looked_at = progress, 0
            if self._looked_at == len(self._holders):
                return
            for holder in self._holders[self._looked_at :]:
                self._look_up_names(holder)
                self._looked_at += 1

    def take_all_for_running(self) -> None:
        """For a trace that no watch sees all of, such as one that hands work to another thread."""
        self._is_watched = False
        self._pending += self.refused_if_called.items()
        self.finish()
        while self._helpers:
            function, bound, path = self._helpers.pop()
            self.function(function, bound, Path(path.place, path.text, path.use), is_running=True)
            self.finish()

    def function(self, function: Any, bound: Mapping[str, Any], path: Path, is_running: bool = False) -> None:
        """`bound` are the arguments that are known."""
        # Of a library's code only methods are read, and only for what they do with their own object.
        is_foreign = is_library(function)
        is_opaque = not bound or any(isinstance(value, torch.nn.Module | logging.Logger) for value in bound.values())
        if not isinstance(function, types.FunctionType) or (is_foreign and (is_opaque or not path.place)):
            self._pending += [(function, path), *((value, path.named(name)) for name, value in bound.items())]
            return
        is_helper = self._is_watched and not is_running and not is_foreign
        path = path.idle() if is_helper else path
        if not self._is_new("function", path.use, path.is_idle, function, *bound.values()):
            return
        self._helpers += [(function, bound, path)] * is_helper
        self._note_function(function)
        code = function.__code__
        if is_helper and is_installed(code.co_filename):  # a package's idle code can lead to all the rest of it
            return
        path = Path.into(code, path.use, path.is_idle)
        self._read(ReadKind.ATTRIBUTE, function, "__code__", path)  # which a notebook's autoreload swaps
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name) and not is_foreign:
                self.escape(self._read(ReadKind.ATTRIBUTE, function, name, path), path.named("a default argument"))
        if is_foreign:
            self._names_for(path).update(reads_of(code).attributes)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.code(code, function.__globals__, cells, bound, path)

    def code(
        self,
        code: types.CodeType,
        namespace: dict[str, Any],
        cells: Mapping[str, Any],
        bound: Mapping[str, Any],
        path: Path,
    ) -> None:
        reads, is_foreign = reads_of(code), is_library_module(namespace.get("__name__"))
        if not is_foreign:
            self.searched |= {code, *reads.codes}
            self.packages.add(package_of(namespace))
            self._names_for(path).update(reads.attributes)
            self._words |= reads.words
            self._any_name |= not path.is_idle and not _COMPUTES_NAMES.isdisjoint(reads.attributes)
            for statement in reads.imports:
                self.imported(statement, namespace.get("__package__"), path)
        if "__class__" in code.co_freevars:  # super() passes `self` on without naming it
            self._pending += [(value, path.named(name)) for name, value in bound.items()]
        for chain in reads.chains:
            step = path.named(chain.root)
            if chain.scope is Namespace.LOCAL and (chain.root in bound or not is_foreign):
                is_cell = chain.root in cells
                value = self._cell(cells[chain.root], step) if is_cell else bound.get(chain.root)
            elif not is_foreign:
                value = self._global(namespace, chain.root, step)
            else:
                continue
            for name in chain.attributes:
                if isinstance(value, list | set | collections.deque) and name in _WRITE_ONLY:
                    value = None
                if is_atom(value) or (isinstance(value, torch.Tensor) and not is_users(value, name)):
                    break
                value, step = self._attribute(value, name, step), step.then(f".{name}")
            is_seen = chain.is_called and type(value) is types.BuiltinFunctionType and not is_foreign
            if is_seen and self._is_watched and is_unguardable(value):  # its branch may not be taken
                self.refused_if_called[value] = Path(step.place, step.text)
            else:
                self.escape(value, step)

    def imported(self, statement: Import, package: str | None, path: Path) -> None:
        """Import now what the code is about to, so that what it reads there is guarded from the first call."""
        try:
            name = importlib.util.resolve_name(statement.module, package)
            module = importlib.import_module(name)
        except (ImportError, ValueError):
            return
        if name in CHANGING_MODULES and path.use is Use.NAMED and not path.is_idle:
            refuse_changing(path.place, name)
        for member in statement.names:
            if hasattr(module, "__path__") and not hasattr(module, member):
                self.imported(Import(f"{name}.{member}", ()), None, path)
        if not is_library(module):
            for each in [name] if statement.names else [name, name.partition(".")[0]]:
                self.escape(self._read(ReadKind.ENTRY, sys.modules, each, path.named(each)), path.named(each))

    def method_entered(self, owner: Any, code: types.CodeType, path: Path) -> None:
        """Guard the name under which a method was found, since the code may have computed it."""
        if self._any_name:
            for kind in ancestry(owner):
                for name, found in list(vars(kind).items()):
                    if type(found) is types.FunctionType and found.__code__ is code:
                        self._attribute(owner, name, path)

    def whole(self, value: Any, path: Path) -> None:
        """Guard every attribute, for an object that a library copies, prints or otherwise takes apart."""
        if self._is_new("whole", value) and not isinstance(value, type | types.ModuleType | torch.Tensor):
            names = self._all_names(value, path)
            for name in sorted(names - _OF_EVERY_MODULE if isinstance(value, torch.nn.Module) else names):
                self.escape(self._attribute(value, name, path), path.then(f".{name}"))

    def remembered(self, function: Any, path: Path) -> None:
        """Guard what a memoised function holds now."""
        table = table_of(function)
        for key, entry in list(table.items())[-_NEWEST_ENTRIES:]:
            if self._is_new("entry", table, key, entry):
                self._read(ReadKind.REMEMBERED, table, (key, entry), path.named(f"the cache of {path.text}"))
        self._kept(results_of(function), path.then("()").at_most(Use.LIKELY))

    def _names_for(self, path: Path) -> set[str]:
        return self._idle_names if path.is_idle else self._names

    def _is_new(self, *key: Any) -> bool:
        identity = _identity(*key)
        return identity not in self._seen and self._seen.setdefault(identity, key) is key

    def _read(self, kind: ReadKind, owner: Any, key: Any, path: Path) -> Any:
        try:
            value = READERS[kind](owner, key)
        except UNREADABLE:
            return MISSING
        make_real(value)
        if self._is_new(kind, owner, key):
            self.reads.append(Read(kind, owner, key, value, path.text))
        elif self._early and _identity(kind, owner, key) in self._early:
            self._early[_identity(kind, owner, key)] = True
        if len(self.reads) > MOST_READS:
            raise TraceError(
                f"{path.place}`{path.text}` holds over {MOST_READS:,} values to guard. "
                "Pass what the op needs as arguments."
            )
        return value

    def _note_function(self, function: types.FunctionType) -> None:
        if self._is_new("code", function):
            self.functions.setdefault(function.__code__, []).append(function)

    def _cell(self, cell: Any, path: Path) -> Any:
        return self._read(ReadKind.ATTRIBUTE, cell, "cell_contents", path)

    def _global(self, namespace: dict[str, Any], name: str, path: Path) -> Any:
        value = self._read(ReadKind.ENTRY, namespace, name, path)
        if value is not MISSING:
            return value
        value = getattr(builtins, name, None)
        is_standard = callable(value) and is_library(value)
        return value if is_standard else self._read(ReadKind.ENTRY, vars(builtins), name, path)

    def _attribute(self, owner: Any, name: str, path: Path) -> Any:
        """Guard `owner.name`, and return it if it is state in its turn."""
        whole, path = path, path.then(f".{name}")
        if isinstance(owner, types.ModuleType | type) and is_library(owner):
            is_setting = type(vars(owner).get(name)) in (bool, int, float, str) and name not in _CONSTANTS
            return self._read(ReadKind.ATTRIBUTE, owner, name, path) if is_setting else getattr(owner, name, None)
        self._reached[id(owner)] = owner
        kind, found = type(owner), inspect.getattr_static(owner, name, MISSING)
        is_own = isinstance(owner, type | types.ModuleType) or name in getattr(owner, "__dict__", ())
        if not hasattr(type(found), "__get__") or isinstance(found, types.MemberDescriptorType):
            return self._read(ReadKind.ATTRIBUTE, owner, name, path)
        is_hidden = is_own and not isinstance(owner, type) and not inspect.isdatadescriptor(found)
        is_callable = isinstance(found, types.FunctionType | Memoised) or body_of(found)
        if is_hidden or (isinstance(owner, type) and is_callable):
            return self._read(ReadKind.ATTRIBUTE, owner, name, path)

        # A descriptor. Guard which one is found, and then what it can read.
        self._class(owner, whole)
        kinds = (*owner.__mro__, *kind.__mro__) if isinstance(owner, type) else kind.__mro__
        versions = self._versions(kinds, name, path)
        if isinstance(getattr(owner, "__dict__", None), dict) and not inspect.isdatadescriptor(found):
            self._read(ReadKind.ENTRY, owner.__dict__, name, path)  # an instance may come to hide its class's method
        if isinstance(found, classmethod | staticmethod):
            self._pending += [(found.__func__, path), (owner if isinstance(found, classmethod) else None, whole)]
        elif isinstance(found, types.FunctionType | property | functools.cached_property) or body_of(found):
            for version in versions:
                self._method(owner, version, path)
        elif isinstance(found, types.GetSetDescriptorType) and is_stored(owner, name):
            self.escape(owner, whole)
            return self._read(ReadKind.ATTRIBUTE, owner, name, path)
        else:
            self.escape(owner, whole)
            if hasattr(found, "__dict__") or not is_library(type(found)):
                self.escape(found, path.at_most(Use.LIKELY))
            if is_library(type(found)):  # a user's descriptor may count its calls, and is followed when it runs
                self.escape(getattr(owner, name, None), path)
        return None

    def _class(self, value: Any, path: Path) -> None:
        if not is_library(type(value)) or isinstance(value, torch.nn.Module):
            self._read(ReadKind.CLASS, value, None, path.named(f"type({path.text})"))

    def _table(self, kind: type) -> Mapping[str, Any]:
        """One view of a class's dict, where `vars` makes a new one each time."""
        return self._seen.setdefault(("table", id(kind)), vars(kind))

    def _versions(self, kinds: Iterable[type], name: str, path: Path) -> list[Any]:
        """Every definition of a name in a class's ancestry, because super() may reach any."""
        versions: list[Any] = []
        for kind in kinds:
            is_here = name in vars(kind)
            if not is_library(kind) and (is_here or not versions):
                self._read(ReadKind.ENTRY, self._table(kind), name, path)
            versions += [vars(kind)[name]] if is_here else []
        return versions

    def _method(self, owner: Any, found: Any, path: Path) -> None:
        function = found.fget if isinstance(found, property) else getattr(found, "func", found)
        if isinstance(function, types.FunctionType) and function.__code__.co_argcount:
            self.function(function, {function.__code__.co_varnames[0]: owner}, path)
        else:
            self._pending += [(function, path), (owner, path)]

    def _look_up_names(self, holder: _Holder) -> None:
        value, names = holder.value, self._names
        if isinstance(value, torch.Tensor) and (_TENSOR_CLASS in names or not is_library(type(value))):
            self._read(ReadKind.CLASS, value, None, holder.path)
        if isinstance(value, type) and "__subclasses__" in names:
            self.escape(self._read(ReadKind.SUBCLASSES, value, None, holder.path), holder.path.at_most(Use.LIKELY))
        computed: set[str] = set()
        if self._any_name:
            own = getattr(value, "__dict__", ())
            names = names.union(name for name in own if is_public(name) and not isinstance(value, torch.Tensor))
            computed = self._all_names(value, holder.path) | self._words
        for name in sorted(names | self._idle_names | computed):
            is_idle = holder.path.is_idle or name not in names
            if (name, is_idle) in holder.looked_up:
                continue
            holder.looked_up.add((name, is_idle))
            if may_have(value, name):
                path = holder.path.idle() if is_idle else holder.path
                path = path if name in names or name in self._idle_names else path.at_most(Use.POSSIBLE)
                self.escape(self._attribute(value, name, path), path.then(f".{name}"))
                self._hidden_data(value, name, path.then(f".{name}").at_most(Use.LIKELY))

    def _hidden_data(self, value: Any, name: str, path: Path) -> None:
        """Guard the class attributes that another of the same name hides, and `type()` or `super()` may reach."""
        kinds = [kind for kind in ancestry(value) if name in vars(kind) and not is_library(kind)]
        is_own = not isinstance(value, type) and name in getattr(value, "__dict__", ())
        for kind in kinds if is_own else kinds[1:]:
            if not is_code(vars(kind)[name]):
                self.escape(self._read(ReadKind.ATTRIBUTE, kind, name, path), path)

    def _all_names(self, value: Any, path: Path) -> set[str]:
        """Those of an object's data, and a guard against any being added. Its methods are followed when they run."""
        names = set()
        if isinstance(getattr(value, "__dict__", None), dict):
            names.update(self._read(ReadKind.NAMES, value, None, path))
        for kind in ancestry(value):
            if not is_library(kind):
                self._read(ReadKind.NAMES, kind, None, path)
                names.update(name for name, found in vars(kind).items() if not is_code(found))
        return set(filter(is_public, names))

    def _follow(self, value: Any, path: Path) -> None:
        if type(value) is str and "{" in value:
            self._names.update(names_in_template(value))
        if is_atom(value) or isinstance(value, (Symbolic, *_WRITES_LOGS)) or value is sys.stdout or value is sys.stderr:
            return
        if isinstance(value, logging.Logger):
            path = path.at_most(Use.POSSIBLE)
        if isinstance(value, (*ATOMS, torch.Tensor)):
            path = path.at_most(Use.LIKELY)
        if isinstance(value, torch.Tensor):
            if self._is_new("value", path.is_idle, value):
                self._holders.append(_Holder(value, path))
            return
        if not self._is_new("value", path.use, path.is_idle, value):
            return
        if is_unguardable(value):
            if not path.is_idle and (path.use is Use.NAMED or (path.use is Use.LIKELY and not is_function(value))):
                refuse_unguardable(value, path.place, path.text)
            return
        self._any_name |= not path.is_idle and any(value is builtin for builtin in _BY_COMPUTED_NAME)
        if isinstance(value, operator.attrgetter | operator.methodcaller):
            self._any_name = True
            self._words.update(word for part in gc.get_referents(value) if type(part) is str for word in [part])
        if isinstance(value, type) and issubclass(value, torch.Tensor) and value is not torch.Tensor:
            self._names.add(_TENSOR_CLASS)
        if isinstance(value, types.ModuleType | type) and is_library(value):
            return
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):
            self._names.update(_RUN_BY_APPLY)
        self._reached[id(value)] = value
        self.reaches_script |= isinstance(value, torch.jit.ScriptFunction | torch.ScriptMethod | torch.jit.ScriptModule)
        self.reaches_dynamo |= starts_dynamo(value)
        inside: list[Any] = []
        if value is sys.modules:
            self._modules(path.at_most(Use.LIKELY))
        elif (body := body_of(value)) is not None:
            backward = self._read(ReadKind.ATTRIBUTE, body, "backward", path)
            inside = [body.function, backward, getattr(value, "__self__", None)]
        elif isinstance(value, types.MethodType) and isinstance(value.__func__, types.FunctionType):
            self._method(value.__self__, value.__func__, path)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
            inside = [getattr(value, "__func__", None), value.__self__]
        elif isinstance(value, weakref.ref):
            self._read(ReadKind.REFERENT, value, None, path)
            inside = [value()]
        elif isinstance(value, contextvars.ContextVar):
            inside = [self._read(ReadKind.CONTEXT, value, None, path)]
            with contextlib.suppress(LookupError):
                self._kept([contextvars.Context().run(value.get)], path)  # its default
        elif isinstance(value, functools.partial):
            inside = [value.func, value.args, value.keywords]
        elif isinstance(value, types.CellType):
            inside = [self._cell(value, path)]
        elif isinstance(value, _WRAPPERS):
            inside = gc.get_referents(value)
        elif isinstance(value, types.FunctionType):
            inside = [vars(value)] if vars(value) else []  # `__wrapped__`, a dispatch registry, or a user's attributes
            self._function_value(value, path)
        elif isinstance(value, np.ndarray):
            self._array(value, path)
        else:
            self._contents(value, path)
            self._instance(value, path)
        self._pending += [(item, path) for item in inside]

    def _modules(self, path: Path) -> None:
        """Of `sys.modules`, those that the code names, and all that are not installed packages."""
        for name in sorted(self._words):
            self.escape(self._read(ReadKind.ENTRY, sys.modules, name, path), path.named(name))
        for name, module in list(sys.modules.items()):
            if type(module) is types.ModuleType and not is_installed(str(vars(module).get("__file__"))):
                self.escape(module, path.named(name))

    def _function_value(self, function: types.FunctionType, path: Path) -> None:
        if is_library(function):
            return
        self._note_function(function)
        self._holders.append(_Holder(function, path))
        if path.use is Use.NAMED:  # any other waits until it is entered
            self.function(function, {}, path)

    def _array(self, value: np.ndarray, path: Path) -> None:
        if value.nbytes > MOST_ARRAY_BYTES:
            if path.use is not Use.POSSIBLE and not path.is_idle:
                raise TraceError(
                    f"{path.place}the NumPy array `{path.text}` is too large to guard. Make it a tensor outside the op."
                )
            return
        self._read(ReadKind.ARRAY, value, None, path)
        if value.dtype.hasobject:  # its bytes are addresses, which must not be used again for other objects
            self.escape(self._read(ReadKind.ITEM, (tuple(value.ravel().tolist()),), 0, path), path.then("[...]"))
        if type(value) is not np.ndarray:
            self._holders.append(_Holder(value, path))

    def _kept(self, values: Iterable[Any], path: Path) -> None:
        """For values that their owner gives no way to read."""
        for value in values:
            make_real(value)
            if is_real_tensor(value) and self._is_new("kept", value):
                self._read(ReadKind.ITEM, (value,), 0, path)
            self.escape(value, path)

    def _contents(self, value: Any, path: Path) -> None:
        if isinstance(value, dict | set | frozenset | types.MappingProxyType | MappingView) or value is os.environ:
            members = self._read(ReadKind.MEMBERS, value, None, path)
            self._pending += [
                (member, path.at_most(Use.POSSIBLE) if isinstance(value, Mapping) else path) for member in members
            ]
            keys = members if isinstance(value, Mapping) else ()
        elif type(value) in (tuple, torch.Size):  # which cannot change
            keys = [position for position, item in enumerate(value) if not is_atom(item)]
        elif isinstance(value, list | tuple | collections.deque | bytearray | array.array):
            keys = range(self._read(ReadKind.LENGTH, value, None, path))
        else:
            if is_small_buffer(value):
                self._read(ReadKind.BUFFER, value, None, path)
            return
        for key in keys:
            step = path.then(f"[{key!r}]" if is_atom(key) else "[...]")
            self.escape(self._read(ReadKind.ITEM, value, key, step), step)

    def _instance(self, value: Any, path: Path) -> None:
        if type(value) in _PLAIN_CONTAINERS:
            return
        self._holders.append(_Holder(value, path))
        self._class(value, path)
        self.escape(inspect.getattr_static(value, "__wrapped__", None), path)
        if isinstance(value, Memoised) and self._is_new("memoised", path.is_idle, value):
            self.memoised.append((value, path))
        if isinstance(value, collections.defaultdict):
            self.escape(self._read(ReadKind.ATTRIBUTE, value, "default_factory", path), path.at_most(Use.POSSIBLE))
        if isinstance(value, torch.nn.Module):
            self._module(value, path)
        if isinstance(value, BlockMask):  # the tracer reads it, unwatched
            self.whole(value, path)
        kinds = ancestry(value)
        for kind in kinds:
            is_foreign = is_library(kind)
            if not is_foreign and not isinstance(value, torch.nn.Module | enum.Enum):
                self._read(ReadKind.LENGTH, self._table(kind), None, path)  # it may gain a special method
            for name, found in list(vars(kind).items()):
                is_used = name in _LIBRARY_PROTOCOL if is_foreign else name.startswith("__")
                if is_used and isinstance(found, types.FunctionType) and value is not os.environ:
                    if not is_foreign and (isinstance(value, type) or name not in _NOT_CALLED_BY_USE):
                        self._versions(kinds, name, path)
                    if isinstance(value, type):
                        self.escape(found, path)
                    elif name not in _NOT_CALLED_BY_USE:
                        self._method(value, found, path)

    def _module(self, module: torch.nn.Module, path: Path) -> None:
        """It may be called, which runs its hooks."""
        self._names.add("forward")
        is_foreign = is_library(type(module))
        for name in [name for name in vars(module) if name in MODULE_TABLES or (name[0] != "_" and is_foreign)]:
            step = path.then(f".{name}")
            self.escape(self._read(ReadKind.ATTRIBUTE, module, name, step), step)

    def global_hooks(self, path: Path) -> None:
        """Guard the hooks that run around every module."""
        for table in GLOBAL_MODULE_HOOKS:
            self.escape(table, path.named("a global module hook").at_most(Use.POSSIBLE))


def _identity(*parts: Any) -> tuple[Any, ...]:
    return tuple([part if type(part) is str else id(part) for part in parts])
