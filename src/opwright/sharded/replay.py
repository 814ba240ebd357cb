"""Running a function again in backward as it ran in forward: with the same random numbers and the same autocast."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor


def with_current_autocast(f: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """`f`, to run under the autocast setting that is in force now, wherever it is called."""
    if not torch.amp.is_autocast_available(device.type):
        return f
    dtype, enabled = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def pinned(*arguments: Tensor) -> Tensor:
        # Autocast's cache would keep a copy of every shard that had passed through.
        with torch.autocast(device.type, dtype, enabled, cache_enabled=False):
            return f(*arguments)

    return pinned


def random_replay(device: torch.device) -> Callable[[], AbstractContextManager[None]]:
    """Makes contexts in which the default generators of the CPU and of `device` start from where they are now."""

    def get_state() -> list[Tensor]:
        on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
        return [torch.get_rng_state(), *on_device]

    def set_state(state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(state[1], device)

    start = get_state()

    @contextmanager
    def replay() -> Iterator[None]:
        outer = get_state()
        set_state(start)
        try:
            yield
        finally:
            set_state(outer)

    return replay
