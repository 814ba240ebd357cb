"""Catching `Function.apply`, `checkpoint`, the scans and FlexAttention, which PyTorch shows to no `__torch_function__`.

A user may have bound any of them to a name long before the trace. So what they call in their turn is replaced, for as
long as any thread is tracing, and the other threads' calls are passed on.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.checkpoint import CheckpointFunction

from opwright.trace.checkpoints import checkpoint
from opwright.trace.composites.block_masks import create_block_mask, create_mask, listed_blocks
from opwright.trace.composites.flex import flex_attention
from opwright.trace.composites.higher_order import associative_scan, flat_scan
from opwright.trace.functions import Functions
from opwright.trace.torch_internals import divert_apply, divert_checkpoint, divert_functions, divert_scan, undivert


class Diversions:
    """`active` gives the calling thread's `Functions`, if it is tracing."""

    def __init__(self, active: Callable[[], Functions | None]) -> None:
        self._active = active
        self._users: set[int] = set()
        self._lock = threading.RLock()
        self._own = threading.local()

    def start(self, user: object) -> None:
        with self._lock:
            self._users.add(id(user))
            divert_apply(self._apply)
            divert_checkpoint(lambda original: checkpoint if self._active() else original)
            divert_scan(self._active, flat_scan)
            divert_functions(self._active, associative_scan, create_block_mask, create_mask, listed_blocks)
            divert_functions(lambda: self._active() or getattr(self._own, "is_plain", False), flex_attention)

    def stop(self, user: object) -> None:
        """It does no harm twice, or without `start`."""
        with self._lock:
            self._users.discard(id(user))
            if not self._users:
                undivert()

    @contextmanager
    def plain_flex_attention(self) -> Iterator[None]:
        """For a body that runs eagerly, since PyTorch's own has no gradient on the CPU."""
        user, before = object(), getattr(self._own, "is_plain", False)
        try:
            self._own.is_plain = True
            self.start(user)
            yield
        finally:
            self._own.is_plain = before
            self.stop(user)

    def _apply(self, function: Any, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (functions := self._active()) is None:
            return original(*args, **kwargs)
        if function is CheckpointFunction:
            return checkpoint(args[0], *args[2:])
        return functions.apply(function, args, kwargs)
