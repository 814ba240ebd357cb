"""The Python state that a body can read, as a snapshot that can be checked quickly before each call."""

import enum
import keyword
import types
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from opwright.torch_internals import module_table_with

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()
UNREADABLE = (AttributeError, LookupError, ValueError, ReferenceError)  # an empty cell gives ValueError


class ReadKind(enum.Enum):
    """A way to read something from an owner, and how it is spelled."""

    ATTRIBUTE = "getattr({owner}, {key}, MISSING)"
    ITEM = "{owner}[{key}]"
    ENTRY = "{owner}.get({key}, MISSING)"
    CONTEXT = "{owner}.get(MISSING)"
    LENGTH = "len({owner})"
    MEMBERS = "tuple({owner})"
    NAMES = "tuple({owner}.__dict__)"
    CLASS = "type({owner})"
    ARRAY = "({owner}.shape, {owner}.dtype, {owner}.tobytes())"
    BUFFER = "memoryview({owner}).tobytes()"
    REFERENT = "({owner}() is None)"
    SUBCLASSES = "tuple(type.__subclasses__({owner}))"
    REMEMBERED = "({owner}.get({key}[0], MISSING) is {key}[1])"


READERS: dict[ReadKind, Callable[[Any, Any], Any]] = {
    kind: eval(f"lambda owner, key: {kind.value.format(owner='owner', key='key')}", {"MISSING": MISSING})
    for kind in ReadKind
}


@dataclass(frozen=True, eq=False)
class Read:
    kind: ReadKind
    owner: Any
    key: Any
    value: Any
    description: str  # as the user would write it

    def holds(self) -> bool:
        try:
            now = READERS[self.kind](self.owner, self.key)
        except UNREADABLE:
            return False
        return now is self.value or is_same(now, self.value)


def is_same(now: Any, before: Any) -> bool:
    """For values that may be equal without being one object. Unlike `==`, it tells 1 from 1.0, and 0.0 from -0.0."""
    if type(now) is not type(before):
        return False
    if type(now) is tuple:
        return len(now) == len(before) and all(a is b or is_same(a, b) for a, b in zip(now, before, strict=True))
    if isinstance(now, float | complex):
        return repr(now) == repr(before)
    return isinstance(now, int | str | bytes | types.MethodType) and now == before


def _spelled(read: Read, owner: str, key: str) -> str:
    is_name = type(read.key) is str and read.key.isascii() and read.key.isidentifier()
    if read.kind is ReadKind.ENTRY and read.value is not MISSING and type(read.owner) in (dict, types.MappingProxyType):
        return f"{owner}[{key}]"
    if read.kind is ReadKind.ATTRIBUTE and (table := module_table_with(read.owner, read.key)):
        return f"(MISSING if {key} in {owner}.__dict__ else {owner}.{table}[{key}])"  # without its slow __getattr__
    if read.kind is ReadKind.ATTRIBUTE and read.value is not MISSING and is_name and not keyword.iskeyword(read.key):
        return f"{owner}.{read.key}"  # which the interpreter specialises
    return read.kind.value.format(owner=owner, key=key)


def _has_changed(read: Read, owner: str, now: str, before: str) -> str:
    if read.kind is ReadKind.MEMBERS and not read.value and type(read.owner) in (dict, OrderedDict, set):
        return owner
    if read.kind in (ReadKind.MEMBERS, ReadKind.NAMES) and all(type(member) is str for member in read.value):
        return f"{now} != {before}"
    return f"(now := {now}) is not {before} and not is_same(now, {before})"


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

    def tensors(self) -> list[Any]:
        """What each tensor's place holds now. Unlike `current`, this generates no code and checks nothing."""
        now: dict[int, Any] = {}
        for read in self.tensor_reads:
            try:
                now[id(read.value)] = READERS[read.kind](now.get(id(read.owner), read.owner), read.key)
            except UNREADABLE:
                now[id(read.value)] = read.value
        return list(now.values())

    @cached_property
    def current(self) -> Callable[[], tuple[torch.Tensor, ...] | None]:
        """A function that gives the tensors as they are now, or None if anything else has changed."""
        names: dict[str, Any] = {
            "__name__": __name__,  # by which a trace that calls a warm op knows this for our own code
            "MISSING": MISSING,
            "is_same": is_same,
            "Tensor": torch.Tensor,
            "UNREADABLE": UNREADABLE,
        }
        slots = {id(read.value): slot for slot, read in enumerate(self.tensor_reads)}
        lines = []
        held: dict[int, str] = {}  # a tensor's attributes are those of whichever tensor has taken its place
        for n, read in enumerate(self.reads):
            names[f"owner{n}"], names[f"key{n}"], names[f"value{n}"] = read.owner, read.key, read.value
            owner = held.get(id(read.owner), f"owner{n}")
            now, slot = _spelled(read, owner, f"key{n}"), slots.get(id(read.value))
            if slot is None:
                lines.append(f"if {_has_changed(read, owner, now, f'value{n}')}: return None")
            elif read is self.tensor_reads[slot]:
                lines.append(f"if not isinstance(t{slot} := {now}, Tensor): return None")
                held[id(read.value)] = f"t{slot}"
            else:
                lines.append(f"if {now} is not t{slot}: return None")
        lines.append(f"return ({''.join(f't{slot}, ' for slot in slots.values())})")
        body = "\n        ".join(lines)
        exec(f"def current():\n    try:\n        {body}\n    except UNREADABLE: return None", names)
        return names.pop("current")

    def first_change(self) -> str | None:
        for read in self.reads:
            if State([read]).current() is None:
                return read.description
        return None
