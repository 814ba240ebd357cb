"""Streams, which carry arrays between the host and a running program."""

from collections.abc import Sequence
from typing import Any

from opwright.graph.core.context import get_current_graph
from opwright.graph.core.specs import spec_of


class Stream:
    def __init__(self, shape: Sequence[int], dtype: Any, name: str) -> None:
        self.ir = get_current_graph().ir
        self.spec = spec_of(shape, dtype)
        self.shape, self.dtype = self.spec
        self.name = self.tensor_id = self.ir.stream_names.take(name)

    def __repr__(self) -> str:
        return f"<stream {self.name}: {self.spec}>"


class HostToDeviceStream(Stream):
    """An input of `Session.run`, which `ops.host_load` reads."""


class DeviceToHostStream(Stream):
    """An output of `Session.run`, which `ops.host_store` writes."""


def h2d_stream(shape: Sequence[int], dtype: Any, name: str | None = None) -> HostToDeviceStream:
    """A stream from the host."""
    return HostToDeviceStream(shape, dtype, name or "h2d_stream")


def d2h_stream(shape: Sequence[int], dtype: Any, name: str | None = None) -> DeviceToHostStream:
    """A stream to the host."""
    return DeviceToHostStream(shape, dtype, name or "d2h_stream")
