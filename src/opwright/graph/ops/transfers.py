"""Ops that move tensors to and from the host."""

from typing import Any

from opwright.graph.building.ir import get_ir
from opwright.graph.building.recording import value_of
from opwright.graph.core.context import get_current_graph
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.nodes import Transfer
from opwright.graph.core.streams import DeviceToHostStream, HostToDeviceStream
from opwright.graph.errors import mistake
from opwright.graph.ops.pointwise import identity


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    graph = get_current_graph()
    if not isinstance(h2d_stream, HostToDeviceStream) or h2d_stream.ir is not graph.ir:
        raise mistake(f"host_load takes an h2d_stream of this Ir, but got {h2d_stream!r}.")
    loaded = Tensor(graph, h2d_stream.spec, name or h2d_stream.name)
    graph.nodes.append(Transfer("host_load", (), (loaded,), h2d_stream))
    return loaded


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    if not isinstance(d2h_stream, DeviceToHostStream) or d2h_stream.ir is not get_ir():
        raise mistake(f"host_store takes a d2h_stream of this Ir and then a tensor, but got {d2h_stream!r}.")
    if (stored := value_of(t)).spec != d2h_stream.spec:
        raise mistake(f"the stream {d2h_stream.name} takes {d2h_stream.spec}, but {t.name} is {t.spec}.")
    stored.graph.nodes.append(Transfer("host_store", (stored,), (), d2h_stream))


def print_tensor(t: Tensor, title: str | None = None) -> Tensor:
    """Prints the values whenever a run comes here, and returns `t`."""
    get_current_graph().nodes.append(Transfer("print_tensor", (value_of(t),), (), title=title or t.name))
    return t


def ipu_copy(t: Tensor, destination: int, source: int | None = None) -> Tensor:
    """A plain copy, because a session has one device."""
    return identity(t)


def io_tile_copy(t: Tensor) -> Tensor:
    """A plain copy, because there are no IO tiles."""
    return identity(t)


def remote_code_load(graph: Any, destination: str) -> None:
    """Does nothing, because kernels are always loaded."""
