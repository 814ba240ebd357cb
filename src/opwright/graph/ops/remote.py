"""Ops that move tensors to and from remote buffers. An entry that is out of range raises `IndexError` from the run."""

from opwright.graph import dtypes
from opwright.graph.building.recording import assign, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.nodes import RemoteAccess
from opwright.graph.core.remote_buffers import RemoteBuffer, own_buffer
from opwright.graph.core.tensors import constant
from opwright.graph.errors import mistake


def remote_load(remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None) -> Tensor:
    """The entry `offset`."""
    entry = _entry(remote_buffer, offset)
    loaded = Tensor(entry.graph, remote_buffer.spec, name or "remote_load")
    entry.graph.nodes.append(RemoteAccess("remote_load", (entry,), (loaded,), remote_buffer))
    return loaded


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    """Loads the entry into `t`."""
    _require_match(remote_buffer, t)
    return assign(t, remote_load(remote_buffer, offset))


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    _require_match(remote_buffer, t)
    t.graph.nodes.append(RemoteAccess("remote_store", (_entry(remote_buffer, offset), value_of(t)), (), remote_buffer))


def _entry(buffer: RemoteBuffer, offset: int | Tensor) -> Tensor:
    own_buffer(buffer)
    if not isinstance(offset, Tensor):
        return constant(buffer.checked_entry(offset), dtypes.int64, "entry")
    if offset.nelms != 1 or not offset.dtype.is_int:
        raise mistake(f"an entry is one integer, but {offset.name} is {offset.spec}.")
    return value_of(offset)


def _require_match(buffer: RemoteBuffer, t: Tensor) -> None:
    if value_of(t).spec != own_buffer(buffer).spec:
        raise mistake(f"{t.name} is {t.spec}, which does not match {buffer!r}. Make a buffer for each shape and dtype.")
