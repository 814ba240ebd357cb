"""A session's variables, wherever each is kept and however it is shared out among the replicas."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from opwright.graph import dtypes
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.replicas import own_replica
from opwright.graph.core.tensors import Constant, Stored
from opwright.graph.core.variables import Variable
from opwright.graph.errors import mistake
from opwright.graph.running.host import upload
from opwright.graph.running.remote_memory import RemoteMemory, scratch_copy
from opwright.graph.running.replicas import from_every_replica, from_first_replica, wait_for_all


class VariableStore:
    def __init__(
        self, variables: Iterable[Variable], on_device: Mapping[Stored, torch.Tensor], remote: RemoteMemory
    ) -> None:
        self._variables = dict.fromkeys(variables)
        self._on_device = on_device
        self._remote = remote

    def initialise(self, is_replicated: bool) -> None:
        """Initialisers are usually random, and replicas that exchange gradients must start from the same place."""
        for tensor, buffer in self._on_device.items():
            if isinstance(tensor, Constant):
                upload(buffer, tensor.data)
        for variable in self._variables:
            is_sent = is_replicated and variable.is_from_initialiser
            part = variable.layout.part(from_first_replica(variable.data) if is_sent else variable.data, own_replica())
            if variable.remote is None or is_sent:
                self._write_part(variable, part)
                continue
            is_mapped = isinstance(variable.data, np.memmap) and variable.data.flags.writeable
            if is_mapped and variable.layout.grouping.num_replicas > 1:
                # One replica writes to each part of the file, or another might load what it had already updated.
                is_first = variable.layout.is_first_holder(own_replica())
                part = part if is_first else scratch_copy(part, variable.data.filename)  # type: ignore[attr-defined]
            self._remote[variable.remote[0]].start_as(variable.remote[1], part, is_owned=is_mapped)
        if is_replicated:
            wait_for_all()

    def checked(self, tensor: Any) -> Variable:
        if not isinstance(tensor, Variable) or tensor not in self._variables:
            raise mistake(
                f"{tensor!r} is not a variable of this session. "
                "Make variables before the session, and read other tensors through ops.host_store."
            )
        return tensor

    def read(self, tensor: Any) -> np.ndarray:
        variable = self.checked(tensor)
        if variable.remote:
            part = self._remote[variable.remote[0]].read(variable.remote[1])
        else:
            part = self._on_device[variable].cpu().numpy()
        if variable.layout.is_split:
            return variable.layout.joined(from_every_replica(part))
        return np.array(part, order="C").reshape(variable.layout.shape)

    def write(self, arrays: Mapping[Tensor, Any]) -> None:
        """If any of the arrays does not fit, none is written."""
        checked = []
        for tensor, data in arrays.items():
            variable = self.checked(tensor)
            what, layout = f"the variable {variable.name}", variable.layout
            array = variable.without_padding(dtypes.as_array(data, f"the data for {what}"))
            if array.shape not in (layout.host_shape, layout.read_shape):
                raise mistake(f"{what} has the shape {layout.host_shape}, but got {array.shape}.")
            checked.append((variable, dtypes.converted(array, variable.dtype, what)))
        for variable, array in checked:
            self._write_part(variable, variable.layout.part(array, own_replica()))

    def _write_part(self, variable: Variable, part: np.ndarray) -> None:
        if variable.remote:
            self._remote[variable.remote[0]].to_overwrite(variable.remote[1])[...] = part
        else:
            upload(self._on_device[variable], part)
