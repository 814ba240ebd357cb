"""Nested arguments and results: tuples, lists and dicts, with tensors and floats at the leaves."""

import enum
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from opwright.errors import TraceError
from opwright.trace.settled import Settled

# Hashable. A leaf is "tensor" or "float"; anything else is (kind, type, contents).
Structure = Any
TENSOR, FLOAT = "tensor", "float"
VALUES = (type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.memory_format, enum.Enum)
_DEEPEST = 32
_PLAIN = frozenset((tuple, list, dict, torch.Size))
_BRANCHES = (tuple, list, dict, slice)
PACKED = (
    "a packed sequence has a shape that depends on data. "
    "Give the layer the padded batch and mask its results, or call it outside the op."
)


class Identity:
    """An object that is the same argument only if it is the same object, or the same method of it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        is_method = isinstance(value, types.MethodType)
        self._key = (id(value.__self__), id(value.__func__)) if is_method else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._key == other._key


def is_container(value: Any) -> bool:
    kind = type(value)
    return kind in _PLAIN or (issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields")))


def rebuild(kind: type, items: list[Any]) -> Any:
    if kind is PackedSequence:
        raise TraceError(PACKED)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is dict:
        return {key: tree_map(function, item) for key, item in tree.items()} if tree else {}
    if kind is slice:
        return slice(function(tree.start), function(tree.stop), function(tree.step))
    if kind is not tuple and kind is not list and not is_container(tree):
        return function(tree)
    # Every call in a body passes through here twice, so a leaf costs no call of its own.
    items = [tree_map(function, item) if issubclass(type(item), _BRANCHES) else function(item) for item in tree]
    return items if kind is list else tuple(items) if kind is tuple or kind is torch.Size else rebuild(kind, items)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    _gather((tree,), leaves)
    return leaves


def _gather(items: Iterable[Any], leaves: list[Any]) -> None:
    for item in items:
        kind = type(item)
        if kind is dict:
            _gather(item.values(), leaves)
        elif kind is slice:
            leaves += (item.start, item.stop, item.step)
        elif issubclass(kind, _BRANCHES) and is_container(item):
            _gather(item, leaves)
        else:
            leaves.append(item)


def tensors_of(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]


def flatten(tree: Any, tensors: list[Any], floats: list[Any] | None, depth: int = 0) -> Structure:
    """Append the leaves to the lists. Without a list for them, floats are constants."""
    if isinstance(tree, torch.Tensor):
        tensors.append(tree)
        return TENSOR
    if isinstance(tree, np.generic):
        tree = tree.item()
    if isinstance(tree, Settled):
        tree = tree.value
    if isinstance(tree, torch.SymInt):  # PyTorch is tracing the caller, and an int argument is static
        tree = int(tree)
    if isinstance(tree, float | torch.SymFloat) and floats is not None:
        floats.append(tree if isinstance(tree, torch.SymFloat) else float(tree))
        return FLOAT
    if isinstance(tree, complex):  # the text tells 0.0 from -0.0, which lie on two sides of a branch cut
        return "value", repr(tree), tree
    if isinstance(tree, (*VALUES, float)):
        return "value", type(tree), tree
    if not is_container(tree):
        return "object", None, Identity(tree)
    if depth > _DEEPEST:
        raise ValueError(f"an op's arguments and results may be nested {_DEEPEST} deep at most. Flatten them.")
    if type(tree) is dict:
        return "dict", tuple(tree), tuple([flatten(item, tensors, floats, depth + 1) for item in tree.values()])
    return "sequence", type(tree), tuple([flatten(item, tensors, floats, depth + 1) for item in tree])


def unflatten(structure: Structure, tensors: Iterator[Any], floats: Iterator[Any]) -> Any:
    if isinstance(structure, str):
        return next(tensors if structure == TENSOR else floats)
    kind, detail, contents = structure
    if kind in ("value", "object"):
        return contents if kind == "value" else contents.value
    items = [unflatten(item, tensors, floats) for item in contents]
    return dict(zip(detail, items, strict=True)) if kind == "dict" else rebuild(detail, items)


def has_objects(structure: Structure) -> bool:
    if isinstance(structure, str) or structure[0] == "value":
        return False
    is_subclass = hasattr(structure[1], "_fields") and any(
        isinstance(member, types.FunctionType | property) and name[0] != "_"
        for name, member in inspect.getmembers(structure[1])
    )  # a named tuple with methods of its own
    return is_subclass or structure[0] == "object" or any(map(has_objects, structure[2]))
