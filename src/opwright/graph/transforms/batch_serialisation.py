"""Batch serialisation: a loop that loads a graph's inputs, calls it and stores its results, once for each micro-batch.

A buffer is a matrix with a column for each step, and a row for each layer that shares the graph:

    entry = (row + row_offset) * steps + step
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opwright.graph import dtypes, ops
from opwright.graph.building.recording import graph_output
from opwright.graph.core.graphs import Graph, Tensor
from opwright.graph.core.groupings import ReplicaGrouping, is_count
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.remote_buffers import RemoteBuffer, own_buffer
from opwright.graph.core.streams import DeviceToHostStream, HostToDeviceStream
from opwright.graph.core.tensors import graph_input
from opwright.graph.errors import mistake
from opwright.graph.gradients.connections import ExpectedConnectionType
from opwright.graph.modules.binding import GraphWithNamedArgs, PhaseGraph
from opwright.graph.ops import collectives
from opwright.graph.remote import create_remote_buffer


@dataclass(frozen=True)
class RemoteHandle:
    """Where a tensor is kept. A `shard_group` shares each entry.

    `row_offset` is added to the row. It may also be a function from the row to the buffer's, or None for the first.
    """

    buffer: RemoteBuffer
    row_offset: int | Callable[[Tensor], Tensor] | None = 0
    shard_group: ReplicaGrouping | None = None


@dataclass(frozen=True)
class BatchSerialResult:
    """`graph` takes the row, a seed if one was named, and then the inputs that it does not load."""

    graph: GraphWithNamedArgs
    stored_buffers: dict[Tensor, RemoteHandle]
    _passed: Mapping[Tensor, Tensor]

    def remap_tensors(self, ts: NamedTensors) -> NamedTensors:
        """From inputs of the original graph to those of `graph`."""
        return ts.remap(self._passed)


@dataclass(frozen=True)
class _Traffic:
    """What a step moves. `activations` differ from `buffers` in that an input is stored as it was passed."""

    steps: int
    rows: int
    loads: Mapping[Tensor, HostToDeviceStream | RemoteHandle]
    streams: Mapping[Tensor, DeviceToHostStream]
    buffers: Mapping[Tensor, RemoteHandle]
    activations: Mapping[Tensor, RemoteHandle] = field(default_factory=dict)

    def within(self, graph: Graph) -> "_Traffic":
        kinds: list[Mapping[Tensor, Any]] = [self.loads, self.streams, self.buffers]
        return _Traffic(self.steps, self.rows, *({t: h for t, h in kind.items() if t in graph} for kind in kinds))


def batch_serial_buffer(
    t: Tensor, steps: int = 1, rows: int = 1, shard_group: ReplicaGrouping | None = None
) -> RemoteBuffer:
    """A buffer of `rows` x `steps` tensors like `t`, each shared out in the `shard_group` if there is one."""
    return create_remote_buffer(t, steps * rows, shard_group, shard_group.group_size if shard_group else 1)


def batch_serialise(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Mapping[Tensor, Any],
    store_streams: Mapping[Tensor, DeviceToHostStream],
    store_buffers: Mapping[Tensor, Any],
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> BatchSerialResult:
    """A graph that calls `graph` `steps` times. The keys are `graph`'s own tensors, and what is not stored is dropped.

    A handle is a `RemoteHandle`, a tuple of its fields, or for a load, a stream. Buffers grow to `rows` rows. Each step
    gets its own seed for `seed_input`. The `io_mode` changes nothing.
    """
    traffic = _traffic([graph], steps, rows, io_mode, load_handles, store_streams, store_buffers)
    return _serialised(graph.graph, graph.args, traffic, seed_input)


def batch_serialise_fwd_and_grad(
    forward_graph: GraphWithNamedArgs,
    gradient_graph: GraphWithNamedArgs,
    named_inputs_for_grad_graph: NamedTensors,
    steps: int,
    load_handles: Mapping[Tensor, Any],
    store_streams: Mapping[Tensor, DeviceToHostStream],
    store_buffers: Mapping[Tensor, Any],
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> tuple[BatchSerialResult, BatchSerialResult]:
    """`batch_serialise` for both graphs, with the activations passed from one to the other through remote buffers.

    The forward inputs `named_inputs_for_grad_graph`, usually its variables, are bound to the gradient graph instead.
    An activation is sharded if `store_buffers` has a replica grouping for it.
    """
    shard_groups = {t: group for t, group in store_buffers.items() if isinstance(group, ReplicaGrouping)}
    stores = {t: handle for t, handle in store_buffers.items() if t not in shard_groups}
    traffic = _traffic([forward_graph, gradient_graph], steps, rows, io_mode, load_handles, store_streams, stores)
    forward, info = forward_graph.graph, getattr(gradient_graph, "grad_graph_info", None)
    if info is None or info.forward_graph is not forward:
        raise mistake(f"{gradient_graph.graph.name} is not the gradient graph of {forward.name}.")
    names = {tensor: name for name, tensor in named_inputs_for_grad_graph.to_dict().items()}
    args, backward = gradient_graph.args.copy(), traffic.within(info.graph)
    loads, activations, outward = dict(backward.loads), {}, traffic.within(forward)
    for own, connection in info.connections.items():
        tensor = connection.fwd_tensor
        if connection.connection_type is ExpectedConnectionType.FwdGrad:
            if own not in loads:
                raise mistake(f"the gradient graph's input {own.name} needs an entry in load_handles.")
        elif tensor in names:
            args.insert(names[tensor], own)
        elif isinstance(loaded := traffic.loads.get(tensor), RemoteHandle) and not _is_overwritten(loaded, outward):
            loads[own] = loaded
        elif tensor in traffic.buffers and (tensor not in forward.inputs or _is_stored_as_passed(tensor, traffic)):
            loads[own] = traffic.buffers[tensor]
        else:
            group = shard_groups.get(tensor)
            with forward:
                loads[own] = activations[tensor] = RemoteHandle(
                    batch_serial_buffer(tensor, steps, rows, group), 0, group
                )
    first = _serialised(forward, forward_graph.args, replace(outward, activations=activations), seed_input)
    second = _serialised(info.graph, args, replace(backward, loads=loads), None)
    second.graph.grad_graph_info = info
    return first, second


def _traffic(graphs: Sequence[Any], steps: int, rows: int, io_mode: str, *handles: Mapping[Tensor, Any]) -> _Traffic:
    if not all(isinstance(graph, GraphWithNamedArgs) for graph in graphs):
        raise mistake("batch serialisation takes what create_graph and autodiff give. Use GraphWithNamedArgs(graph).")
    if not (is_count(steps) and is_count(rows)):
        raise mistake(f"steps and rows must be ints, 1 or more, but are {steps!r} and {rows!r}.")
    if io_mode not in ("compute", "io", "io_overlapped"):
        raise mistake(f'io_mode is "compute", "io" or "io_overlapped", but got {io_mode!r}.')
    loads, streams, buffers = (
        {t: RemoteHandle(*h) if type(h) is tuple else h for t, h in of.items()} for of in handles
    )
    for tensor in (*loads, *streams, *buffers):
        if not any(tensor in (own.graph.inputs if tensor in loads else own.graph) for own in graphs):
            raise mistake(f"{tensor!r} has a handle, but is not an input or an output of {graphs[0].graph.name}.")
    for handle in (*(h for h in loads.values() if not isinstance(h, HostToDeviceStream)), *buffers.values()):
        if not isinstance(handle, RemoteHandle):
            raise mistake(f"expected a RemoteHandle, or a tuple of a buffer and a row offset, but got {handle!r}.")
    return _Traffic(steps, rows, loads, handles[1], buffers)


def _serialised(graph: Graph, args: NamedTensors, traffic: _Traffic, seed_input: Tensor | None) -> BatchSerialResult:
    if seed_input is not None and seed_input not in graph.inputs:
        raise mistake(f"seed_input must be an input of {graph.name}, but is {seed_input!r}.")
    seeds = [] if seed_input is None else [seed_input]
    through = [tensor for tensor in graph.inputs if tensor not in traffic.loads and tensor not in seeds]

    def inputs_like(tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        return {t: graph_input(t.shape, t.dtype, t.name, t in graph.by_ref, t.meta_shape) for t in tensors}

    with graph.ir.create_empty_graph(f"{graph.name}_step") as body:
        position, given = graph_input((), dtypes.int32, "position"), inputs_like([*seeds, *through])
        graph_output(position + 1)
        for seed in seeds:
            given[seed], following = ops.split_random_seed(given[seed])
            graph_output(following)
        _step(graph, traffic, position, given)
    with graph.ir.create_empty_graph(f"{graph.name}_serialised") as loop:
        row, passed = graph_input((), dtypes.int32, "row"), inputs_like([*seeds, *through])
        ops.repeat(body, traffic.steps, row * traffic.steps, *passed.values())
    named = NamedTensors.from_dict({name: passed[t] for name, t in args.to_dict().items() if t in passed})
    reused = {t: h for t, h in traffic.loads.items() if isinstance(h, RemoteHandle) and _is_only_input(t, graph)}
    stored = {t: reused.get(t, handle) for t, handle in {**traffic.activations, **traffic.buffers}.items()}
    return BatchSerialResult(PhaseGraph(loop, named), stored, passed)


def _step(graph: Graph, traffic: _Traffic, position: Tensor, given: dict[Tensor, Tensor]) -> None:
    places = [*traffic.loads.values(), *traffic.buffers.values(), *traffic.activations.values()]
    row, step = position / traffic.steps, position % traffic.steps
    entries: dict[Any, Tensor] = {}
    for handle in (place for place in places if isinstance(place, RemoteHandle)):
        offset, buffer = handle.row_offset, own_buffer(handle.buffer)
        rows = 1 if offset is None or callable(offset) else offset + traffic.rows
        buffer.entries = max(buffer.entries, rows * traffic.steps)
        if offset not in entries:
            own_row = offset(row) if callable(offset) else 0 if offset is None else row + offset
            entries[offset] = own_row * traffic.steps + step

    def store(handle: RemoteHandle, value: Tensor) -> None:
        part = collectives.replica_sharded_slice(value, handle.shard_group) if _is_sharded(handle) else value
        ops.remote_store(handle.buffer, entries[handle.row_offset], part)

    for tensor, source in traffic.loads.items():
        if not isinstance(source, RemoteHandle):
            given[tensor] = ops.host_load(source, tensor.name)
            continue
        given[tensor] = ops.remote_load(source.buffer, entries[source.row_offset], tensor.name)
        if _is_sharded(source):
            given[tensor] = collectives.replicated_all_gather(given[tensor], group=source.shard_group)
    site = ops.call_with_info(graph, inputs_dict=given)
    results = dict(zip(graph.outputs, site.outputs, strict=True))
    for tensor, handle in traffic.activations.items():
        store(handle, site.activation(tensor))
    for tensor, stream in traffic.streams.items():
        ops.host_store(stream, results[tensor] if tensor in results else site.graph_to_parent(tensor))
    for tensor, handle in traffic.buffers.items():
        if not (isinstance(traffic.loads.get(tensor), RemoteHandle) and _is_only_input(tensor, graph)):
            store(handle, results[tensor] if tensor in results else site.graph_to_parent(tensor))


def _is_only_input(tensor: Tensor, graph: Graph) -> bool:
    """If so, and it is loaded from a buffer, it is not stored again."""
    return tensor in graph.inputs and tensor not in graph.outputs


def _is_overwritten(loaded: RemoteHandle, traffic: _Traffic) -> bool:
    """Whether a step stores a result in the entry that it loaded."""
    results = (handle for tensor, handle in traffic.buffers.items() if tensor in tensor.graph.outputs)
    return any((handle.buffer, handle.row_offset) == (loaded.buffer, loaded.row_offset) for handle in results)


def _is_stored_as_passed(tensor: Tensor, traffic: _Traffic) -> bool:
    return tensor not in tensor.graph.written() and not isinstance(traffic.loads.get(tensor), RemoteHandle)


def _is_sharded(handle: RemoteHandle) -> bool:
    return handle.shard_group is not None and handle.shard_group.group_size > 1
