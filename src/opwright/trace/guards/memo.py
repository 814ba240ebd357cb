"""What a function under `functools.cache` or `lru_cache` remembers. A hit runs no Python, so no watch sees it."""

import ctypes
import functools
import gc
import sys
from types import FrameType
from typing import Any

import torch

from opwright.trace.numbers import SymbolicNumber
from opwright.trace.trees import leaves_of, tree_map

Memoised: Any = type(functools.cache(len))


def table_of(function: Any) -> dict[Any, Any]:
    """Each key, oldest first, with an object that stays the same for as long as the entry does."""
    own = vars(function)
    return next(each for each in reversed(gc.get_referents(function)) if type(each) is dict and each is not own)


def results_of(function: Any) -> list[Any]:
    table = table_of(function)
    if function.cache_info().maxsize is None:
        return list(table.values())
    # A bounded cache shows the collector each key and then its result, among its own types, and then the rest.
    kinds = (Memoised, *map(type, list(table.values())[:1]))
    parts = [part for part in gc.get_referents(function) if not any(part is kind for kind in kinds)]
    return parts[1 : 2 * len(table) : 2]


def give_plain_numbers(frame: FrameType) -> None:
    """Change the arguments of a memoised function as it starts, so that its result holds no symbolic number.

    Nothing is lost: hashing them has already tied the trace to their values.
    """
    variables = frame.f_locals
    for name, value in list(variables.items()):
        if name not in frame.f_code.co_freevars and any(isinstance(leaf, SymbolicNumber) for leaf in leaves_of(value)):
            plain = tree_map(lambda leaf: leaf.plain() if isinstance(leaf, SymbolicNumber) else leaf, value)
            variables[name] = torch.Size(plain) if type(value) is torch.Size else plain
    if sys.version_info < (3, 13):  # where `f_locals` is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
