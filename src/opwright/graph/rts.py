"""Replicated tensor sharding: replicas that would hold the same tensor each keep and update one shard of it.

A grouping that is left out is one group of all the replicas. `use_io_tiles` changes nothing.
"""

import math
from collections.abc import Callable

from opwright.graph.building.recording import graph_output
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.layouts import shard_size
from opwright.graph.core.names import NamedReplicaGrouping, NamedTensors, named_tensors
from opwright.graph.core.specs import TensorSpec
from opwright.graph.core.tensors import graph_input
from opwright.graph.errors import mistake
from opwright.graph.modules.binding import GraphWithNamedArgs, PhaseGraph
from opwright.graph.ops import collectives
from opwright.graph.ops.collectives import Group, size_of

__all__ = """all_gather_replica_sharded_graph gather_replica_sharded_tensor reduce_replica_sharded_graph
reduce_replica_sharded_tensor replica_sharded_spec""".split()


def replica_sharded_spec(t: Tensor, shard_over: Group = None) -> TensorSpec:
    """That of one replica's shard. A tensor that is a shard already, or does not divide evenly, stays as it is."""
    if t.meta_shape or not _divides(t, shard_over):
        return TensorSpec(t.shape, t.dtype, t.meta_shape)
    return TensorSpec((shard_size(t.shape, size_of(shard_over)),), t.dtype, t.shape)


def gather_replica_sharded_tensor(t: Tensor, use_io_tiles: bool = False, replica_group: Group = None) -> Tensor:
    """The whole tensor, if `t` is a shard, and otherwise `t`."""
    return collectives.replicated_all_gather(t, group=replica_group) if t.meta_shape else t


def reduce_replica_sharded_tensor(
    t: Tensor, op: str = "add", replica_group: Group = None, shard_group: Group = None
) -> Tensor:
    """Reduces over `replica_group`, and gives what `replica_sharded_spec` describes for `shard_group`.

    By default the two groupings are the same.
    """
    reducing = get_current_graph().ir.checked_grouping(replica_group)
    sharding = shard_group or reducing
    if _divides(t, sharding) and sharding == reducing:
        return collectives.replicated_reduce_scatter(t, op, reducing, True)
    total = collectives.replicated_all_reduce(t, op, reducing)
    return collectives.replica_sharded_slice(total, sharding) if _divides(t, sharding) else total


def all_gather_replica_sharded_graph(
    tensors: NamedTensors, use_io_tiles: bool = False, replica_groups: NamedReplicaGrouping | None = None
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that gathers the tensors like these that are bound to it, and its outputs' names."""
    return _for_each("all_gather", tensors, replica_groups, lambda t, g: gather_replica_sharded_tensor(t, False, g))


def reduce_replica_sharded_graph(
    tensors: NamedTensors,
    op: str = "add",
    use_io_tiles: bool = False,
    shard_groups: NamedReplicaGrouping | None = None,
    replica_group: Group = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that reduces and shards the tensors like these that are bound to it, and its outputs' names."""
    return _for_each(
        "reduce", tensors, shard_groups, lambda t, g: reduce_replica_sharded_tensor(t, op, replica_group, g)
    )


def get_ild_replica_grouping(replica_grouping: Group = None) -> ReplicaGrouping:
    """The grouping itself, because a group may span any replicas."""
    return get_current_graph().ir.checked_grouping(replica_grouping)


get_instance_replica_grouping = get_ild_replica_grouping


def is_cross_ild(replica_grouping: Group) -> bool:
    """Never, because no boundary between replicas limits a group."""
    return False


is_cross_instance = is_cross_ild


def fill_none_group(rg: Group, none_value: ReplicaGrouping) -> ReplicaGrouping:
    return rg or none_value


def _divides(t: Tensor, group: Group) -> bool:
    return size_of(group) > 1 and math.prod(t.shape) % size_of(group) == 0


def _for_each(
    name: str, tensors: NamedTensors, groups: NamedReplicaGrouping | None, function: Callable[[Tensor, Group], Tensor]
) -> tuple[GraphWithNamedArgs, list[str]]:
    names, examples = named_tensors(tensors, name).unpack()
    if groups is not None and (absent := [key for key in names if key not in groups]):
        raise mistake(f"there is no replica grouping for {absent}.")
    with get_current_graph().ir.create_empty_graph(name) as graph:
        for key, t in zip(names, examples, strict=True):
            own = graph_input(t.shape, t.dtype, key, meta_shape=t.meta_shape)
            graph_output(function(own, None if groups is None else groups[key]))
    return PhaseGraph(graph, NamedTensors.pack(names, graph.inputs)), names
