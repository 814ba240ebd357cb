"""Reading the checkpoint folders that popxl_addons writes, without unpickling.

`model/<name>.npz` holds one array. A variable that was mapped is `model/<its own name>.npy`, which despite the suffix
is its bytes alone. `session_info.json` holds the session's state.
"""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opwright.graph.core.graphs import Tensor
from opwright.graph.core.mapped_files import map_file
from opwright.graph.errors import mistake
from opwright.graph.running.checkpoints import stored_spec


def is_npz_folder(folder: Path) -> bool:
    return (folder / "model").is_dir()


def read_npz_folder(
    folder: Path, variables: Mapping[str, Tensor], skip_memmap: bool
) -> tuple[dict[str, np.ndarray], list[str], dict[str, Any] | None]:
    """The arrays that it has for these variables, the names of its other arrays, and the session's state if any."""
    files = {path.name: path for path in (folder / "model").iterdir()}
    arrays = {}
    for name, tensor in variables.items():
        if packed := files.get(f"{name}.npz"):
            arrays[name] = _unpacked(packed)
        elif (mapped := files.get(f"{tensor.name}.npy")) and not skip_memmap:
            arrays[name] = map_file(mapped, stored_spec(tensor), "r")
    others = [path.stem for path in files.values() if path.suffix == ".npz" and path.stem not in variables]
    return arrays, others, _session_state(folder / "session_info.json")


def _unpacked(path: Path) -> np.ndarray:
    try:
        with zipfile.ZipFile(path) as archive:
            (member,) = archive.namelist()
            with archive.open(member) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
                if file.read(1):  # the checksum is only tested at the end
                    raise ValueError("there are bytes after the array")
                return array
    except PermissionError:
        raise
    except Exception as error:  # each decompressor has its own, and a header is parsed as Python
        raise mistake(f"{path} is damaged, or is not one array of numbers ({error}). Pickles are never read.") from None


def _session_state(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise mistake(f"{path} is damaged, or is not a JSON object ({error}).") from None
