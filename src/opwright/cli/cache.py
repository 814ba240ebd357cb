"""`opwright cache`."""

from argparse import Namespace
from collections.abc import Sequence

from opwright import config
from opwright.errors import OpwrightError
from opwright.runtime import disk_cache


def command(options: Namespace) -> str:
    """Show or clear the compiled kernels that are kept on disk."""
    folder, entries = config.cache_directory(), disk_cache.entries()
    if options.action == "show":
        return f"{_amount(entries)} in {folder}\nThe limit is {config.cache_bytes() >> 20} MiB."
    try:
        removed = [entry for entry in entries if disk_cache.remove(entry)]
    except OSError as error:
        raise OpwrightError(f"cannot clear {folder}: {error.strerror}. Check that you may write to it.") from None
    left = "\nFiles that other programs have open were left." * (len(removed) < len(entries))
    return f"Removed {_amount(removed)} from {folder}{left}"


def _amount(entries: Sequence[disk_cache.Entry]) -> str:
    """The size includes the launch plans that go with the kernels."""
    count = sum(entry.path.suffix == disk_cache.Content.KERNEL for entry in entries)
    return f"{count} kernel{'s' * (count != 1)} ({sum(entry.size for entry in entries) / 2**20:.1f} MiB)"
