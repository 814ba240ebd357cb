"""Writing to standard output, on any system."""

import io
import sys

from opwright import host


def show(text: str, end: str = "\n") -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may hold letters that the code page lacks
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        if host.is_closed_pipe(error):
            raise BrokenPipeError from error
        raise
