"""Programs as explicit graphs, each compiled once however often it is called. It stands for PopXL and its addons."""

from opwright.graph import array_munging, layers, ops, remote, rts, transforms, upstream_paths
from opwright.graph.building.ir import Ir, get_ir
from opwright.graph.building.recording import graph_output
from opwright.graph.core.context import get_current_graph, get_main_graph, name_scope
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.names import NamedRemoteBuffers, NamedReplicaGrouping, NamedTensorData, NamedTensors
from opwright.graph.core.remote_buffers import RemoteBuffer, remote_buffer, replica_sharded_buffer
from opwright.graph.core.specs import TensorSpec
from opwright.graph.core.streams import (
    DeviceToHostStream,
    HostToDeviceStream,
    InputStreams,
    OutputStreams,
    d2h_stream,
    h2d_stream,
)
from opwright.graph.core.tensors import Constant, TensorByRef, constant, graph_input
from opwright.graph.core.variables import (
    Variable,
    remote_replica_sharded_variable,
    remote_variable,
    replica_sharded_variable,
    variable,
)
from opwright.graph.core.weights import WeightsDict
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
    to_numpy,
    uint8,
    uint16,
    uint32,
    uint64,
)
from opwright.graph.errors import GraphError
from opwright.graph.hints import (
    apply_pre_alias_patterns,
    in_sequence,
    io_tiles,
    ipu,
    set_available_memory_proportion_by_ipu,
    set_graph_available_memory_proportion_by_ipu,
)
from opwright.graph.layers import Conv2d, Embedding, GroupNorm, LayerNorm, Linear
from opwright.graph.modules.binding import BoundGraph, GraphWithNamedArgs
from opwright.graph.modules.cache import GraphCache
from opwright.graph.modules.factories import (
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)
from opwright.graph.modules.module import Module
from opwright.graph.ops.losses import cross_entropy_with_grad
from opwright.graph.ops.random import create_seeds, seed_variable
from opwright.graph.ops.shortcuts import host_load, host_store
from opwright.graph.optimisers import SGD, Adam, AdamOptimizerStep
from opwright.graph.remote import (
    create_remote_buffer,
    load_remote,
    load_remote_graph,
    named_buffers,
    named_variable_buffers,
    store_remote,
    store_remote_graph,
)
from opwright.graph.running.checkpoints import load_checkpoint, save_checkpoint
from opwright.graph.running.session import Session
from opwright.graph.running.task_session import TaskSession
from opwright.graph.timing import timer
from opwright.graph.transforms import (
    RemoteHandle,
    autodiff,
    autodiff_with_accumulation,
    batch_serial_buffer,
    batch_serialise,
    batch_serialise_fwd_and_grad,
    recompute_graph,
    repeat_graph,
)

gcg, gmg, gir = get_current_graph, get_main_graph, get_ir
upstream_paths.install()

__all__ = [
    "SGD",
    "Adam",
    "AdamOptimizerStep",
    "BoundGraph",
    "Constant",
    "Conv2d",
    "DeviceToHostStream",
    "Embedding",
    "Graph",
    "GraphCache",
    "GraphError",
    "GraphWithNamedArgs",
    "GroupNorm",
    "HostToDeviceStream",
    "InputStreams",
    "Ir",
    "LayerNorm",
    "Linear",
    "Module",
    "NamedRemoteBuffers",
    "NamedReplicaGrouping",
    "NamedTensorData",
    "NamedTensors",
    "NamedVariableFactories",
    "OutputStreams",
    "RemoteBuffer",
    "RemoteHandle",
    "ReplicaGrouping",
    "Session",
    "TaskSession",
    "Tensor",
    "TensorByRef",
    "TensorSpec",
    "Variable",
    "VariableFactory",
    "WeightsDict",
    "add_replica_sharded_variable_input",
    "add_variable_input",
    "apply_pre_alias_patterns",
    "array_munging",
    "autodiff",
    "autodiff_with_accumulation",
    "batch_serial_buffer",
    "batch_serialise",
    "batch_serialise_fwd_and_grad",
    "bool",
    "constant",
    "create_remote_buffer",
    "create_seeds",
    "cross_entropy_with_grad",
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
    "io_tiles",
    "ipu",
    "layers",
    "load_checkpoint",
    "load_remote",
    "load_remote_graph",
    "name_scope",
    "named_buffers",
    "named_variable_buffers",
    "ops",
    "recompute_graph",
    "remote",
    "remote_buffer",
    "remote_replica_sharded_variable",
    "remote_variable",
    "repeat_graph",
    "replica_sharded_buffer",
    "replica_sharded_variable",
    "rts",
    "save_checkpoint",
    "seed_variable",
    "set_available_memory_proportion_by_ipu",
    "set_graph_available_memory_proportion_by_ipu",
    "store_remote",
    "store_remote_graph",
    "timer",
    "to_numpy",
    "transforms",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "variable",
]
