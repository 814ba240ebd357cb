"""Functions of block COO tensors: (block rows, block columns, block height, block width), sparse in the first two."""

import torch
from torch import Tensor

from opwright.sparse.blocks import DTYPES, blocks_of
from opwright.sparse.matrix import StaticSparseMatrix


def block_coo_transpose(sparse: Tensor) -> Tensor:
    """The transposed matrix, as a coalesced block COO tensor."""
    return blocks_of(sparse).transposed().to_block_coo()


def block_coo_to_dense(sparse: Tensor) -> Tensor:
    """The dense matrix, of (block rows * block height, block columns * block width).

    Any other number of sparse dimensions, with as many dense ones, gives a tensor of that rank in the same way.
    """
    is_coo = isinstance(sparse, Tensor) and sparse.layout is torch.sparse_coo
    if not is_coo or (rank := sparse.sparse_dim()) != sparse.dense_dim() or rank == 2:
        return blocks_of(sparse).to_dense()
    indices = sparse._indices()
    if ((indices < 0) | (indices >= indices.new_tensor(sparse.shape[:rank])[:, None])).any():
        raise IndexError(f"An index is out of range for a tensor of {tuple(sparse.shape[:rank])} blocks.")
    interleaved = [dim + offset for dim in range(rank) for offset in (0, rank)]
    shape = [sparse.shape[dim] * sparse.shape[rank + dim] for dim in range(rank)]
    return sparse.to_dense().permute(interleaved).reshape(shape)


def block_coo_spmm(sparse: Tensor, dense: Tensor, mode: str) -> Tensor:
    """`sparse @ dense` if `mode` is "sparse_dense", and `dense @ sparse` if it is "dense_sparse".

    Every call checks and arranges the pattern. A `StaticSparseMatrix` does that once. Integers and complex numbers
    have no kernel, and go to `block_coo_spmm_gs`.
    """
    _check_arguments(dense, mode)
    if isinstance(sparse, Tensor) and sparse.dtype not in DTYPES and dense.dtype is sparse.dtype:
        return block_coo_spmm_gs(sparse, dense, mode)
    matrix = StaticSparseMatrix(sparse)
    return matrix @ dense if mode == "sparse_dense" else dense @ matrix


def block_coo_spmm_gs(sparse: Tensor, dense: Tensor, mode: str) -> Tensor:
    """`block_coo_spmm` for a 2-D `dense`, in plain PyTorch: gather its rows, multiply, and scatter the sums."""
    _check_arguments(dense, mode)
    blocks, on_left = blocks_of(sparse), mode == "sparse_dense"
    if dense.ndim != 2 or dense.shape[0 if on_left else 1] != blocks.shape[1 if on_left else 0]:
        shapes = (blocks.shape, tuple(dense.shape)) if on_left else (tuple(dense.shape), blocks.shape)
        raise RuntimeError(f"block_coo_spmm_gs multiplies (M, K) by (K, N), but got {shapes[0]} and {shapes[1]}.")
    if not on_left:
        blocks, dense = blocks.transposed(), dense.T
    (rows, columns), values = blocks.indices.to(dense.device), blocks.values.to(dense.device)
    products = values @ dense.unflatten(0, (blocks.grid[1], values.shape[2])).index_select(0, columns)
    result = products.new_zeros(blocks.grid[0], *products.shape[1:]).index_add_(0, rows, products).flatten(0, 1)
    return result if on_left else result.T


def _check_arguments(dense: Tensor, mode: str) -> None:
    if mode not in ("sparse_dense", "dense_sparse"):
        raise ValueError(f"mode is 'sparse_dense' or 'dense_sparse', but got {mode!r}.")
    if not isinstance(dense, Tensor):
        raise TypeError(f"dense must be a tensor, but got {type(dense).__name__}.")
