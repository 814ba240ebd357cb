"""The command line's use of PyTorch's private names."""

from typing import Any


def allocations(profile: Any) -> list[int]:
    """The bytes of each allocation on the CPU that a finished profiler saw, in order. A release is negative."""
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
