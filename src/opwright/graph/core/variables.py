"""Variables: on the device or in a remote buffer, and whole or shared out among the replicas."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from opwright.graph import dtypes
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.layouts import Layout, shape_in_group, shard_count, shards_of
from opwright.graph.core.remote_buffers import RemoteBuffer, own_buffer
from opwright.graph.core.specs import spec_of
from opwright.graph.core.tensors import Stored
from opwright.graph.errors import mistake


class Variable(Stored):
    """A tensor that keeps its value between runs. With a `remote` buffer and entry, it is kept there."""

    def __init__(
        self, data: np.ndarray, name: str | None, layout: Layout, remote: tuple[RemoteBuffer, int] | None = None
    ) -> None:
        graph = get_current_graph()
        if graph is not graph.main_graph:
            raise mistake(
                f"variables belong to the main graph, but this is {graph.name}. "
                "Pass the variable in, or use a module's add_variable_input."
            )
        shapes = (layout.part_shape, layout.shape) if layout.shards and not remote else (layout.shape, ())
        super().__init__(graph, data, name or "variable", spec_of(shapes[0], data.dtype, shapes[1]))
        self.layout, self.remote = layout, remote
        self.is_from_initialiser = False
        graph.ir.variables.append(self)

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        return self.layout.grouping

    @property
    def shape_on_host(self) -> tuple[int, ...]:
        """The shape of the arrays that a session writes and, by default, reads."""
        return self.layout.host_shape

    @property
    def shape_on_replica(self) -> tuple[int, ...]:
        return self.layout.shape

    def without_padding(self, array: np.ndarray) -> np.ndarray:
        """Programs and checkpoints from popxl_addons pad every first axis that runs over a vocabulary."""
        shape = self.shape_on_host
        is_whole = shape and self.layout.grouping.num_groups == 1  # or its first axis runs over the groups
        is_padded = is_whole and array.shape == (self.graph.ir.vocabularies.get(shape[0]), *shape[1:])
        return array[: shape[0]] if is_padded else array


def variable(
    data: Any,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
) -> Variable:
    """A variable of the main graph. Without a `dtype`, 64-bit data is narrowed to 32 bits unless `downcast` is off.

    With several groups of replicas, `data` has a first axis with a value for each. With the `retrieval_mode`
    "all_replicas", a session reads a value for each replica.
    """
    array = dtypes.initial_data(data, dtype, downcast, "a variable")
    return Variable(array, name, layout_for(array, replica_grouping, retrieval_mode))


def replica_sharded_variable(
    data: Any,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    retrieval_mode: str | None = None,
) -> tuple[Variable, Tensor]:
    """A variable of which each replica holds a shard, twice: a session reads the whole, and ops see the shard."""
    array = dtypes.initial_data(data, dtype, downcast, "a variable")
    layout = layout_for(array, replica_grouping, retrieval_mode)
    created = Variable(array, name, replace(layout, shards=shard_count(shard_over, layout.grouping)))
    return created, created


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
) -> Variable:
    """A variable that is the entry `offset` of a buffer. An `np.memmap` of the buffer's dtype stays in its file."""
    array = _remote_data(data, remote_buffer, dtype, downcast)
    return in_buffer(array, name, layout_for(array, replica_grouping, retrieval_mode), remote_buffer, offset)


def remote_replica_sharded_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: Any = None,
    name: str | None = None,
    downcast: bool = True,
    replica_grouping: ReplicaGrouping | None = None,
    retrieval_mode: str | None = None,
) -> Variable:
    """As `remote_variable`, for a buffer whose entries are shards."""
    array = _remote_data(data, remote_buffer, dtype, downcast)
    layout = layout_for(array, replica_grouping, retrieval_mode)
    remote_buffer.meta_shape = remote_buffer.meta_shape or layout.shape
    return in_buffer(array, name, layout, remote_buffer, offset)


def layout_for(array: np.ndarray, replica_grouping: Any, retrieval_mode: str | None = None) -> Layout:
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise mistake(f'retrieval_mode is "one_per_group" or "all_replicas", but got {retrieval_mode!r}.')
    grouping = get_current_graph().ir.checked_grouping(replica_grouping)
    return Layout(shape_in_group(array.shape, grouping), grouping, None, retrieval_mode == "all_replicas")


def in_buffer(array: np.ndarray, name: str | None, layout: Layout, buffer: RemoteBuffer, offset: int) -> Variable:
    entry, given = own_buffer(buffer).checked_entry(offset), spec_of(layout.shape, array.dtype)
    if given != (tuple(buffer.meta_shape) or buffer.tensor_shape, buffer.tensor_dtype):
        raise mistake(f"the variable {name or ''} is {given}, which {buffer!r} cannot hold. Make a buffer for it.")
    if entry in buffer.occupied:
        raise mistake(f"the entry {entry} of {buffer!r} is a variable already. Give each variable its own entry.")
    shards = shards_of(buffer.spec, layout.grouping) if buffer.meta_shape else None
    if isinstance(array, np.memmap) and math.prod(layout.shape) % (shards or 1):
        raise mistake(f"a mapped file has no room for padding, and {given} does not divide into {shards} shards.")
    created = Variable(array, name, replace(layout, shards=shards), (buffer, entry))
    buffer.occupied.add(entry)
    return created


def _remote_data(data: Any, buffer: RemoteBuffer, dtype: Any, downcast: bool) -> np.ndarray:
    fits = isinstance(data, np.memmap) and data.dtype == own_buffer(buffer).tensor_dtype.name
    if fits and data.filename and data.flags.c_contiguous:
        return data
    return np.asarray(dtypes.initial_data(data, dtype, downcast, "a variable"))
