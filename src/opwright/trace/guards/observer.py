"""Carrying a search on with what a trace really does: each function that it enters, and its real arguments."""

import gc
import importlib
import inspect
import logging
import sys
import types
import weakref
from contextlib import ExitStack
from typing import Any

import torch

from opwright.errors import TraceError
from opwright.torch_internals import MODULE_CALL, private
from opwright.trace.guards.bytecode import Import, reads_of
from opwright.trace.guards.memo import give_plain_numbers, table_of
from opwright.trace.guards.paths import Path, Use
from opwright.trace.guards.search import StateSearch
from opwright.trace.guards.unguardable import (
    is_installed,
    is_library,
    is_library_module,
    package_of,
    refuse_unguardable,
)
from opwright.trace.guards.watch import watch
from opwright.trace.symbolic import Symbolic

# Library code that names one of these may read any attribute of what it is given.
_TAKES_APART = {"getattr", "vars", "dir", "__dict__", "__reduce_ex__", "__getattribute__"}
_BOOKKEEPING = ("importlib", "_frozen_importlib", "logging", "warnings", "opwright", "abc", "typing", "functools")

_HANDS_OVER = (  # to another thread or process
    ("threading", "start"),
    ("threading", "notify"),
    ("threading", "wait"),
    ("concurrent.futures._base", "result"),
    ("multiprocessing.pool", "get"),
)


class Observer:
    """Serves one trace, which runs inside `with observer`."""

    def __init__(self, search: StateSearch) -> None:
        self.watch = watch(self._entered, self._called)
        self._search = search
        self._seen: set[tuple[Any, ...]] = set()
        self._strangers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._refusal: TraceError | None = None
        self._stance: ExitStack | None = None
        self._follow_caches()
        self._cached = self._cache_entries()

    def __enter__(self) -> None:
        self._keep_dynamo_out()

    def __exit__(self, *error: object) -> None:
        if self._stance is not None:
            self._stance.close()

    def _keep_dynamo_out(self) -> None:
        if self._search.reaches_dynamo and self._stance is None:
            self._stance = ExitStack()
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))

    def tensors(self) -> list[torch.Tensor]:
        """Those of the state as far as it is known, by slot."""
        return [read.value for read in self._search.state.tensor_reads]

    @property
    def reaches_script(self) -> bool:
        return self._search.reaches_script

    @property
    def has_filled_a_cache(self) -> bool:
        return self._cache_entries() != self._cached

    def finish(self) -> None:
        """After the trace, guard what it left in caches, and the objects that it used and did not make."""
        if self._refusal is not None:
            raise self._refusal
        if not (self.watch.sees_calls and self.watch.is_complete):
            self._search.take_all_for_running()
        if self._strangers:
            gc.collect(1)  # those that the trace made may be in cycles
        for stranger in list(self._strangers.values()):
            self._search.escape(stranger, Path("", f"a {type(stranger).__name__}", Use.LIKELY))
        self._follow_caches()

    def _follow_caches(self) -> None:
        self._search.finish()
        for function, path in self._search.memoised:  # which may grow
            self._search.remembered(function, path)
            self._search.finish()

    def _cache_entries(self) -> set[int]:
        return {id(key) for function, _ in self._search.memoised for key in table_of(function)}

    def _entered(self, frame: types.FrameType) -> None:
        code, search = frame.f_code, self._search
        if self._refusal is not None or not code.co_flags & inspect.CO_OPTIMIZED:  # as a module's code is not
            return
        if any(code is getattr(function.__wrapped__, "__code__", None) for function, _ in search.memoised):
            give_plain_numbers(frame)
        count = code.co_argcount + code.co_kwonlyargcount
        variables = frame.f_locals
        arguments = {name: variables[name] for name in code.co_varnames[:count] if name in variables}
        known = {name: value for name, value in arguments.items() if search.has_reached(value)}
        module = frame.f_globals.get("__name__")
        if code is importlib.import_module.__code__:
            key: tuple[Any, ...] = (code, repr(arguments), _caller(frame))
        elif (module, code.co_name) in _HANDS_OVER:
            key = (code,)
        elif not is_library_module(module):
            if not self._matters(frame, arguments, known):
                return
            self._note_strangers(arguments)
            cells = [variables.get(name) for name in code.co_freevars] if code in search.functions else []
            key = (id(frame.f_globals), code, *map(id, known.values()), *map(id, cells))
        elif known and not str(module).startswith(_BOOKKEEPING):
            key = (code, *map(id, known.values()))
        else:
            return
        if key not in self._seen:
            self._seen.add(key)
            try:
                with private("without_functions")():
                    self._follow(frame, arguments, known)
                    search.finish()
                    self._keep_dynamo_out()
            except TraceError as error:  # raised from here, the body could catch it
                self._refusal = error

    def _called(self, frame: types.FrameType, function: Any) -> None:
        path = self._search.refused_if_called.get(function)
        if path and self._refusal is None and frame.f_code in self._search.searched:
            try:
                refuse_unguardable(function, Path.into(frame.f_code).place, path.text)
            except TraceError as error:
                self._refusal = error

    def _matters(self, frame: types.FrameType, arguments: dict[str, Any], known: dict[str, Any]) -> bool:
        """Imports, finalisers and whatever prints or logs run in a trace too, and have no bearing on its result."""
        code, search, first = frame.f_code, self._search, next(iter(arguments.values()), None)
        if code in search.searched:
            return True
        if code.co_name == "__del__" or first is sys.stdout or first is sys.stderr or _is_in_bookkeeping(frame, search):
            return False
        is_given = known or any(type(value) is Symbolic for value in arguments.values())
        return (
            bool(is_given)
            or code in search.functions
            or _caller(frame) in search.searched
            or package_of(frame.f_globals) in search.packages
            or not is_installed(code.co_filename)
        )

    def _note_strangers(self, arguments: dict[str, Any]) -> None:
        for value in arguments.values():
            kind = type(value)
            is_users = kind.__weakrefoffset__ and not issubclass(kind, torch.Tensor) and not is_library(kind)
            if is_users and not self._search.has_reached(value):
                self._strangers[id(value)] = value

    def _follow(self, frame: types.FrameType, arguments: dict[str, Any], known: dict[str, Any]) -> None:
        code, search = frame.f_code, self._search
        path = Path.into(code)
        if code is importlib.import_module.__code__:
            if _caller(frame) in search.searched:
                search.imported(Import(arguments["name"], ()), arguments["package"], path)
        elif (frame.f_globals.get("__name__"), code.co_name) in _HANDS_OVER:
            search.take_all_for_running()
        elif is_library_module(frame.f_globals.get("__name__")):
            self._follow_library(frame, known, path.at_most(Use.POSSIBLE))
        else:
            self._follow_users(frame, known, path)

    def _follow_users(self, frame: types.FrameType, known: dict[str, Any], path: Path) -> None:
        code, search = frame.f_code, self._search
        if code.co_argcount and code.co_varnames[0] in known:
            search.method_entered(known[code.co_varnames[0]], code, path)
        if code in search.functions:
            for function in [each for each in search.functions[code] if _may_be_running(each, frame)]:
                search.function(function, known, path, is_running=True)
        elif code in search.searched:  # a function that the trace made
            search.code(code, frame.f_globals, {}, known, path)
        else:  # a frame does not show its function, which holds the cells and the defaults
            functions = [each for each in gc.get_referrers(code) if isinstance(each, types.FunctionType)]
            use = Use.NAMED if known else Use.POSSIBLE  # it may be only a signal's handler, or the collector's
            for function in filter(lambda function: _may_be_running(function, frame), functions):
                search.function(function, known, path.at_most(use), is_running=True)

    def _follow_library(self, frame: types.FrameType, known: dict[str, Any], path: Path) -> None:
        code, search = frame.f_code, self._search
        if frame.f_globals is MODULE_CALL.__globals__:  # a module's tables are guarded already
            if code is MODULE_CALL.__code__:
                search.global_hooks(path)
            return
        known = {name: value for name, value in known.items() if not isinstance(value, logging.Logger)}
        search.code(code, frame.f_globals, {}, known, path)
        reads = reads_of(code)
        if not _TAKES_APART.isdisjoint({*reads.attributes, *(chain.root for chain in reads.chains)}):
            for name, value in known.items():
                search.whole(value, path.named(name))


def _caller(frame: types.FrameType) -> types.CodeType | None:
    return frame.f_back and frame.f_back.f_code


def _is_in_bookkeeping(frame: types.FrameType, search: StateSearch) -> bool:
    """Whether an import, a log record or a warning lies between a frame and the body's own code."""
    outer = frame.f_back
    while outer is not None and outer.f_code not in search.searched:
        package = package_of(outer.f_globals)
        if package in ("importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings"):
            return True
        if outer.f_code.co_name == "inline" and package == "opwright":  # the trace began here
            return False
        outer = outer.f_back
    return False


def _may_be_running(function: types.FunctionType, frame: types.FrameType) -> bool:
    variables, cells = frame.f_locals, zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    held = ((variables[name], gc.get_referents(cell)) for name, cell in cells if name in variables)
    return function.__globals__ is frame.f_globals and all(any(now is each for each in had) for now, had in held)
