"""Remote buffers: tensors of one shape and dtype, kept on the host and loaded when they are needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.graph.core.context import get_current_graph
from opwright.graph.core.groupings import ReplicaGrouping, is_count
from opwright.graph.core.layouts import shape_in_group, shard_count, shard_size
from opwright.graph.core.specs import TensorSpec, spec_of
from opwright.graph.errors import mistake


class RemoteBuffer:
    """It has `entries` tensors, which are zero until they are stored. It can grow until a session is made."""

    def __init__(self, tensor_shape: Sequence[int], tensor_dtype: Any, entries: int = 1) -> None:
        self.ir = get_current_graph().ir
        self.tensor_shape, self.tensor_dtype = spec_of(tensor_shape, tensor_dtype)
        self.entries = entries
        self.meta_shape: tuple[int, ...] = ()
        self.remote_buffer_id = next(self.ir.remote_buffer_ids)
        self.occupied: set[int] = set()  # the entries that are variables

    @property
    def entries(self) -> int:
        return self._entries

    @entries.setter
    def entries(self, count: int) -> None:
        if not is_count(count):
            raise mistake(f"a remote buffer's entries must be an int, 1 or more, but got {count!r}.")
        self._entries = int(count)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.tensor_shape, self.tensor_dtype, self.meta_shape)

    def checked_entry(self, entry: Any) -> int:
        if not isinstance(entry, int | np.integer) or not 0 <= entry < self.entries:
            raise mistake(f"the entry {entry!r} is out of range for {self!r}. Use an int, or give it more entries.")
        return int(entry)

    def __repr__(self) -> str:
        return f"<remote buffer {self.remote_buffer_id}: {self.entries} x {self.spec}>"


def own_buffer(buffer: Any) -> RemoteBuffer:
    if not isinstance(buffer, RemoteBuffer) or buffer.ir is not get_current_graph().ir:
        raise mistake(f"expected a remote buffer of this Ir, but got {buffer!r}.")
    return buffer


def remote_buffer(tensor_shape: Sequence[int], tensor_dtype: Any, entries: int = 1) -> RemoteBuffer:
    """A buffer on the host, for `ops.remote_load` and `ops.remote_store`."""
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)


def replica_sharded_buffer(
    shape: Sequence[int],
    dtype: Any,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A buffer for one replica's shards. `shape` is that of the data on the host, with its axis of groups if any."""
    grouping = get_current_graph().ir.checked_grouping(replica_grouping)
    whole = shape_in_group(spec_of(shape, dtype).shape, grouping)
    if not whole:
        raise mistake("a tensor with no dimensions cannot be sharded. Use remote_buffer.")
    buffer = RemoteBuffer((shard_size(whole, shard_count(shard_over, grouping)),), dtype, entries)
    buffer.meta_shape = whole
    return buffer
