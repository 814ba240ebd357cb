"""Reporting a user's mistake in one line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from opwright.errors import OpwrightError


class UsageError(OpwrightError):
    """The command line is wrong."""


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


@contextmanager
def reported(subject: str, file: str | None) -> Iterator[None]:
    """Whatever the user's code raises becomes an `OpwrightError` that names the last line reached in `file`."""
    try:
        yield
    except OpwrightError:
        raise
    except (Exception, SystemExit) as error:
        lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == file]
        place = f"{file}:{lines[-1]}" if lines else subject
        raise OpwrightError(f"{place}: {type(error).__name__}: {error}") from error
