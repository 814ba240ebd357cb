"""A matrix as a checked and sorted list of blocks, to and from PyTorch's sparse layouts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from opwright.sparse.pattern import Pattern, pattern_of

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Blocks:
    """In range, distinct, and sorted by row and then by column."""

    indices: Tensor  # int64 (2, blocks): the block row and block column of each
    values: Tensor  # (blocks, block height, block width)
    grid: tuple[int, int]  # block rows, block columns

    @property
    def shape(self) -> tuple[int, int]:
        return self.grid[0] * self.values.shape[1], self.grid[1] * self.values.shape[2]

    def pattern(self) -> Pattern:
        return pattern_of(self.indices[0], self.indices[1], *self.grid)

    def transposed(self) -> "Blocks":
        return sorted_blocks(self.indices.flip(0), self.values.mT, self.grid[::-1])

    def to_block_coo(self) -> Tensor:
        size, indices = (*self.grid, *self.values.shape[1:]), self.indices.to(self.values.device)
        return torch.sparse_coo_tensor(
            indices, self.values.contiguous(), size, device=indices.device, is_coalesced=True, check_invariants=False
        )

    def to_dense(self) -> Tensor:
        tiles = self.values.new_zeros(*self.grid, *self.values.shape[1:]).index_put(tuple(self.indices), self.values)
        return tiles.transpose(1, 2).reshape(self.shape)


def blocks_of(matrix: Tensor) -> Blocks:
    """From block COO, 2-D COO or a compressed layout. The values are a copy, through which gradients flow."""
    if not isinstance(matrix, Tensor):
        raise TypeError(f"Expected a sparse tensor, but got {type(matrix).__name__}.")
    if matrix.layout is torch.strided:
        raise TypeError(
            f"Expected a sparse tensor, but got a dense one of shape {tuple(matrix.shape)}. "
            "Make one with magnitude_prune(matrix, block_size, density) or matrix.to_sparse_bsr(block_size)."
        )
    return _from_coo(matrix) if matrix.layout is torch.sparse_coo else _from_compressed(matrix)


def sorted_blocks(indices: Tensor, values: Tensor, grid: tuple[int, int]) -> Blocks:
    """Repeated blocks are summed."""
    check_range(indices, grid)
    if is_sorted(indices, grid):
        return Blocks(indices.clone(), values.clone(memory_format=torch.contiguous_format), grid)
    keys, slots = (indices[0] * grid[1] + indices[1]).unique(return_inverse=True)
    wide = values.to(torch.promote_types(values.dtype, torch.float32)) if values.is_floating_point() else values
    sums = wide.new_zeros(len(keys), *values.shape[1:]).index_add(0, slots.to(values.device), wide)
    return Blocks(torch.stack([keys // grid[1], keys % grid[1]]), sums.to(values.dtype), grid)


def is_sorted(indices: Tensor, grid: tuple[int, int]) -> bool:
    """Strictly, so that no block is repeated."""
    return bool(((indices[0] * grid[1] + indices[1]).diff() > 0).all())


def check_range(indices: Tensor, grid: tuple[int, int]) -> None:
    outside = (indices < 0).any(0) | (indices[0] >= grid[0]) | (indices[1] >= grid[1])
    if outside.any():
        row, column = indices[:, outside][:, 0].tolist()
        raise IndexError(f"The index ({row}, {column}) is out of range for a matrix of {grid[0]} x {grid[1]} blocks.")


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"A block-sparse matrix is float32, float64, bfloat16 or float16, but got {dtype}.")


def grid_of(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, int]:
    (rows, columns), (height, width) = shape, block
    if height < 1 or width < 1 or rows % height or columns % width:
        raise ValueError(f"Blocks of {height} x {width} do not divide a matrix of {rows} x {columns}.")
    return rows // height, columns // width


def _from_coo(matrix: Tensor) -> Blocks:
    if matrix.sparse_dim() != 2 or matrix.dense_dim() not in (0, 2) or 0 in matrix.shape[2:]:
        raise ValueError(
            "A COO matrix is (rows, columns), or (block rows, block columns, block height, block width) with two "
            f"sparse dimensions and blocks of at least 1 x 1, but got {tuple(matrix.shape)} with "
            f"{matrix.sparse_dim()} sparse and {matrix.dense_dim()} dense dimensions."
        )
    grid = matrix.shape[0], matrix.shape[1]
    # Before coalescing, which would take a column past the end of one row for a column of the next.
    check_range(matrix._indices(), grid)
    matrix = matrix.coalesce()
    values = matrix.values()
    return sorted_blocks(matrix.indices(), values if values.ndim == 3 else values[:, None, None], grid)


def _from_compressed(matrix: Tensor) -> Blocks:
    if matrix.ndim != 2:
        raise ValueError(f"A {matrix.layout} matrix must have 2 dimensions, but got {tuple(matrix.shape)}.")
    values = matrix.values()
    values = values if values.ndim == 3 else values[:, None, None]
    grid = grid_of(matrix.shape, values.shape[1:])
    by_row = matrix.layout in (torch.sparse_csr, torch.sparse_bsr)
    offsets = (matrix.crow_indices() if by_row else matrix.ccol_indices()).long()
    others = (matrix.col_indices() if by_row else matrix.row_indices()).long()
    length, counts = grid[0 if by_row else 1] + 1, offsets.diff()
    if len(offsets) != length or offsets[0] != 0 or (counts < 0).any() or not offsets[-1] == len(others) == len(values):
        raise ValueError(
            f"This {matrix.layout} matrix has {len(values)} blocks, so it needs {len(values)} indices and {length} "
            f"offsets that rise from 0 to {len(values)}, but it has {len(others)} indices and the offsets {offsets}."
        )
    own = torch.repeat_interleave(counts)
    return sorted_blocks(torch.stack([own, others] if by_row else [others, own]), values, grid)
