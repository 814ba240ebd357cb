"""Logging how long a stage of a program takes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LOG = logging.getLogger("opwright.graph")


@contextmanager
def timer(title: str | None = None, log_to_wandb: bool = True) -> Iterator[None]:
    """Logs the start and the duration of its body, at the level INFO. Nothing is sent to wandb."""
    _LOG.info("Starting %s", title or "a timer")
    start = time.perf_counter()
    yield
    _LOG.info("%s duration: %.2f s", title or "Timer", time.perf_counter() - start)
