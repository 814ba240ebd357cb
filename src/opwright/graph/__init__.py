"""Programs as explicit graphs, each compiled once however often it is called. It stands for PopXL and its addons."""

from opwright.graph import layers, ops, transforms
from opwright.graph.building.ir import Ir, get_ir
from opwright.graph.building.recording import graph_output
from opwright.graph.core.context import get_current_graph, get_main_graph, in_sequence, ipu, name_scope
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.specs import TensorSpec
from opwright.graph.core.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from opwright.graph.core.tensors import Constant, TensorByRef, Variable, constant, graph_input, variable
from opwright.graph.dtypes import (
    bool,
    double,
    dtype,
    float,
    float16,
    float32,
    float64,
    half,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from opwright.graph.errors import GraphError
from opwright.graph.layers import Conv2d, Embedding, LayerNorm, Linear
from opwright.graph.modules.binding import BoundGraph, GraphWithNamedArgs
from opwright.graph.modules.cache import GraphCache
from opwright.graph.modules.factories import NamedVariableFactories, VariableFactory
from opwright.graph.modules.module import Module
from opwright.graph.ops.random import create_seeds
from opwright.graph.ops.shortcuts import host_load, host_store
from opwright.graph.optimisers import SGD, Adam
from opwright.graph.running.checkpoints import load_checkpoint, save_checkpoint
from opwright.graph.running.session import Session
from opwright.graph.transforms import autodiff, autodiff_with_accumulation, recompute_graph

gcg, gmg, gir = get_current_graph, get_main_graph, get_ir

__all__ = [
    "SGD",
    "Adam",
    "BoundGraph",
    "Constant",
    "Conv2d",
    "DeviceToHostStream",
    "Embedding",
    "Graph",
    "GraphCache",
    "GraphError",
    "GraphWithNamedArgs",
    "HostToDeviceStream",
    "Ir",
    "LayerNorm",
    "Linear",
    "Module",
    "NamedTensors",
    "NamedVariableFactories",
    "Session",
    "Tensor",
    "TensorByRef",
    "TensorSpec",
    "Variable",
    "VariableFactory",
    "autodiff",
    "autodiff_with_accumulation",
    "bool",
    "constant",
    "create_seeds",
    "d2h_stream",
    "double",
    "dtype",
    "float",
    "float16",
    "float32",
    "float64",
    "gcg",
    "get_current_graph",
    "get_ir",
    "get_main_graph",
    "gir",
    "gmg",
    "graph_input",
    "graph_output",
    "h2d_stream",
    "half",
    "host_load",
    "host_store",
    "in_sequence",
    "int8",
    "int16",
    "int32",
    "int64",
    "ipu",
    "layers",
    "load_checkpoint",
    "name_scope",
    "ops",
    "recompute_graph",
    "save_checkpoint",
    "transforms",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "variable",
]
