"""The memory behind a session's remote buffers: arrays on the host, or mapped files."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from opwright.graph.core.nodes import RemoteAccess
from opwright.graph.core.remote_buffers import RemoteBuffer
from opwright.graph.running.host import is_plain, upload


class Entries:
    """One buffer's. An entry takes memory when first stored. Until then it is zero, or borrows its first value."""

    def __init__(self, buffer: RemoteBuffer) -> None:
        self._description, self._count, self._spec = repr(buffer), buffer.entries, buffer.spec
        self._zeros = np.broadcast_to(np.zeros((), buffer.tensor_dtype.name), buffer.tensor_shape)
        self._borrowed: dict[int, np.ndarray] = {}
        self._owned: dict[int, np.ndarray] = {}

    def start_as(self, entry: int, array: np.ndarray, is_owned: bool) -> None:
        (self._owned if is_owned else self._borrowed)[self._checked(entry)] = array

    def read(self, entry: int) -> np.ndarray:
        return self._owned[entry] if self._checked(entry) in self._owned else self._borrowed.get(entry, self._zeros)

    def to_overwrite(self, entry: int) -> np.ndarray:
        if self._checked(entry) not in self._owned:
            self._owned[entry] = np.empty(self._spec.shape, self._spec.dtype.name)
            self._borrowed.pop(entry, None)
        return self._owned[entry]

    def to_update(self, entry: int) -> np.ndarray:
        if entry not in self._owned:
            first = self.read(entry)
            self.to_overwrite(entry)[...] = first
        return self._owned[entry]

    def load(self, entry: torch.Tensor, target: torch.Tensor) -> None:
        upload(target, self.read(int(entry.item())))

    def store(self, entry: torch.Tensor, source: torch.Tensor) -> None:
        torch.from_numpy(self.to_overwrite(int(entry.item()))).copy_(source)

    def _checked(self, entry: int) -> int:
        if not 0 <= entry < self._count:
            raise IndexError(f"the entry {entry} is out of range for {self._description}.")
        return entry


class Loan:
    """A load on the CPU, which points its target at the entry. If that `is_updated`, it needs no store."""

    def __init__(self, entries: Entries, is_updated: bool) -> None:
        self._array_of = entries.to_update if is_updated else entries.read
        self._planned: torch.UntypedStorage | None = None

    def __call__(self, entry: torch.Tensor, target: torch.Tensor) -> None:
        if self._planned is None:
            self._planned = target.untyped_storage()
        array = self._array_of(int(entry.item()))
        storage = torch.from_numpy(array).untyped_storage() if is_plain(array) else self._planned
        target.set_(storage, 0, target.shape, target.stride())
        if storage is self._planned:  # zeros, or a file that is only read
            upload(target, array)


class RemoteMemory(dict[RemoteBuffer, Entries]):
    def __missing__(self, buffer: RemoteBuffer) -> Entries:
        return self.setdefault(buffer, Entries(buffer))

    def action(self, node: RemoteAccess) -> Callable[[torch.Tensor, torch.Tensor], None]:
        return self[node.buffer].load if node.writes else self[node.buffer].store


def scratch_copy(part: np.ndarray, beside: str) -> np.ndarray:
    """A copy in a mapped file without a name, in the folder of the file `beside`."""
    with tempfile.TemporaryFile(dir=Path(beside).parent) as file:
        copy = np.memmap(file, part.dtype, "w+", shape=(part.size,)).reshape(part.shape)
    copy[...] = part
    return copy
