"""The addons' own collectives, from before PopXL's took every grouping."""

from opwright.graph.core.graphs import Tensor
from opwright.graph.ops import collectives
from opwright.graph.ops.collectives import Group

replicated_all_reduce_strided = collectives.replicated_all_reduce
replicated_reduce_scatter_strided = collectives.replicated_reduce_scatter


def replicated_all_gather_strided(t: Tensor, group: Group = None) -> Tensor:
    """The whole tensor if `t` is a shard, and otherwise every replica's, flattened and joined."""
    gathered = collectives.replicated_all_gather(t, group=group)
    return gathered if t.meta_shape else gathered.flatten()
