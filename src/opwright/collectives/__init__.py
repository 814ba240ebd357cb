"""Differentiable collectives over `torch.distributed`. A replica is a rank; with no process group there is one."""

from opwright.collectives.functions import (
    all_gather_cross_replica,
    all_gather_cross_replica_identical_grads_in,
    all_reduce_cross_replica_sum,
    all_to_all_single_cross_replica,
    reduce_scatter_cross_replica,
)
from opwright.collectives.transport import CollectiveError

__all__ = [
    "CollectiveError",
    "all_gather_cross_replica",
    "all_gather_cross_replica_identical_grads_in",
    "all_reduce_cross_replica_sum",
    "all_to_all_single_cross_replica",
    "reduce_scatter_cross_replica",
]
