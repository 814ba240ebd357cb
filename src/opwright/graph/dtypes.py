"""The element types of graph tensors, and host data as arrays of them."""

import builtins
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from opwright.graph.errors import mistake

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
_DOWNCAST = {"float64": "float32", "int64": "int32", "uint64": "uint32"}


@dataclass(frozen=True, repr=False)
class dtype:
    """An element type. It is one that NumPy has too, since streams and checkpoints hold NumPy arrays."""

    name: str

    def __repr__(self) -> str:
        return self.name

    @property
    def is_floating_point(self) -> builtins.bool:
        return self.name.startswith("float")

    @property
    def is_int(self) -> builtins.bool:
        return "int" in self.name

    def as_numpy(self) -> Any:
        return np.dtype(self.name).type

    def as_pytorch(self) -> torch.dtype:
        return getattr(torch, self.name)

    @classmethod
    def as_dtype(cls, kind: Any) -> "dtype":
        """From a NumPy, PyTorch or Python type, a name, or an array or a tensor."""
        if not isinstance(kind, type):
            kind = getattr(kind, "dtype", kind)
        name = {builtins.float: "float32", int: "int32"}.get(kind) or str(kind).removeprefix("torch.")
        if name not in _NAMES and isinstance(kind, type):
            name = np.dtype(kind).name
        if name not in _NAMES:
            raise mistake(f"a graph has no dtype {name}. Use one of {', '.join(_NAMES)}.")
        return cls(name)


bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, float32, float64 = map(dtype, _NAMES)
half, float, double = float16, float32, float64
_as_dtype = dtype.as_dtype

HostTensor = np.ndarray | torch.Tensor | Iterable[Any]
HostScalarTensor = HostTensor | builtins.float
host_tensor_types = (np.ndarray, torch.Tensor, Iterable)


def as_array(data: Any, what: str) -> np.ndarray:
    """Without a copy where that is possible."""
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        return (data.float() if data.dtype is torch.bfloat16 else data).numpy()
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise mistake(f"{what} is not an array ({error}).") from None
    if array.dtype.kind not in "biuf":
        raise mistake(f"{what} must be an array of real numbers, but got {type(data).__name__} of {array.dtype}.")
    return array


def initial_data(data: Any, kind: Any, downcast: builtins.bool, what: str) -> np.ndarray:
    """A copy of `data` that is cast to `kind`, or if there is none, narrowed to 32 bits."""
    array = as_array(data, what)
    if kind is not None:
        return array.astype(dtype.as_dtype(kind).name, order="C")
    name = _DOWNCAST.get(array.dtype.name, array.dtype.name) if downcast else array.dtype.name
    return converted(array, dtype.as_dtype(name), what).copy()


def to_numpy(x: Any, dtype: Any = None, downcast: builtins.bool = True, copy: builtins.bool = True) -> np.ndarray:
    """A contiguous array from a PyTorch tensor or other host data. Its dtype is chosen as a variable's is."""
    array = as_array(x, "the data")
    name = _DOWNCAST.get(array.dtype.name, array.dtype.name) if downcast else array.dtype.name
    is_ready = array.flags.c_contiguous and array.dtype == (name if dtype is None else _as_dtype(dtype).name)
    return array if is_ready and not copy else initial_data(array, dtype, downcast, "the data")


def converted(array: np.ndarray, kind: dtype, what: str) -> np.ndarray:
    """Floats may be rounded, but an integer must come through unchanged."""
    if array.dtype == kind.name:
        return array
    if array.dtype.kind == "f" and not kind.is_floating_point:
        raise mistake(f"{what} takes {kind}, but got {array.dtype}. Cast it first.")
    result = array.astype(kind.name)
    if not kind.is_floating_point and not np.array_equal(result, array):
        raise mistake(f"{what} has values that {kind} cannot hold. Use a wider dtype.")
    return result
