"""Graphs made from graphs."""

from opwright.graph.gradients.connections import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from opwright.graph.transforms.gradient_graphs import autodiff, autodiff_with_accumulation, recompute_graph

__all__ = [
    "ExpectedConnection",
    "ExpectedConnectionType",
    "GradGraphInfo",
    "autodiff",
    "autodiff_with_accumulation",
    "recompute_graph",
]
