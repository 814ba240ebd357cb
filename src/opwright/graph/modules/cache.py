"""Reusing a graph for a function that is given arguments of the same kinds again."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opwright.graph import dtypes
from opwright.graph.building.ir import get_ir
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.specs import TensorSpec
from opwright.trace.trees import VALUES, Identity, is_container


class GraphCache:
    """The function must depend on its arguments alone."""

    def __init__(self) -> None:
        self.made: dict[Any, Any] = {}

    def create_graph(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Graph:
        key = Graph, signature_of(fn, args, kwargs)
        if key not in self.made:
            self.made[key] = get_ir().create_graph(fn, *args, **kwargs)
        return self.made[key]


def signature_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return get_ir(), Identity(function), _kind((args, kwargs))


def is_plain(value: Any) -> bool:
    return isinstance(value, (*VALUES, float, np.generic, dtypes.dtype))


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor | TensorSpec):
        return tuple(value.shape), value.dtype
    if isinstance(value, NamedTensors):
        return NamedTensors, _kind(value.to_dict())
    if is_container(value):
        return type(value), tuple(map(_kind, value.items() if type(value) is dict else value))
    return (type(value), repr(value)) if is_plain(value) else Identity(value)
