"""Named variables in a safetensors file.

Version 1 has an array under each dotted name. Its metadata has `format`, `version`, the user's `notes` as JSON, and the
`sha256` of the notes and of each name, dtype, shape and array, in order of name.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from opwright import host
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.names import NamedTensors, differences, named_tensors
from opwright.graph.core.specs import TensorSpec, spec_of
from opwright.graph.core.variables import Variable
from opwright.graph.errors import mistake
from opwright.graph.running.replicas import on_first_replica
from opwright.graph.running.session import Session

FORMAT, VERSION = "opwright.graph", "1"
Variables = NamedTensors | Mapping[str, Any]


def save_checkpoint(path: str | os.PathLike[str], session: Session, variables: Variables, notes: Any = None) -> None:
    """Writes the variables' values, and `notes`, which is anything that JSON holds. The file is replaced whole.

    If any variable is grouped or sharded, every replica must call this, and the first writes the file.
    """
    named, text = _named(session, variables), as_json(notes)
    data = session.get_tensors_data(named.values())
    write = partial(write_arrays, Path(path), {name: data[tensor] for name, tensor in named.items()}, text)
    if any(isinstance(tensor, Variable) and tensor.layout.is_split for tensor in named.values()):
        on_first_replica(write, f"write {path}")
    else:
        write()


def load_checkpoint(path: str | os.PathLike[str], session: Session, variables: Variables) -> Any:
    """Sets the variables and returns the notes. If the file does not match them exactly, nothing is changed."""
    named = _named(session, variables)
    arrays, notes = read_arrays(Path(path))
    restore(session, named, arrays, path)
    return notes


def restore(session: Session, named: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray], source: Any) -> None:
    """Sets each variable to the array of its name. If they do not match exactly, nothing is changed."""
    variables = {name: tensor for name, tensor in named.items() if isinstance(tensor, Variable)}
    arrays = {name: variables[name].without_padding(a) if name in variables else a for name, a in arrays.items()}
    found = {name: spec_of(array.shape, array.dtype) for name, array in arrays.items()}
    if problems := differences({name: stored_spec(tensor) for name, tensor in named.items()}, found):
        raise mistake(f"the checkpoint {source} does not match these variables, so nothing was loaded. {problems}.")
    data = {tensor: arrays[name] for name, tensor in named.items()}
    for name, tensor in named.items():
        if data[tensor] is not arrays[name] and data[tensor].tobytes() != arrays[name].tobytes():
            tied = [other for other in named if named[other] is tensor]
            raise mistake(f"{tied} are one variable, but differ in {source}, so nothing was loaded. Untie them.")
    session.write_variables_data(data)


def stored_spec(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tensor.layout.read_shape, tensor.dtype) if isinstance(tensor, Variable) else tensor.spec


def write_arrays(path: Path, arrays: dict[str, np.ndarray], notes: str) -> None:
    metadata = {"format": FORMAT, "version": VERSION, "notes": notes, "sha256": _digest(arrays, notes)}
    content = safetensors.numpy.save(arrays, metadata)
    replace_whole(path, lambda unfinished: unfinished.write_bytes(content))


def as_json(notes: Any) -> str:
    def plain(value: Any) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"it has no {type(value).__name__}")
        return value.tolist()

    try:
        return json.dumps(notes, default=plain)
    except (TypeError, ValueError) as error:
        raise mistake(f"notes are saved as JSON, which cannot hold these ({error}). Use numbers or strings.") from None


def _named(session: Session, variables: Variables) -> dict[str, Tensor]:
    if not isinstance(session, Session):
        raise mistake(f"a checkpoint takes a path, a session and then variables, but got {session!r} as the session.")
    tree = named_tensors(variables, "a checkpoint")
    if "__metadata__" in tree:
        raise mistake("safetensors reserves the name __metadata__. Give that variable another.")
    return tree.to_dict()


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """With the notes."""
    path.open("rb").close()  # for Python's own errors about a missing file or a folder
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise mistake(f"{path} was not written by save_checkpoint. Give its arrays to write_variables_data.")
            if (version := metadata.get("version")) != VERSION:
                raise mistake(f"{path} has version {version}, but this Opwright reads {VERSION}. Upgrade Opwright.")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (it is not a dictionary)
    except (safetensors.SafetensorError, TypeError) as error:
        raise mistake(f"{path} is damaged, or is not a checkpoint ({error}). Use an earlier one.") from None
    if metadata.get("sha256") != _digest(arrays, metadata.get("notes", "")):
        raise mistake(f"{path} is damaged: its checksum is wrong. Use an earlier checkpoint.")
    return arrays, json.loads(metadata["notes"])


def _digest(arrays: Mapping[str, np.ndarray], notes: str) -> str:
    digest = hashlib.sha256(notes.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def replace_whole(path: Path, write: Callable[[Path], Any]) -> None:
    """The new file is whole on the disk before it takes the old one's name."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".unfinished-checkpoint-{secrets.token_hex(8)}")
    try:
        write(unfinished)
        with unfinished.open("r+b") as file:
            os.fsync(file.fileno())
        if path.is_file():
            host.copy_permissions(path, unfinished)
        host.when_free(lambda: os.replace(unfinished, path))
    finally:
        unfinished.unlink(missing_ok=True)
