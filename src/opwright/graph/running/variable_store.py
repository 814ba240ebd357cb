"""A session's variables, wherever each is kept and however it is shared out among the replicas."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opwright.graph import dtypes
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.mapped_files import map_file
from opwright.graph.core.replicas import own_replica
from opwright.graph.core.specs import spec_of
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
            if is_replicated and variable.is_from_initialiser:
                self._write_part(variable, variable.layout.part(from_first_replica(variable.data), own_replica()))
            elif variable.remote is None:
                self._write_part(variable, variable.layout.part(variable.data, own_replica()))
            else:
                self._remote[variable.remote[0]].start_as(variable.remote[1], *_first_entry(variable, is_replicated))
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


def _first_entry(variable: Variable, is_replicated: bool) -> tuple[np.ndarray, bool]:
    """This replica's part of a remote variable, and whether it may be written to."""
    data, layout, replica = variable.data, variable.layout, own_replica()
    if not isinstance(data, np.memmap):
        return layout.part(data, replica), False
    if not is_replicated:
        return layout.part(data, replica), data.flags.writeable
    # A replica that found the file, which another had only just made, may have opened it to read alone.
    if not from_every_replica(np.array(data.flags.writeable)).any():
        return layout.part(data, replica), False
    path = str(data.filename)
    if not layout.is_first_holder(replica):  # or it might load what the first had already updated
        return scratch_copy(layout.part(data, replica), path), True
    writable = data if data.flags.writeable else map_file(Path(path), spec_of(data.shape, data.dtype), "r+")
    return layout.part(writable, replica), True
