"""The self-test's report, which goes to the terminal and to a file as it is made."""

import os
import platform
import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from opwright.backends.verdicts import Subject
from opwright.cli.errors import UsageError
from opwright.cli.output import show
from opwright.cli.selftest.jobs import Outcome


class Report:
    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self.path = path
        self._width = max(map(len, names))
        self._append("", "w")

    def say(self, text: str = "", end: str = "\n") -> None:
        self._append(text + end)
        with suppress(BrokenPipeError):  # the verdict and the exit status must not depend on a reader
            show(text, end)

    def describe(self, device: str, subject: Subject) -> None:
        settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("OPWRIGHT_")]
        self.say(f"{device}: {subject.device}\n{subject.driver}")
        self.say(f"Opwright {subject.version}, PyTorch {torch.__version__}, Python {platform.python_version()}")
        self.say(", ".join([platform.platform(), *settings]))

    def heading(self, title: str, columns: Sequence[str]) -> None:
        self.say(f"\n{title:{self._width + 8}}{_cells(columns)}")

    def begin_row(self, number: int, count: int, name: str) -> None:
        """Before the job runs, so that the last line names the one that took the machine down."""
        self.say(f"{f'{number}/{count}':>6}  {name:{self._width}}", end="")

    def end_row(self, cells: Sequence[str]) -> None:
        self.say(_cells(cells))

    def note(self, outcome: Outcome) -> None:
        """Below its row. The terminal gets only what went wrong."""
        text = textwrap.indent(outcome.detail.strip(), " " * 10)
        if outcome.status.is_failure:
            self.say(text)
        elif text:
            self._append(f"{text}\n")

    def conclude(self, text: str) -> None:
        """In the file alone, since the command prints its own last line."""
        self.say()
        self._append(f"{text}\n")

    def _append(self, text: str, mode: str = "a") -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
        except OSError as error:
            raise UsageError(
                f"the report cannot be written to {self.path} ({error.strerror}). Name another file with --report."
            ) from None


def _cells(cells: Sequence[str]) -> str:
    return "".join(f"  {cell:>13}" for cell in cells)
