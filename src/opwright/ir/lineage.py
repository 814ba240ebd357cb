"""Which definition a rewritten one stands for, so that `explain` can name it. Nothing is kept unless it asks."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any


class _Recording(threading.local):
    originals: dict[Any, Any] | None = None


_RECORDING = _Recording()


@contextmanager
def recording(originals: dict[Any, Any]) -> Iterator[None]:
    """`originals` gains, for each node that a pass makes, the earliest that it was made from."""
    before, _RECORDING.originals = _RECORDING.originals, originals
    try:
        yield
    finally:
        _RECORDING.originals = before


def note(replacements: Mapping[Any, Any]) -> None:
    if (originals := _RECORDING.originals) is not None:
        for old, new in replacements.items():
            if new is not old:
                originals.setdefault(new, originals.get(old, old))
