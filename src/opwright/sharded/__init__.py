"""Matrix products, linear layers and pairwise reductions whose operands are split between processes."""

from opwright.sharded.linear import ColumnParallelLinear, RowParallelLinear
from opwright.sharded.matmul import colrowrep_sharded_matmul, repcolcol_sharded_matmul, rowcolrow_sharded_matmul
from opwright.sharded.reduce import ring_reduce

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "colrowrep_sharded_matmul",
    "repcolcol_sharded_matmul",
    "ring_reduce",
    "rowcolrow_sharded_matmul",
]
