"""Plain aligned text, which reads the same in a terminal, a pipe and a bug report."""

from collections.abc import Sequence
from itertools import zip_longest


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, and the others right. Rows may differ in length."""
    first, *widths = (max(map(len, column)) for column in zip_longest(*rows, fillvalue=""))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for label, *cells in rows)


def format_time(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def format_count(count: float) -> str:
    return _with_prefix(count).rstrip()


def format_bytes(count: float) -> str:
    return f"{_with_prefix(count)}B"


def _with_prefix(count: float) -> str:
    """Three digits, and a decimal prefix."""
    for prefix in ("", *"kMGTP"):
        if count < 999.5:
            return f"{count:.3g} {prefix}"
        count /= 1000
    return f"{count:.3g} E"
