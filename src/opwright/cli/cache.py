"""`opwright cache`."""

from argparse import Namespace
from collections.abc import Sequence

from opwright.errors import OpwrightError
from opwright.runtime import disk_cache


def command(options: Namespace) -> str:
    """Show or clear the compiled kernels that are kept on disk."""
    folder, entries = disk_cache.directory(), disk_cache.entries()
    if options.action == "show":
        return f"{_amount(entries)} in {folder}\nThe limit is {disk_cache.limit() >> 20} MiB."
    for entry in entries:
        try:
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            raise OpwrightError(f"cannot clear {folder}: {error.strerror}. Check that you may write to it.") from None
    return f"Removed {_amount(entries)} from {folder}"


def _amount(entries: Sequence[disk_cache.Entry]) -> str:
    return f"{len(entries)} kernel{'s' * (len(entries) != 1)} ({sum(entry.size for entry in entries) / 2**20:.1f} MiB)"
