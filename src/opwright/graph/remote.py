"""Trees of remote buffers, and loading or storing one entry of them all. `use_io_tiles` changes nothing."""

import math
from collections.abc import Mapping

from opwright.graph import dtypes, ops
from opwright.graph.building.recording import graph_output
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.layouts import shard_count, with_first_axis
from opwright.graph.core.names import DotTree, NamedRemoteBuffers, NamedTensors, named_tensors
from opwright.graph.core.remote_buffers import RemoteBuffer, own_buffer, remote_buffer, replica_sharded_buffer
from opwright.graph.core.specs import TensorSpec
from opwright.graph.core.tensors import graph_input
from opwright.graph.errors import mistake
from opwright.graph.modules.binding import GraphWithNamedArgs, PhaseGraph
from opwright.graph.modules.factories import NamedVariableFactories

__all__ = """NamedRemoteBuffers create_remote_buffer load_remote load_remote_graph named_buffers named_variable_buffers
store_remote store_remote_graph""".split()


def create_remote_buffer(
    spec: Tensor | TensorSpec,
    entries: int = 1,
    replica_group: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> RemoteBuffer:
    """For tensors like `spec`, each shared by `shard_over` replicas of a group. By default that is all of them."""
    grouping = get_current_graph().ir.checked_grouping(replica_group)
    if spec.meta_shape or (shards := shard_count(shard_over, grouping)) == 1:
        buffer = remote_buffer(spec.shape, spec.dtype, entries)
        buffer.meta_shape = spec.meta_shape
        return buffer
    if math.prod(spec.shape) % shards:
        raise mistake(f"the shape {spec.shape} does not divide into {shards} shards. Give it a shard_over of 1.")
    shape = with_first_axis(grouping.num_groups, spec.shape)
    return replica_sharded_buffer(shape, spec.dtype, grouping, shards, entries)


def named_buffers(tensors: NamedTensors, entries: int = 1) -> NamedRemoteBuffers:
    """A buffer for each tensor, as it is: whole, or a shard."""
    named = named_tensors(tensors, "named_buffers").to_dict().items()
    return NamedRemoteBuffers.from_dict({name: create_remote_buffer(t, entries, shard_over=1) for name, t in named})


def named_variable_buffers(
    factories: NamedVariableFactories, entries: int = 1, shard_over_dict: Mapping[str, int] | int | bool = True
) -> NamedRemoteBuffers:
    """A buffer for each factory's variables, for `init_remote`.

    `shard_over_dict` says how many replicas share a variable: a number for each name, one number, False for 1, or True
    for its whole group. Unless it is named, a variable that does not divide evenly is left whole.
    """
    if not isinstance(factories, NamedVariableFactories):
        raise mistake(f"named_variable_buffers takes the factories that create_graph gives, but got {factories!r}.")
    chosen, usual = (shard_over_dict, True) if isinstance(shard_over_dict, Mapping) else ({}, shard_over_dict)
    buffers = NamedRemoteBuffers()
    for name, factory in factories.to_dict().items():
        shards = shard_count(None if usual is True else usual or 1, factory.replica_grouping)
        shards = chosen.get(name, 1 if math.prod(factory.shape) % shards else shards)
        buffers.insert(name, create_remote_buffer(factory.spec, entries, factory.replica_grouping, shards))
    return buffers


def load_remote(buffers: NamedRemoteBuffers, entry: int | Tensor = 0, use_io_tiles: bool = False) -> NamedTensors:
    """One entry of each buffer, under the buffer's name."""
    return NamedTensors.from_dict({name: ops.remote_load(buffer, entry, name) for name, buffer in _listed(buffers)})


def store_remote(
    buffers: NamedRemoteBuffers, tensors: NamedTensors, entry: int | Tensor = 0, use_io_tiles: bool = False
) -> None:
    """Stores the tensors that have a buffer of their name."""
    named = named_tensors(tensors, "store_remote").to_dict()
    pairs = [(buffer, named[name]) for name, buffer in _listed(buffers) if name in named]
    if named and not pairs:
        raise mistake(f"none of {list(named)} has a buffer, so nothing would be stored. There are {buffers.keys()}.")
    for buffer, tensor in pairs:
        ops.remote_store(buffer, entry, tensor)


def load_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that takes an entry's number and loads it, and its outputs' names. Buffers grow to `entries`."""
    with _graph_for("load_remote", buffers, entries) as graph:
        names, loaded = load_remote(buffers, graph_input((), dtypes.int32, "entry")).unpack()
        for tensor in loaded:
            graph_output(tensor)
    return PhaseGraph(graph), names


def store_remote_graph(buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False) -> GraphWithNamedArgs:
    """A graph that takes an entry's number, and stores the tensors that are bound to it. Buffers grow to `entries`."""
    with _graph_for("store_remote", buffers, entries) as graph:
        entry = graph_input((), dtypes.int32, "entry")
        args = NamedTensors.from_dict(
            {
                name: graph_input(b.tensor_shape, b.tensor_dtype, name, meta_shape=b.meta_shape)
                for name, b in _listed(buffers)
            }
        )
        store_remote(buffers, args, entry)
    return PhaseGraph(graph, args)


def _graph_for(name: str, buffers: NamedRemoteBuffers, entries: int) -> Graph:
    for _, buffer in _listed(buffers):
        buffer.entries = max(buffer.entries, entries)
    return get_current_graph().ir.create_empty_graph(name)


def _listed(buffers: NamedRemoteBuffers) -> list[tuple[str, RemoteBuffer]]:
    if not isinstance(buffers, DotTree):
        raise mistake(f"expected named buffers, such as named_variable_buffers gives, but got {buffers!r}.")
    return [(name, own_buffer(buffer)) for name, buffer in zip(*buffers.unpack(), strict=True)]
