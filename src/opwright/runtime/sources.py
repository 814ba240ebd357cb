"""A digest of the compiler's own source, so that an edit or an upgrade leaves no stored result in use."""

import contextlib
import hashlib
import os
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_COMPILER = ("ir", "autodiff", "plan", "schedule", "codegen", "runtime", "backends", "compiler")


def _stamps() -> dict[str, tuple[int, int]]:
    paths = [str(_ROOT / name) for name in ("matrix_instructions.py", "target.py")]
    for package in _COMPILER:
        for folder, inner, names in os.walk(_ROOT / package):
            inner[:] = set(inner) - {"__pycache__"}
            paths += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    try:
        return {path: ((status := os.stat(path)).st_mtime_ns, status.st_size) for path in sorted(paths)}
    except OSError:  # an archive, or an install without sources
        return {}


_AT_IMPORT = _stamps()


def is_unchanged() -> bool:
    """If not, this process may be running a mixture of old and new code."""
    return bool(_AT_IMPORT) and _stamps() == _AT_IMPORT


@cache
def digest() -> str | None:
    """None if the source that is running cannot be read."""
    found = hashlib.sha256()
    with contextlib.suppress(OSError):
        for path in _AT_IMPORT:
            found.update(Path(path).read_bytes() + b"\0")
        if is_unchanged():
            return found.hexdigest()
    return None
