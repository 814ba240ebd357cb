"""Which generator a random operator draws from."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opwright.backends.opencl import devices
from opwright.ocl.arguments.placement import device_of
from opwright.ocl.arguments.schemas import Place, argument_at
from opwright.trace.trees import tensors_of

_BORROWING = threading.RLock()


@contextmanager
def standing_in(used: torch.Generator, wanted: torch.Generator) -> Iterator[None]:
    """Code that draws from `used` draws from, and advances, `wanted` instead."""
    with _BORROWING:
        own = used.get_state()
        used.set_state(wanted.get_state())
        try:
            yield
        finally:
            advanced = used.get_state()
            used.set_state(own)
            wanted.set_state(advanced)


def with_generator(kernel: Callable[..., Any], place: Place) -> Callable[..., Any]:
    """The kernel is called without its generator, which is a CPU one, and takes its seed from that."""

    def call(*args: Any, **kwargs: Any) -> Any:
        generator = argument_at(place, args, kwargs)
        if generator is None:
            return kernel(*args, **kwargs)
        args = tuple(None if item is generator else item for item in args)
        kwargs = {name: None if item is generator else item for name, item in kwargs.items()}
        device = kwargs.get("device") or device_of(tensors_of((args, kwargs)))
        with standing_in(devices.device(device.index or 0).generator, generator):
            return kernel(*args, **kwargs)

    return call
