"""Choosing which blocks of a dense matrix to keep."""

import math
import operator

import torch
from torch import Tensor

from opwright.sparse.blocks import Blocks, check_dtype, grid_of

BlockSize = int | tuple[int, int]


def magnitude_prune(matrix: Tensor, block_size: BlockSize, density: float, ord: float | str = 2) -> Tensor:
    """The block COO matrix of the blocks of largest norm, at most the fraction `density` of them.

    `ord` is that of `torch.linalg.matrix_norm`: 2 is a block's largest singular value, and "fro" the root of its sum
    of squares. Among equal blocks, the first are kept.
    """
    return largest_blocks(matrix, block_size, density, ord).to_block_coo()


def largest_blocks(matrix: Tensor, block_size: BlockSize, density: float, ord: float | str = 2) -> Blocks:
    if not isinstance(matrix, Tensor) or matrix.layout is not torch.strided:
        raise TypeError(f"Only a dense tensor can be pruned, but got {getattr(matrix, 'layout', type(matrix))}.")
    if matrix.ndim != 2:
        raise ValueError(f"The matrix to prune must have 2 dimensions, but its shape is {tuple(matrix.shape)}.")
    if matrix.is_floating_point() or matrix.is_complex():
        check_dtype(matrix.dtype)
    check_density(density)
    height, width = block_shape(block_size)
    grid = grid_of(matrix.shape, (height, width))
    tiles = matrix.reshape(grid[0], height, grid[1], width).transpose(1, 2)
    count = math.floor(float(density) * grid[0] * grid[1] * (1 + 1e-12))  # 0.29 * 100 is just under 29
    if matrix.is_meta:  # there are no values to compare, and any pattern will do until a state is loaded
        keys = torch.arange(count, device="cpu")
    else:
        keys = _norms(tiles.detach(), ord).flatten().argsort(descending=True, stable=True)[:count].sort().values
    rows, columns = keys // grid[1], keys % grid[1]
    return Blocks(torch.stack([rows, columns]), tiles[rows, columns].contiguous(), grid)


def block_shape(block_size: BlockSize) -> tuple[int, int]:
    sides = block_size if isinstance(block_size, tuple | list) else (block_size, block_size)
    try:
        height, width = map(operator.index, sides)
    except (TypeError, ValueError):
        raise TypeError(f"block_size is an integer or a pair (height, width), but got {block_size!r}.") from None
    if height < 1 or width < 1:
        raise ValueError(f"block_size must be at least 1, but got {block_size}.")
    return height, width


def check_density(density: float) -> None:
    if not 0 <= density <= 1:
        raise ValueError(f"density is the fraction of blocks to keep, in [0, 1], but got {density}.")


def _norms(tiles: Tensor, ord: float | str) -> Tensor:
    """A block with an infinity or a NaN counts as the largest, so that pruning does not hide it."""
    tiles = tiles.to(torch.promote_types(tiles.dtype, torch.float32))
    if ord == 2 and 1 in tiles.shape[2:]:
        ord = "fro"  # the same for a single row or column, with no decomposition
    norms = torch.linalg.matrix_norm(tiles.nan_to_num(0, 0, 0), ord)
    return torch.where(tiles.isfinite().all((2, 3)), norms, math.inf)
