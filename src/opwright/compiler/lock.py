"""One lock for everything that builds IR or code. Warm calls never take it."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

COMPILING = threading.RLock()
_NEW_OBJECTS = 200_000  # between collections

# A child forked in the middle of a compile would otherwise inherit a lock that nobody will release.
os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


@contextmanager
def rare_collections() -> Iterator[None]:
    """For use under the lock. A compile makes many objects that live on, and searching them takes a third of its time.

    This is apart from the lock, whose entry and exit must stay in C, where Ctrl-C cannot come between.
    """
    usual = gc.get_threshold()
    try:
        gc.set_threshold(usual[0] and max(usual[0], _NEW_OBJECTS))
        yield
    finally:
        gc.set_threshold(*usual)
