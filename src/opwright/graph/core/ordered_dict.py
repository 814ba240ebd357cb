"""The addons' ordered dictionary."""

import collections
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class OrderedDict(collections.OrderedDict[Key, Value]):
    def idx(self, idx: int) -> Value:
        """The value at that position."""
        return list(self.values())[idx]
