"""Recipes for variables. A graph has an input for each, and `init` makes a fresh set to bind to them."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch

from opwright.graph import dtypes
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.names import DotTree, NamedTensors
from opwright.graph.core.specs import spec_of
from opwright.graph.core.tensors import Variable, graph_input, variable
from opwright.graph.errors import mistake
from opwright.graph.ops.shapes import init


class VariableFactory:
    """`data_iter` is a function that is called for each new variable, or an iterable that has an array for each."""

    def __init__(self, data_iter: Any, dtype: Any = None, name: str | None = None, by_ref: bool = False) -> None:
        self.name = name or "variable"
        self.by_ref = by_ref
        is_data = isinstance(data_iter, np.ndarray | torch.Tensor | Tensor) or not isinstance(data_iter, Iterable)
        if is_data and not callable(data_iter):
            raise mistake(f"the initialiser of {self.name} must be a function or an iterable. Write `lambda: data`.")
        # The first array tells the shape, and is not wasted: it goes to the first variable.
        source = (data_iter() for _ in iter(int, 1)) if callable(data_iter) else iter(data_iter)
        self._source: Any = source
        first = self._next(dtype)
        self._source = chain([first], source)
        self.spec = spec_of(first.shape, first.dtype)
        self.shape, self.dtype = self.spec

    def create_input(self, name: str | None = None) -> Tensor:
        return graph_input(self.shape, self.dtype, name or self.name, self.by_ref)

    def create_tensor(self, name: str | None = None) -> Variable:
        data = self._next(self.dtype)
        if data.shape != self.shape:
            raise mistake(f"the initialiser of {self.name} gave the shape {self.shape} first, and now {data.shape}.")
        created = variable(data, self.dtype, name or self.name)
        created.is_from_initialiser = True
        return created

    def _next(self, dtype: Any) -> np.ndarray:
        data = next(self._source, None)
        if data is None:
            raise mistake(f"the initialiser of {self.name} gave no array. It needs one for each variable.")
        return dtypes.initial_data(data, dtype, True, f"the initial value of {self.name}")

    def __repr__(self) -> str:
        return f"<factory of {self.spec}>"


class NamedVariableFactories(DotTree[VariableFactory]):
    """A tree of factories."""

    def init(self, prefix: str | None = None) -> NamedTensors:
        """Fresh variables with unique names, made in alphabetical order."""
        named = zip(*self.unpack(), strict=True)
        return NamedTensors.from_dict(
            {name: factory.create_tensor(f"{prefix}.{name}" if prefix else name) for name, factory in named}
        )

    def init_zero(self) -> NamedTensors:
        """Tensors of the current graph that are zero at each run."""
        return NamedTensors.from_dict({name: init(*factory.spec, name) for name, factory in self.to_dict().items()})

    init_undef = init_zero
