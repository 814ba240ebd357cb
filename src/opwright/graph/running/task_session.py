"""A session that knows its streams and its state, and keeps checkpoints of that in folders."""

import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opwright.graph.core.groupings import is_count
from opwright.graph.core.names import NamedTensorData, NamedTensors, named_tensors
from opwright.graph.core.streams import DeviceToHostStream, HostToDeviceStream, InputStreams, OutputStreams, Stream
from opwright.graph.errors import mistake
from opwright.graph.running.checkpoints import as_json, read_arrays, replace_whole, restore, write_arrays
from opwright.graph.running.npz_folders import is_npz_folder, read_npz_folder
from opwright.graph.running.replicas import join, on_first_replica
from opwright.graph.running.session import Session

_STATE, _DATALOADER = "state.safetensors", "dataloader.bin"
_LOG = logging.getLogger("opwright.graph")

Folder = str | os.PathLike[str]


class TaskSession(Session):
    """The other arguments are a `Session`'s. Of the checkpoints that it saves, it keeps the last `max_checkpoints`.

    `session_state` is saved beside the variables of `state`. Its "steps" counts the runs.
    """

    def __init__(
        self,
        inputs: Iterable[HostToDeviceStream],
        outputs: Iterable[DeviceToHostStream],
        state: NamedTensors,
        max_checkpoints: int = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not is_count(max_checkpoints):
            raise mistake(f"max_checkpoints is an int, 1 or more, but got {max_checkpoints!r}. Pass the Ir as `ir=`.")
        self.inputs = inputs if isinstance(inputs, InputStreams) else InputStreams.from_streams(inputs)
        self.outputs = outputs if isinstance(outputs, OutputStreams) else OutputStreams.from_streams(outputs)
        self.state = named_tensors(state, "TaskSession")
        super().__init__(*args, **kwargs)
        self.session_state: dict[str, Any] = {"steps": 0}
        self._dataloader: Any = None
        self._max_checkpoints = max_checkpoints
        self._checkpoints: list[Path] = []

    @property
    def dataloader(self) -> Any:
        """If it is set, a checkpoint calls its `save(filename)` and `resume(filename)`."""
        return self._dataloader

    @dataloader.setter
    def dataloader(self, loader: Any) -> None:
        if not (hasattr(loader, "save") and hasattr(loader, "resume")):
            raise mistake(f"a dataloader needs the methods save and resume, which {type(loader).__name__} lacks.")
        self._dataloader = loader

    def run(self, inputs: Mapping[Stream, Any] | None = None, downcast_inputs: bool = True) -> dict[Stream, np.ndarray]:
        outputs = super().run(inputs, downcast_inputs)
        self.session_state["steps"] += 1
        return outputs

    def add_session_state_info(self, info: Mapping[str, Any]) -> None:
        """Adds to `session_state` anything that JSON holds."""
        self.session_state.update(info)

    def get_named_tensors_data(self) -> NamedTensorData:
        data = self.get_tensors_data(self.state)
        return NamedTensorData.from_dict({name: data[tensor] for name, tensor in self.state.to_dict().items()})

    def load_from_session(self, src: "TaskSession", report_missing: str = "none") -> None:
        """Copies the variables that have the same names in both states."""
        _report(self.state.keys_flat(), src.state.keys_flat(), report_missing, "the other session")
        pairs = self.state.to_mapping(src.state).items()
        self.write_variables_data({own: src.get_tensor_data(other) for own, other in pairs})

    def save_checkpoint(self, checkpoint_dir: Folder) -> None:
        """Every replica must call this, and the first writes the folder."""
        folder, notes = _folder(checkpoint_dir), as_json(self.session_state)
        write = partial(self._write, folder, self.get_named_tensors_data().to_dict(), notes)
        if self.ir.replication_factor == 1:
            write()
        else:
            join(self.ir.replication_factor)
            on_first_replica(write, f"write {folder}")

    def load_checkpoint(self, checkpoint_dir: Folder, report_missing: str = "warn", skip_memmap: bool = False) -> None:
        """Reads a folder from `save_checkpoint`, or from popxl_addons, whose mapped files `skip_memmap` leaves out.

        `report_missing` is "none", "warn" or "error", for names that only the folder or only `state` has. After any
        error about the variables, none has changed.
        """
        folder, variables = _folder(checkpoint_dir), self.state.to_dict()
        if folder.is_file():
            raise mistake(f"{folder} is a file. Give a folder: the addons' single files are pickles, and are not read.")
        if not (folder / _STATE).exists() and is_npz_folder(folder):
            arrays, others, session_state = read_npz_folder(folder, variables, skip_memmap)
        else:
            (arrays, session_state), others = read_arrays(folder / _STATE), []
        _report(variables, [*arrays, *others], report_missing, f"the checkpoint {folder}")
        notes = {} if session_state is None else session_state
        if not isinstance(notes, dict) or not isinstance(notes.get("steps", 0), int):
            raise mistake(f'{folder} has no session\'s state, which is a dictionary whose "steps" is an int.')
        if self._dataloader is not None and not (folder / _DATALOADER).exists():
            raise mistake(f"{folder} has no {_DATALOADER}. Load it before you set the session's dataloader.")
        common = [name for name in variables if name in arrays]
        restore(self, {name: variables[name] for name in common}, {name: arrays[name] for name in common}, folder)
        self.session_state = {"steps": 0, **notes}
        if self._dataloader is not None:
            self._dataloader.resume(str(folder / _DATALOADER))

    def _write(self, folder: Path, arrays: dict[str, np.ndarray], notes: str) -> None:
        if self._dataloader is None:
            write_arrays(folder / _STATE, arrays, notes)
        else:

            def write_both(unfinished: Path) -> None:  # so that neither replaces the old one unless both are written
                self._dataloader.save(str(unfinished))
                write_arrays(folder / _STATE, arrays, notes)

            replace_whole(folder / _DATALOADER, write_both)
        self._checkpoints = [*(other for other in self._checkpoints if other != folder), folder]
        while len(self._checkpoints) > self._max_checkpoints:
            _remove(self._checkpoints.pop(0))


def _folder(checkpoint_dir: Folder) -> Path:
    if str(checkpoint_dir).startswith("wandb:"):
        raise mistake("checkpoints cannot be kept in wandb. Give a folder, and upload or download that yourself.")
    return Path(checkpoint_dir).expanduser().resolve()


def _remove(folder: Path) -> None:
    """Whatever else has been put in the folder stays."""
    for name in (_STATE, _DATALOADER):
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _report(own: Iterable[str], found: Iterable[str], how: str, source: str) -> None:
    if how not in ("none", "warn", "error"):
        raise mistake(f'report_missing is "none", "warn" or "error", but got {how!r}.')
    own, found = set(own), set(found)
    if how == "none" or own == found:
        return
    message = f"{source} does not match the state. missing: {sorted(own - found)}; extra: {sorted(found - own)}."
    if how == "error":
        raise mistake(message)
    _LOG.warning(message)
