"""Cleaning up when Ctrl-C may come at any line, those of the clean-up included."""

import contextlib
import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def then_always(work: Callable[[], T], clean_up: Callable[[], None]) -> T:
    """`clean_up` must do no harm if it runs twice, or if `work` never began.

    A `with` or a `finally` is not enough: an interrupt can land inside `__enter__`, `__exit__` or the clause itself.
    """
    try:
        result = work()
        clean_up()
    except BaseException as error:
        try:
            _close_abandoned_contexts(error)
            clean_up()
        except BaseException:
            clean_up()
            raise
        raise
    return result


def _close_abandoned_contexts(error: BaseException) -> None:
    """One that was interrupted on its way in or out would otherwise do its exit whenever the traceback is dropped."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib) and frame.f_code.co_name in ("__enter__", "__exit__"):
            with contextlib.suppress(Exception):
                frame.f_locals["self"].gen.close()
