"""The `opwright` command."""

import os
import sys
from collections.abc import Sequence

from opwright.cli.errors import UsageError, one_line
from opwright.cli.output import show
from opwright.cli.parser import parse
from opwright.errors import OpwrightError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 2 for a mistake in the command, or 1 if the op or its file fails."""
    try:
        options = parse(sys.argv[1:] if argv is None else argv)
        show(options.command(options))
    except OpwrightError as error:
        print(f"opwright: error: {one_line(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except BrokenPipeError:  # as after `| head`. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    return 0
