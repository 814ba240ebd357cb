"""Reusing a graph for a function that is given arguments of the same kinds again."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opwright.graph import dtypes
from opwright.graph.building.ir import get_ir
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.specs import TensorSpec
from opwright.trace.trees import VALUES, Identity, is_container


class GraphCache:
    """The function must depend on its arguments alone. A module is known by its `__hash__`, if it defines one."""

    def __init__(self) -> None:
        self.made: dict[Any, Any] = {}

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        key = Graph, signature_of(fn, args, kwargs)
        if key not in self.made:
            self.made[key] = get_ir().create_graph(fn, *args, **kwargs)
        return self.made[key]


def signature_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return get_ir(), _which(function), _kind((args, kwargs))


def has_own_hash(value: Any) -> bool:
    return type(value).__hash__ not in (None, object.__hash__)


def _which(value: Any) -> Any:
    if inspect.ismethod(value):
        return value.__func__, _which(value.__self__)
    if hasattr(value, "build") and has_own_hash(value):
        return type(value), hash(value), None if type(value).__eq__ is object.__eq__ else value
    return Identity(value)


def is_plain(value: Any) -> bool:
    return isinstance(value, (*VALUES, float, np.generic, dtypes.dtype, ReplicaGrouping))


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor | TensorSpec):
        return tuple(value.shape), value.dtype, value.meta_shape
    if isinstance(value, NamedTensors):
        return NamedTensors, _kind(value.to_dict())
    if is_container(value):
        return type(value), tuple(map(_kind, value.items() if type(value) is dict else value))
    return (type(value), repr(value)) if is_plain(value) else _which(value)
