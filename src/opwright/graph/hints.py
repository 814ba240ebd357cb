"""What only tunes a program for an IPU. Each is accepted, so that such programs run, and does nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def in_sequence(enabled: bool | str = True) -> Iterator[None]:
    """Does nothing, because ops always take effect in the order that they are written."""
    yield


@contextmanager
def ipu(ipu: int) -> Iterator[None]:
    """Does nothing, because a session has one device."""
    yield


@contextmanager
def io_tiles() -> Iterator[None]:
    """Does nothing, because a device has no tiles."""
    yield


@contextmanager
def merge_exchange() -> Iterator[None]:
    """Does nothing, because transfers are made one at a time."""
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Does nothing, because transfers do not overlap with arithmetic."""
    yield


def apply_pre_alias_patterns(ir: Any, level: str = "default") -> None:
    """Does nothing, because no op needs rewriting before a session is made."""


def decompose_sum(graph: Any) -> None:
    """Does nothing, because gradients are already added as they arrive."""


def set_available_memory_proportion_by_ipu(ir: Any, proportions: Iterable[float]) -> None:
    """Does nothing, because the compiler plans each kernel's scratch memory."""


def set_graph_available_memory_proportion_by_ipu(graph: Any, proportions: Iterable[float]) -> None:
    """Does nothing, as `set_available_memory_proportion_by_ipu`."""


def disable_fc_pass(ir: Any) -> None:
    """Does nothing, because there is one way to plan a product."""


enable_fc_pass = disable_fc_pass
