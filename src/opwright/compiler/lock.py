"""One lock for everything that builds IR or code. Warm calls never take it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from opwright import host

T = TypeVar("T")

COMPILING = threading.RLock()
_is_held = COMPILING._is_owned  # type: ignore[attr-defined]
_NEW_OBJECTS = 200_000  # between collections

# A child forked in the middle of a compile would otherwise inherit a lock that nobody will release.
host.at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


@contextmanager
def rare_collections() -> Iterator[None]:
    """For use under the lock. A compile makes many objects that live on, and searching them takes a third of its time.

    This is apart from the lock, whose entry and exit must stay in C, where Ctrl-C cannot come between.
    """
    usual = gc.get_threshold()
    if not 0 < usual[0] < _NEW_OBJECTS:
        yield
        return
    try:
        gc.set_threshold(_NEW_OBJECTS)
        yield
    finally:
        gc.set_threshold(*usual)


def releasing_on_error(work: Callable[[], T]) -> T:
    """Run something that may compile. Whatever it raises, and wherever, the lock and the collector are as before."""
    was_held, usual = _is_held(), gc.get_threshold()
    try:
        return work()
    except BaseException:
        if not was_held:
            while _is_held():
                COMPILING.release()
            if usual[0] < _NEW_OBJECTS == gc.get_threshold()[0]:
                gc.set_threshold(*usual)
        raise
