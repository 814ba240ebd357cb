"""Seeing which functions one thread enters or calls, beside any debugger, profiler or coverage tool."""

import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

Entered = Callable[[FrameType], None]
Called = Callable[[FrameType, BuiltinFunctionType], None]  # with the frame that calls a function written in C

_PACKAGE = __name__.partition(".")[0] + "."
_LIBRARY = _PACKAGE + "library."  # bodies, which may be given a user's objects


def _is_own(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__")
    return type(name) is str and name.startswith(_PACKAGE) and not name.startswith(_LIBRARY)


class HookWatch:
    """Through `sys.setprofile`, or `sys.settrace` if a profiler written in C, which cannot be called, is running.

    A hook slows every function down, so the tracer pauses the watch while it does its own work.
    """

    def __init__(self, entered: Entered, called: Called) -> None:
        self._entered, self._called = entered, called
        self._profiles = sys.getprofile() is None or callable(sys.getprofile())
        self._get: Any = sys.getprofile if self._profiles else sys.gettrace
        self._set: Any = sys.setprofile if self._profiles else sys.settrace
        self.sees_calls = self._profiles
        self._other: Any = self._get()
        self._hook = self._event
        self._is_on = False
        self.is_complete = True  # False once another tool has taken the hook

    def resume(self) -> None:
        if (other := self._get()) is not self._hook:
            self._other, self._is_on = other, True
            self._set(self._hook)

    def pause(self) -> None:
        if self._get() is self._hook:
            self._set(self._other)
        elif self._is_on:
            self.is_complete = False
        self._is_on = False

    start, stop = resume, pause

    def _event(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "call" and not _is_own(frame):
            self._entered(frame)
        elif event == "c_call":
            self._called(frame, argument)
        if self._other is None:
            return None
        local = self._other(frame, event, argument)
        if not self._profiles:
            self._set(self._hook)  # coverage.py puts itself back whenever it is called
        return local


class MonitoringWatch:
    """Through `sys.monitoring`, where each of Opwright's own functions is reported only once."""

    is_complete = sees_calls = True

    def __init__(self, entered: Entered, called: Called, tool: int) -> None:
        self._entered, self._called = entered, called
        events = _MONITORING.events
        self._callbacks = {events.PY_START: self._event, events.PY_RESUME: self._event, events.CALL: self._call}
        self._tool = tool
        self._thread = threading.get_ident()
        self._is_on = False

    def start(self) -> None:
        _MONITORING.use_tool_id(self._tool, "opwright")
        for event, callback in self._callbacks.items():
            _MONITORING.register_callback(self._tool, event, callback)
        _MONITORING.set_events(self._tool, sum(self._callbacks))
        self._is_on = True

    def resume(self) -> None:
        self._is_on = True

    def pause(self) -> None:
        self._is_on = False

    def stop(self) -> None:
        self._is_on = False
        if _MONITORING.get_tool(self._tool) == "opwright":
            _MONITORING.set_events(self._tool, 0)
            for event in self._callbacks:
                _MONITORING.register_callback(self._tool, event, None)
            _MONITORING.free_tool_id(self._tool)

    def _event(self, code: CodeType, offset: int) -> Any:
        frame = sys._getframe(1)
        if _is_own(frame):
            return _MONITORING.DISABLE
        if self._is_on and threading.get_ident() == self._thread:
            self._entered(frame)
        return None

    def _call(self, code: CodeType, offset: int, function: Any, first: Any) -> Any:
        frame = sys._getframe(1)
        if _is_own(frame):
            return _MONITORING.DISABLE
        if self._is_on and type(function) is BuiltinFunctionType and threading.get_ident() == self._thread:
            self._called(frame, function)
        return None


Watch = HookWatch | MonitoringWatch
_MONITORING: Any = getattr(sys, "monitoring", None)  # since Python 3.12
_UNASSIGNED_TOOLS = (4, 3)


def watch(entered: Entered, called: Called) -> Watch:
    """It does nothing until it is started. Stopping it twice does no harm."""
    for tool in _UNASSIGNED_TOOLS if _MONITORING else ():
        if _MONITORING.get_tool(tool) is None:
            return MonitoringWatch(entered, called, tool)
    return HookWatch(entered, called)
