"""Catching `Function.apply`, `checkpoint` and the scans, which PyTorch shows to no `__torch_function__`.

A user may have bound any of them to a name long before the trace. So what they call in their turn is replaced, for as
long as any thread is tracing, and the other threads' calls are passed on.
"""

import threading
from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

from opwright.trace.checkpoints import checkpoint
from opwright.trace.composites.higher_order import associative_scan, flat_scan
from opwright.trace.functions import Functions
from opwright.trace.torch_internals import divert_apply, divert_checkpoint, divert_scans, undivert


class Diversions:
    """`active` gives the calling thread's `Functions`, if it is tracing."""

    def __init__(self, active: Callable[[], Functions | None]) -> None:
        self._active = active
        self._users: set[int] = set()
        self._lock = threading.RLock()

    def start(self, user: object) -> None:
        with self._lock:
            self._users.add(id(user))
            divert_apply(self._apply)
            divert_checkpoint(lambda original: checkpoint if self._active() else original)
            divert_scans(self._active, flat_scan, associative_scan)

    def stop(self, user: object) -> None:
        """It does no harm twice, or without `start`."""
        with self._lock:
            self._users.discard(id(user))
            if not self._users:
                undivert()

    def _apply(self, function: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (functions := self._active()) is None:
            return original(*args, **kwargs)
        if function is CheckpointFunction:
            return checkpoint(args[0], *args[2:])
        return functions.apply(function, args, kwargs)
