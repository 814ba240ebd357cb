"""The `opwright` command."""

import io
import os
import sys
from collections.abc import Sequence

from opwright import host
from opwright.cli.errors import UsageError, one_line
from opwright.cli.parser import parse
from opwright.errors import OpwrightError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 2 for a mistake in the command, or 1 if the op or its file fails."""
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
        _show(options.command(options))
    except OpwrightError as error:
        print(f"opwright: error: {one_line(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as after `| head`. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0


def _show(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may hold letters that the code page lacks
    try:
        print(text, flush=True)
    except OSError as error:
        if host.is_closed_pipe(error):
            raise BrokenPipeError from error
        raise
