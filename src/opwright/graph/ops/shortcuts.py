"""A stream and its op in one call."""

from typing import Any

import numpy as np

from opwright.graph import dtypes
from opwright.graph.building.recording import value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from opwright.graph.ops import transfers


def host_load(t: Any, dtype: Any, name: str) -> tuple[np.ndarray, HostToDeviceStream, Tensor]:
    """The host data `t` as `dtype`, a stream for arrays like it, and the tensor loaded from that."""
    data = dtypes.initial_data(t, dtype, True, name)
    stream = h2d_stream(data.shape, data.dtype, f"{name}_stream")
    return data, stream, transfers.host_load(stream, name)


def host_store(t: Tensor) -> DeviceToHostStream:
    """A new stream that `t` is stored to."""
    stored = value_of(t)
    stream = d2h_stream(*stored.spec, f"{t.name}_stream")
    transfers.host_store(stream, stored)
    return stream
