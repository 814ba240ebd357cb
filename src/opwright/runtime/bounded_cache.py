"""The cache in front of every launch."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that `remember` keeps within a capacity, by evicting the entries that were remembered longest ago.

    A look-up is the dict's own, so it does not count as a use. Threads may share one without a lock.
    """

    __slots__ = ("_capacity",)

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def remember(self, key: K, value: V) -> V:
        self.pop(key, None)
        self[key] = value
        if len(self) > self._capacity:
            for oldest in list(self)[: -self._capacity]:  # one call, so no other thread runs while it iterates
                self.pop(oldest, None)
        return value
