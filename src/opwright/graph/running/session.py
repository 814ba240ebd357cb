"""A program compiled for a device, with the variables that it keeps there."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from opwright.compiler.lock import COMPILING
from opwright.graph import dtypes
from opwright.graph.core.graphs import GraphSet, Tensor
from opwright.graph.core.names import NamedTensors
from opwright.graph.core.replicas import launched_replicas
from opwright.graph.core.streams import Stream
from opwright.graph.core.tensors import Constant, Stored
from opwright.graph.errors import mistake
from opwright.graph.running import linking, memory, replicas
from opwright.graph.running.devices import device_named
from opwright.graph.running.host import Host, upload
from opwright.graph.running.routines import Routines


@dataclass(frozen=True)
class MemoryInfo:
    """The bytes that a session holds on its device. A run allocates no more there."""

    variables: int  # with the constants
    activations: int  # everything else


class Session:
    """Compiles `ir` as it is now, for "cpu", "ocl" or "cuda". Each session has its own copy of the variables."""

    def __init__(self, ir: GraphSet, device_desc: str | torch.device = "cpu") -> None:
        if not isinstance(ir, GraphSet):
            raise mistake(f"a session takes an Ir, but got {type(ir).__name__}.")
        self.ir = ir
        self.device = device_named(device_desc)
        self._host = Host(ir.num_host_transfers)
        self._running = threading.RLock()
        with COMPILING, torch.inference_mode(False):
            routines = Routines(ir.main_graph, self.device)
            linker = linking.Linker(routines, self._host)
            for variable in ir.variables:
                linker.buffer(variable, {})
            steps = linker.link(ir.main_graph, {})
            planned = linking.uses(steps, set()), routines.temporaries
            activations = sum(memory.allocate(memory.lifetimes_of(uses), self.device) for uses in planned)
            variables = memory.allocate(dict.fromkeys(linker.stored.values(), (0, 0)), self.device)
        self.memory_info = MemoryInfo(variables, activations)
        self._stored = {tensor: buffer.tensor for tensor, buffer in linker.stored.items()}
        self._run = linking.runner(steps)
        self._initialise(linker.replicas)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        """The variables can still be read, and the session run again."""

    def run(self, inputs: Mapping[Stream, Any] | None = None) -> dict[Stream, np.ndarray]:
        """Runs the main graph once. It takes an array for each stream that is loaded, and gives one for each stored."""
        outputs = self.create_host_outputs()
        self._run_into(inputs, outputs)
        return outputs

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
        """A copy of a variable's value now, or of a constant's."""
        if isinstance(tensor, Constant) and tensor.graph.ir is self.ir:
            return tensor.data.copy()
        with self._running:
            return self._memory_of(tensor).cpu().numpy().copy()

    def get_tensors_data(self, tensors: Iterable[Tensor] | NamedTensors) -> dict[Tensor, np.ndarray]:
        tensors = tensors.tensors if isinstance(tensors, NamedTensors) else tensors
        with self._running:
            return {tensor: self.get_tensor_data(tensor) for tensor in tensors}

    def write_variable_data(self, tensor: Tensor, data: Any) -> None:
        """`data` has the variable's shape, and is cast to its dtype."""
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Tensor, Any]) -> None:
        """If any of the arrays does not fit, none is written."""
        if not isinstance(tensors, Mapping):
            raise mistake(f"expected a dictionary from variables to arrays, but got {type(tensors).__name__}.")
        checked = []
        for tensor, data in tensors.items():
            buffer, what = self._memory_of(tensor), f"the variable {tensor.name}"
            if (array := dtypes.as_array(data, f"the data for {what}")).shape != tensor.shape:
                raise mistake(f"{what} has the shape {tensor.shape}, but got {array.shape}.")
            checked.append((buffer, dtypes.converted(array, tensor.dtype, what)))
        with self._running:
            for buffer, array in checked:
                upload(buffer, array)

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

    def _memory_of(self, tensor: Any) -> torch.Tensor:
        if not isinstance(tensor, Stored) or isinstance(tensor, Constant) or tensor not in self._stored:
            raise mistake(
                f"{tensor!r} is not a variable of this session. "
                "Make variables before the session, and read other tensors through ops.host_store."
            )
        return self._stored[tensor]

    def _initialise(self, counts: set[int]) -> None:
        """Initialisers are usually random, and replicas that exchange gradients must start from the same place."""
        if counts - {self.ir.replication_factor}:
            raise mistake("replication_factor was changed after a collective was added. Set it first.")
        is_replicated = self.ir.replication_factor != 1 and (counts or launched_replicas() == 1)
        if is_replicated:
            replicas.join(self.ir.replication_factor)
        for tensor, buffer in self._stored.items():
            data = torch.from_numpy(tensor.data)
            buffer.copy_(replicas.from_first_replica(data) if is_replicated and tensor.is_from_initialiser else data)
