"""Variables in mapped files. As in popxl_addons, `<name>.npy` holds the array's bytes and no header."""

import math
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import numpy as np

from opwright.graph.core.specs import TensorSpec
from opwright.graph.errors import mistake


def file_for(folder: str | os.PathLike[str], name: str) -> Path:
    return Path(folder).expanduser().resolve() / f"{quote(name, safe='')}.npy"


def create_file(path: Path, data: np.ndarray) -> None:
    """The file appears whole or not at all. If several replicas race to make it, they all get the winner's."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".unfinished-variable-{secrets.token_hex(8)}")
    try:
        with unfinished.open("xb") as file:
            file.write(np.ascontiguousarray(data).data)
        with suppress(FileExistsError):
            os.link(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def map_file(path: Path, spec: TensorSpec, mode: Literal["r", "r+"]) -> np.ndarray:
    count, kind = math.prod(spec.shape), np.dtype(spec.dtype.name)
    if (size := path.stat().st_size) != count * kind.itemsize:
        raise mistake(f"{path} has {size} bytes, but {spec} takes {count * kind.itemsize}. Is it another model's?")
    return np.memmap(path, kind, mode, shape=(count,)).reshape(spec.shape) if count else np.empty(spec.shape, kind)
