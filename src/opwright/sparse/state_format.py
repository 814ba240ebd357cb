"""What a sparse layer saves, and the checks on reading it back. docs/sparse.md describes the format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opwright.sparse.blocks import Blocks, check_range, grid_of, is_sorted

VERSION = 1
KEYS = ("format_version", "shape", "indices", "values")  # and "bias", if the layer has one


def read_blocks(state: Mapping[str, Any], prefix: str, shape: tuple[int, int]) -> Blocks:
    """Raises ValueError or IndexError unless the entries under `prefix` are a whole and sound matrix of `shape`."""

    def entry(key: str, rank: int) -> Tensor:
        if prefix + key not in state:
            raise ValueError(f'"{prefix}{key}" is missing, and the other entries mean nothing without it.')
        tensor, is_float = state[prefix + key], key in ("values", "bias")
        if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided or tensor.is_meta:
            raise ValueError(f'"{prefix}{key}" must be a dense tensor that holds data.')
        if tensor.ndim != rank or not (tensor.is_floating_point() if is_float else tensor.dtype == torch.int64):
            raise ValueError(
                f'"{prefix}{key}" must be {"floating-point" if is_float else "int64"} with {rank} dimensions, '
                f"but it is {tensor.dtype} of shape {tuple(tensor.shape)}."
            )
        return tensor

    if (version := int(entry("format_version", 0))) != VERSION:
        raise ValueError(f"It is in format {version}, but this version of Opwright reads only format {VERSION}.")
    if (saved := tuple(entry("shape", 1).tolist())) != shape:
        raise ValueError(f"The saved weight is {saved}, but the layer's is {shape}.")
    if prefix + "bias" in state and (length := len(entry("bias", 1))) != shape[0]:
        raise ValueError(f"The saved bias has {length} elements, but the layer has {shape[0]} outputs.")
    indices, values = entry("indices", 2), entry("values", 3)
    if indices.shape != (2, len(values)):
        raise ValueError(f"{len(values)} blocks need indices of {2, len(values)}, but got {tuple(indices.shape)}.")
    grid = grid_of(shape, values.shape[1:])
    check_range(indices, grid)
    if not is_sorted(indices, grid):
        raise ValueError("The indices must be distinct, and sorted by row and then by column.")
    return Blocks(indices, values, grid)
