"""Graphs made from graphs."""

from opwright.graph.gradients.connections import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from opwright.graph.hints import (
    decompose_sum,
    io_tile_exchange,
    merge_exchange,
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from opwright.graph.transforms.batch_serialisation import (
    RemoteHandle,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
)
from opwright.graph.transforms.gradient_graphs import autodiff, autodiff_with_accumulation, recompute_graph
from opwright.graph.transforms.repetition import repeat_graph

__all__ = [
    "ExpectedConnection",
    "ExpectedConnectionType",
    "GradGraphInfo",
    "RemoteHandle",
    "autodiff",
    "autodiff_with_accumulation",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "decompose_sum",
    "io_tile_exchange",
    "merge_exchange",
    "recompute_graph",
    "repeat_graph",
    "set_available_memory_proportion_by_ipu",
    "set_graph_available_memory_proportion_by_ipu",
]
