"""A program compiled for a device, with the variables that it keeps there."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from opwright.compiler.lock import COMPILING
from opwright.graph.core.graphs import GraphSet, Tensor
from opwright.graph.core.groupings import ReplicaGrouping
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.replicas import launched_replicas
from opwright.graph.core.streams import Stream
from opwright.graph.core.tensors import Constant
from opwright.graph.core.variables import Variable
from opwright.graph.errors import mistake
from opwright.graph.running import linking, memory, replicas
from opwright.graph.running.devices import device_named
from opwright.graph.running.host import Host
from opwright.graph.running.in_place import without_remote_copies
from opwright.graph.running.remote_memory import RemoteMemory
from opwright.graph.running.routines import Routines
from opwright.graph.running.variable_store import VariableStore


@dataclass(frozen=True)
class MemoryInfo:
    """The bytes that a session holds on its device. A run allocates no more there."""

    variables: int  # with the constants
    activations: int  # everything else


class Session:
    """Compiles `ir` as it is now, for "cpu", "ocl" or "cuda". Each session has its own copy of the variables."""

    is_attached = True

    def __init__(
        self, ir: GraphSet, device_desc: str | torch.device = "cpu", weights_to_host_on_exit: bool = True
    ) -> None:
        if not isinstance(ir, GraphSet):
            raise mistake(f"a session takes an Ir, but got {type(ir).__name__}.")
        self.ir = ir
        self.device = device_named(device_desc)
        count = ir.replication_factor
        self._host = Host(ir.num_host_transfers, count if count == launched_replicas() else 1)
        self._running = threading.RLock()
        remote, own = RemoteMemory(), [tensor for tensor in ir.variables if isinstance(tensor, Variable)]
        with COMPILING, torch.inference_mode(False):
            routines = Routines(ir.main_graph, self.device)
            linker = linking.Linker(routines, self._host, remote)
            for variable in own:
                if variable.remote is None:
                    linker.buffer(variable, {})
            steps = linker.link(ir.main_graph, {})
            if remote and self.device.type == "cpu":
                steps = without_remote_copies(steps, linker.stored, remote)
            planned = linking.uses(steps, set()), routines.temporaries
            activations = sum(memory.allocate(memory.lifetimes_of(uses), self.device) for uses in planned)
            variables = memory.allocate(dict.fromkeys(linker.stored.values(), (0, 0)), self.device)
        self.memory_info = MemoryInfo(variables, activations)
        self._variables = VariableStore(own, {t: buffer.tensor for t, buffer in linker.stored.items()}, remote)
        self._run = linking.runner(steps)
        self._variables.initialise(self._join_replicas(linker.groupings, own))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        """The variables can still be read, and the session run again."""

    def run(self, inputs: Mapping[Stream, Any] | None = None, downcast_inputs: bool = True) -> dict[Stream, np.ndarray]:
        """Runs the main graph once. It takes an array for each stream that is loaded, and gives one for each stored.

        If an input has an axis of replicas, so have the outputs. Inputs are cast whatever `downcast_inputs` says.
        """
        outputs = self.create_host_outputs()
        with self._running:
            self._run_into(inputs, outputs)
            if not self._host.had_replica_axis:
                return outputs
            replicas.join(self.ir.replication_factor)
            axis = len(self._host.full_shape(()))
            return {s: np.moveaxis(replicas.from_every_replica(array), 0, axis) for s, array in outputs.items()}

    def run_with_outputs(self, inputs: Mapping[Stream, Any], outputs: Mapping[Stream, np.ndarray]) -> None:
        """As `run`, into arrays such as `create_host_outputs` gives."""
        for stream, shape in self._host.outputs.items():
            array = outputs.get(stream)
            is_array = isinstance(array, np.ndarray) and array.flags.writeable
            if array is None or not is_array or (array.shape, array.dtype) != (shape, stream.dtype.name):
                raise mistake(f"the stream {stream.name} needs an output array of {stream.dtype} and shape {shape}.")
        self._run_into(inputs, outputs)

    def create_host_outputs(self) -> dict[Stream, np.ndarray]:
        return {stream: np.zeros(shape, stream.dtype.name) for stream, shape in self._host.outputs.items()}

    def expected_inputs(self) -> list[Stream]:
        return list(self._host.inputs)

    def expected_outputs(self) -> list[Stream]:
        return list(self._host.outputs)

    def get_tensor_data(self, tensor: Tensor) -> np.ndarray:
        """A copy of a variable's value now, or of a constant's. Every replica must ask for a grouped or sharded one."""
        if isinstance(tensor, Constant) and tensor.graph.ir is self.ir:
            return tensor.data.copy()
        with self._running:
            return self._variables.read(tensor)

    def get_tensors_data(self, tensors: Iterable[Tensor] | NamedTensors) -> dict[Tensor, np.ndarray]:
        tensors = tensors.tensors if isinstance(tensors, NamedTensors) else tensors
        with self._running:
            return {tensor: self.get_tensor_data(tensor) for tensor in tensors}

    def write_variable_data(self, tensor: Tensor, data: Any) -> None:
        """`data` has the variable's `shape_on_host`, and is cast to its dtype."""
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Tensor, Any]) -> None:
        """If any of the arrays does not fit, none is written."""
        if not isinstance(tensors, Mapping):
            raise mistake(f"expected a dictionary from variables to arrays, but got {type(tensors).__name__}.")
        with self._running:
            self._variables.write(tensors)

    def weights_to_host(self) -> None:
        """Does nothing, like `weights_to_host_on_exit`, because `get_tensor_data` always reads the device."""

    def weights_from_host(self) -> None:
        """Does nothing, because `write_variable_data` always writes to the device."""

    def _full_input_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Private in PopXL too, but its examples call it."""
        return self._host.full_shape(shape)

    def _run_into(self, inputs: Mapping[Stream, Any] | None, outputs: Mapping[Stream, np.ndarray]) -> None:
        with self._running:
            self._host.begin({} if inputs is None else inputs, outputs)
            try:
                self._run()
            finally:
                self._host.end()

    def _join_replicas(self, groupings: Sequence[ReplicaGrouping], variables: Sequence[Variable]) -> bool:
        """Whether the program has anything to do with the other processes."""
        count = self.ir.replication_factor
        shared = [v.layout.grouping for v in variables if v.layout.is_split or isinstance(v.data, np.memmap)]
        if any(grouping.num_replicas != count for grouping in (*groupings, *shared)):
            raise mistake("replication_factor was changed after a collective or a grouping was added. Set it first.")
        if count == 1 or not (groupings or shared or launched_replicas() == 1):
            return False
        replicas.join(count)
        for grouping in groupings:
            replicas.process_group(grouping)
        return True
