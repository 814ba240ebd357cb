"""Refusing a step that keeps state in Python. It runs only once, so every step would see the first one's state."""

import gc
import types
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch

from opwright.trace.body import OWN_ATTRIBUTE
from opwright.trace.context import Unsupported
from opwright.trace.guards.bytecode import Namespace, reads_of
from opwright.trace.guards.kinds import body_of
from opwright.trace.guards.unguardable import is_installed, is_library
from opwright.trace.state import is_same
from opwright.trace.symbolic import Symbolic

_MOST_PLACES = 20_000  # the nearest are looked at

Place = tuple[int, Any]  # a holder's id, and a name or a key in it


def refuse_side_effects(before: dict[Place, Any], after: dict[Place, Any]) -> None:
    """No number or tensor that a step reaches may be replaced, and no tensor of its own may be kept."""
    for place, now in after.items():
        old = before.get(place)
        is_replaced = isinstance(old, int | float | torch.Tensor) and now is not old and not is_same(now, old)
        if is_replaced or (type(now) is Symbolic and now is not old and now.cell.outlives_step()):
            what = f"assigns to `{place[1]}`" if isinstance(place[1], str) else "keeps a value in a list or a dict"
            raise Unsupported(
                f"the step of a scan {what}, but it runs only once, to be compiled. "
                "Return that from the step, in its carry or as a y."
            )


def held_by(root: Any) -> dict[Place, Any]:
    held: dict[Place, Any] = {}
    pending, seen = deque([root]), {id(root)}
    while pending and len(held) < _MOST_PLACES:
        holder = pending.popleft()
        for key, value in islice(_contents(holder), _MOST_PLACES):
            held[id(holder), key] = value
            if id(value) not in seen:
                seen.add(id(value))
                pending.append(value)
    return held


def _contents(holder: Any) -> Iterable[tuple[Any, Any]]:
    """Reading them runs none of the user's code."""
    kind = type(holder)
    if issubclass(kind, torch.Tensor | types.ModuleType | type):
        return ()
    if issubclass(kind, dict):
        return [(key, value) for key, value in dict.items(holder) if key is not OWN_ATTRIBUTE]
    if kind in (list, tuple, deque):
        return enumerate(holder)
    if kind is partial:
        return enumerate([holder.func, *holder.args, *holder.keywords.values()])
    if kind is types.MethodType:
        return enumerate([holder.__func__, holder.__self__])
    if kind is types.FunctionType:
        return _variables_of(holder)
    if not is_library(kind) or issubclass(kind, torch.nn.Module | types.SimpleNamespace):
        return _contents(vars(holder)) if kind.__dictoffset__ else ()
    return enumerate([body.function]) if callable(holder) and (body := body_of(holder)) else ()


def _variables_of(function: Any) -> Iterator[tuple[Any, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield from ((name, value) for value in gc.get_referents(cell))  # it may be empty
    yield from enumerate(function.__defaults__ or ())
    if not is_library(function) and not is_installed(code.co_filename):
        names = {chain.root for chain in reads_of(code).chains if chain.scope is Namespace.GLOBAL}
        yield from ((name, function.__globals__[name]) for name in sorted(names & function.__globals__.keys()))
