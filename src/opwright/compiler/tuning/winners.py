"""The file that keeps the winners of tuning.

Format 1 is JSON: `{"format": 1, "kernels": {kernel: {sizes: {decision: option}}}}`. `kernel` is the device's name and a
digest of the kernel, `sizes` the class of its loops' lengths, and each option an integer.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from opwright import config, host
from opwright.errors import OpwrightError

Choices = dict[str, int]
Winners = dict[str, dict[str, Choices]]

_FORMAT = 1
_MOST_BYTES = 64 << 20


def read(path: Path) -> Winners:
    remedy = "Delete it to tune afresh, or name another in OPWRIGHT_TUNING_FILE."
    try:
        with host.when_free(lambda: path.open("rb")) as file:
            content = json.loads(file.read(_MOST_BYTES))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except PermissionError:
        if config.chosen_tuning_file() is None:  # a home directory that is not ours
            return {}
        raise OpwrightError(f"the tuning file {path} may not be read. {remedy}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise OpwrightError(f"the tuning file {path} cannot be read ({error}). {remedy}") from None
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > _FORMAT:
        raise OpwrightError(f"the tuning file {path} has format {version}, from a newer Opwright. Upgrade Opwright.")
    if version != _FORMAT or not _is_nested(content.get("kernels"), 3):
        raise OpwrightError(f"the tuning file {path} is damaged, or is not a tuning file. {remedy}")
    return content["kernels"]


def add(path: Path, new: Winners) -> Winners:
    """Merge with whatever other processes have added. The file is replaced whole or not at all."""
    from filelock import FileLock

    path = path.resolve()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            winners = read(path)
            for kernel, by_sizes in new.items():
                winners.setdefault(kernel, {}).update(by_sizes)
            handle, unfinished = tempfile.mkstemp(".json", "unfinished-", path.parent)
            try:
                with open(handle, "w", newline="\n") as file:
                    json.dump({"format": _FORMAT, "kernels": winners}, file, indent=1, sort_keys=True)
                host.when_free(lambda: os.replace(unfinished, path))
            finally:
                Path(unfinished).unlink(missing_ok=True)
    except OSError as error:
        message = f"the tuning file {path} cannot be written ({error}). Name another in OPWRIGHT_TUNING_FILE."
        raise OpwrightError(message) from None
    return winners


def _is_nested(value: Any, depth: int) -> bool:
    if not depth:
        return type(value) is int
    return isinstance(value, dict) and all(_is_nested(item, depth - 1) for item in value.values())
