"""Compiled kernels on disk. Any entry may vanish, and a cache that cannot be used only costs time."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

_SUFFIX = ".kernel"
_MOST_BYTES = 512 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("OPWRIGHT_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("opwright")


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def load(key: str) -> bytes | None:
    """None for an entry that is missing, damaged, filed under another key, or that another user could have written."""
    try:
        with open(directory() / (key + _SUFFIX), "rb") as file:
            status, entry = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return None
    code = entry[_DIGEST_BYTES:]
    return code if entry[:_DIGEST_BYTES] == _checksum(key, code) else None


def save(key: str, code: bytes) -> None:
    """The entry appears whole or not at all, however many processes write it."""
    folder = directory()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, unfinished = tempfile.mkstemp(_SUFFIX, "unfinished-", folder)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(unfinished, folder / (key + _SUFFIX))
        finally:
            Path(unfinished).unlink(missing_ok=True)
        if key.startswith("00"):  # about one save in 256
            _trim(folder)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _trim(folder: Path) -> None:
    """Remove the oldest entries beyond the size limit."""
    entries = [(path.stat(), path) for path in folder.glob("*" + _SUFFIX)]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > _MOST_BYTES:
            path.unlink(missing_ok=True)
