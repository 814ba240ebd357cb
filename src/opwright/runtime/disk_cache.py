"""Compiled kernels and launch plans on disk. Any entry may vanish, and a cache that cannot be used only costs time."""

import contextlib
import hashlib
import os
import re
import secrets
import time
import warnings
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from opwright import config, host


class Content(StrEnum):
    """The value is a file's suffix."""

    KERNEL = ".kernel"
    PLAN = ".plan"


_UNFINISHED = "unfinished-"
# The folder may hold other files too.
_OWN_NAME = re.compile(rf"(?:[0-9a-f]{{64}}|{_UNFINISHED}\w+)(?:{'|'.join(map(re.escape, Content))})")
_DIGEST_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # a file takes whole blocks
_SLACK = 16  # a process counts the folder again after it has written this fraction of the limit
_STALE_SECONDS = 3600
_PATIENCE_SECONDS = 0.05  # for a file that is open elsewhere

_room: dict[tuple[Path, int], int] = {}  # what this process may write before it counts again
_warned: set[Path] = set()


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    used: float


def key_of(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()


def load(key: str, content: Content = Content.KERNEL) -> bytes | None:
    """None for an entry that is missing, damaged, filed under another key, or that another user could have written."""
    path = config.cache_directory() / (key + content)
    try:
        if (file := host.open_if_private(path)) is None:
            return None
        with file:
            status, entry = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    code = entry[_DIGEST_BYTES:]
    if entry[:_DIGEST_BYTES] != _checksum(key, code):
        return None
    if time.time() - status.st_mtime > _STALE_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(path)  # entries in use are the last to go
    return code


def save(key: str, code: bytes, content: Content = Content.KERNEL) -> None:
    """The entry appears whole or not at all, however many processes write it."""
    folder, entry = config.cache_directory(), _checksum(key, code) + code
    try:
        if _make_room(folder, _on_disk(len(entry))):
            _write(folder / (key + content), entry)
    except OSError as error:
        if folder not in _warned:
            _warned.add(folder)
            warnings.warn(
                f"kernels cannot be kept in {folder} ({error.strerror}), so the next process will compile them again. "
                "Set OPWRIGHT_CACHE_DIR to a folder that you can write to.",
                stacklevel=2,
            )


def entries() -> list[Entry]:
    """This user's entries, finished or not, with the most recently used first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(config.cache_directory()) as listing:
        for item in listing:
            with contextlib.suppress(OSError):  # another process has removed it
                status = item.stat(follow_symlinks=False)
                if _OWN_NAME.fullmatch(item.name) and host.is_own_file(item.path, status):
                    found.append(Entry(Path(item.path), _on_disk(status.st_size), status.st_mtime))
    return sorted(found, key=lambda entry: -entry.used)


def remove(entry: Entry) -> bool:
    """False for one that has to stay because it is open."""
    try:
        entry.path.unlink(missing_ok=True)
    except OSError as error:
        if not host.is_in_use(error, entry.path):
            raise
        return False
    return True


def _make_room(folder: Path, size: int) -> bool:
    """Remove the entries used least recently, and what killed processes left, until there is room to spare."""
    most = config.cache_bytes()
    if size > most:
        return False
    if _room.get((folder, most), 0) < size:
        _room[folder, most] = total = max(size, most // _SLACK)
        for entry in entries():
            is_abandoned = entry.path.name.startswith(_UNFINISHED) and time.time() - entry.used > _STALE_SECONDS
            total += 0 if is_abandoned else entry.size
            if is_abandoned or total > most:
                remove(entry)
    _room[folder, most] -= size
    return True


def _write(path: Path, entry: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    unfinished = path.with_stem(_UNFINISHED + secrets.token_hex(8))
    try:
        with host.create_private(unfinished) as file:
            file.write(entry)
        try:
            host.when_free(lambda: os.replace(unfinished, path), _PATIENCE_SECONDS)
        except OSError as error:  # harmless if another process has cleared the cache, or is reading this entry
            if not isinstance(error, FileNotFoundError) and not host.is_in_use(error, path):
                raise
    finally:
        unfinished.unlink(missing_ok=True)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
