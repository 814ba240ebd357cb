"""The type of a tensor: its shape and its dtype."""

from typing import Any, NamedTuple

import numpy as np

from opwright.graph import dtypes
from opwright.graph.errors import mistake


class TensorSpec(NamedTuple):
    """A shape and a dtype. It can stand for a tensor where a graph is created."""

    shape: tuple[int, ...]
    dtype: dtypes.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def spec_of(shape: Any, dtype: Any) -> TensorSpec:
    extents = (shape,) if isinstance(shape, int | np.integer) else tuple(shape)
    if not all(isinstance(extent, int | np.integer) and extent >= 0 for extent in extents):
        raise mistake(f"{shape!r} is not a shape. Give each dimension a fixed size, as in (32, 784).")
    return TensorSpec(tuple(map(int, extents)), dtypes.dtype.as_dtype(dtype))
