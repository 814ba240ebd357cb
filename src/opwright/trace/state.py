"""The Python state that a body can read, as a snapshot that can be checked quickly before each call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()

# How each kind of read is spelled, for an owner and a key.
_SPELLINGS = {
    "attribute": "getattr({owner}, {key}, MISSING)",
    "item": "{owner}[{key}]",
    "entry": "{owner}.get({key}, MISSING)",
    "length": "len({owner})",
    "members": "tuple({owner})",
    "bytes": "({owner}.shape, {owner}.dtype, {owner}.tobytes())",
}
READERS: dict[str, Callable[[Any, Any], Any]] = {
    kind: eval(f"lambda owner, key: {spelling.format(owner='owner', key='key')}", {"MISSING": MISSING})
    for kind, spelling in _SPELLINGS.items()
}


@dataclass(frozen=True, eq=False)
class Read:
    kind: str
    owner: Any
    key: Any
    value: Any
    description: str  # as the user would write it


def is_same(now: Any, before: Any) -> bool:
    """For values that may be equal without being one object. Unlike `==`, it tells 1 from 1.0, and 0.0 from -0.0."""
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        return len(now) == len(before) and all(a is b or is_same(a, b) for a, b in zip(now, before, strict=True))
    return repr(now) == repr(before) if isinstance(now, float) else isinstance(now, int | str | bytes) and now == before


@dataclass(eq=False)
class State:
    """A read that gave a tensor is not compared: whichever tensor it gives now is an input of the op."""

    reads: list[Read] = field(default_factory=list)

    @cached_property
    def tensor_reads(self) -> list[Read]:
        """The first read of each tensor."""
        first: dict[int, Read] = {}
        for read in self.reads:
            if isinstance(read.value, torch.Tensor):
                first.setdefault(id(read.value), read)
        return list(first.values())

    @cached_property
    def current(self) -> Callable[[], tuple[torch.Tensor, ...] | None]:
        """A function that gives the tensors as they are now, or None if anything else has changed."""
        names: dict[str, Any] = {"MISSING": MISSING, "is_same": is_same, "Tensor": torch.Tensor}
        slots = {id(read.value): slot for slot, read in enumerate(self.tensor_reads)}
        lines = []
        for n, read in enumerate(self.reads):
            names[f"owner{n}"], names[f"key{n}"], names[f"value{n}"] = read.owner, read.key, read.value
            now, slot = _SPELLINGS[read.kind].format(owner=f"owner{n}", key=f"key{n}"), slots.get(id(read.value))
            if slot is None:
                lines.append(f"if (now := {now}) is not value{n} and not is_same(now, value{n}): return None")
            elif read is self.tensor_reads[slot]:
                lines.append(f"if not isinstance(t{slot} := {now}, Tensor): return None")
            else:
                lines.append(f"if {now} is not t{slot}: return None")
        lines.append(f"return ({''.join(f't{slot}, ' for slot in slots.values())})")
        body = "\n        ".join(lines)
        exec(f"def current():\n    try:\n        {body}\n    except (LookupError, ValueError): return None", names)
        return names.pop("current")

    def first_change(self) -> str | None:
        for read in self.reads:
            if State([read]).current() is None:
                return read.description
        return None
