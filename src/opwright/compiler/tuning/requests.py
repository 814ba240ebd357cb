"""What the user has asked of tuning. It is read where a launcher is made, and passed on from there.

A request holds for the whole process, because autograd may run backward on a thread of its own.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from opwright import config
from opwright.compiler.tuning import winners
from opwright.compiler.tuning.policy import Policy

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    kernels: int
    tried: int
    untried: int  # for lack of time
    refused: int  # for a result that differs from the default's, or by the driver
    seconds_before: float
    seconds_after: float


@dataclass
class Search:
    seconds: float  # for each call that is tuned
    again: bool = False  # also the kernels that have been tuned before
    outcomes: list[Outcome] = field(default_factory=list)


_stored: dict[Path, Policy] = {}
_policies: list[Policy] = []
_searches: list[Search | None] = []


def current_policy() -> Policy:
    if _policies:
        return _policies[-1]
    if (path := config.tuning_file()) not in _stored:
        _stored[path] = Policy(winners.read(path))
    return _stored[path]


def current_search() -> Search | None:
    if _searches:
        return _searches[-1]
    seconds = config.tuning_seconds()
    return None if seconds is None else Search(seconds)


def keep(found: winners.Winners) -> Policy:
    path = config.tuning_file()
    _stored[path] = Policy(winners.add(path, found))
    return _stored[path]


def searching(search: Search | None) -> AbstractContextManager[None]:
    return _pushed(_searches, search)


def random_schedules(seed: int) -> AbstractContextManager[None]:
    """For testing that every option gives a correct kernel. It affects the ops that are first called inside it."""
    return _pushed(_policies, Policy(seed=seed))


@contextmanager
def _pushed(stack: list[T], item: T) -> Iterator[None]:
    stack.append(item)
    try:
        yield
    finally:
        stack.pop()
