"""Static block-sparse matrices and layers."""

from opwright.sparse.block_coo import block_coo_spmm, block_coo_spmm_gs, block_coo_to_dense, block_coo_transpose
from opwright.sparse.layer import StaticSparseLinear
from opwright.sparse.matrix import StaticSparseMatrix
from opwright.sparse.models import sparsify
from opwright.sparse.pruning import magnitude_prune

__all__ = [
    "StaticSparseLinear",
    "StaticSparseMatrix",
    "block_coo_spmm",
    "block_coo_spmm_gs",
    "block_coo_to_dense",
    "block_coo_transpose",
    "magnitude_prune",
    "sparsify",
]
