"""The type of a tensor: its shape and its dtype."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from opwright.graph import dtypes
from opwright.graph.errors import mistake


class _ShapeAndDtype(NamedTuple):
    shape: tuple[int, ...]
    dtype: dtypes.dtype


class TensorSpec(_ShapeAndDtype):
    """A shape and a dtype. It can stand for a tensor where a graph is created.

    A tensor with a `meta_shape` is one replica's shard of a flattened tensor of that shape. That is a label, which
    equality and `*spec` leave out. `**spec` has it.
    """

    meta_shape: tuple[int, ...] = ()

    def __new__(cls, shape: tuple[int, ...], dtype: dtypes.dtype, meta_shape: Sequence[int] | None = None) -> Self:
        spec = super().__new__(cls, shape, dtype)
        spec.meta_shape = tuple(meta_shape or ())
        return spec

    def keys(self) -> tuple[str, ...]:
        return (*self._fields, "meta_shape")

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if isinstance(key, str) else super().__getitem__(key)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def spec_of(shape: Any, dtype: Any, meta_shape: Sequence[int] | None = None) -> TensorSpec:
    extents = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
    if not all(isinstance(extent, int | np.integer) and extent >= 0 for extent in extents):
        raise mistake(f"{shape!r} is not a shape. Give each dimension a fixed size, as in (32, 784).")
    return TensorSpec(tuple(map(int, extents)), dtypes.dtype.as_dtype(dtype), meta_shape)
