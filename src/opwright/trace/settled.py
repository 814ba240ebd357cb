"""What a symbolic size or float turns into when its trace ends, if the body has kept it in a cache or an attribute.

An object cannot become an `int`. So the places that hold it are given the plain number, and for those that cannot be
changed, such as a bounded `lru_cache`, the object itself now acts as that number.
"""

import gc
import math
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

_DEEPEST_TUPLES = 3


class Settled:
    value: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.value,)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(self.value, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return func(*unsettled(tuple(args)), **{key: unsettled(item) for key, item in (kwargs or {}).items()})


class _SettledInt(Settled):
    def __index__(self) -> int:
        return self.value


def unsettled(item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)(map(unsettled, item))
    return item.value if issubclass(type(item), Settled) else item


def settle(number: Any, value: float) -> None:
    number.__dict__["value"] = value
    vars(object)["__class__"].__set__(number, _SettledInt if isinstance(value, int) else Settled)
    number.__dict__ = {"value": value}


def replace_in_holders(numbers: Sequence[Settled]) -> None:
    """In dicts, sets, lists, attributes and cells, and in the tuples that those hold."""
    old: tuple[Any, ...] = tuple(numbers)
    new = {id(number): number.value for number in old}
    for _ in range(_DEEPEST_TUPLES + 1):
        holders = [holder for holder in gc.get_referrers(*old) if holder is not old and holder is not numbers]
        old = tuple(holder for holder in holders if _is_plain_tuple(holder))
        for holder in holders:
            _replace_in(holder, new)
        del holders
        if not old:
            return
        new |= {id(holder): _rebuilt(holder, [new.get(id(item), item) for item in holder]) for holder in old}


def _is_plain_tuple(holder: Any) -> bool:
    return type(holder) in (tuple, torch.Size) or (issubclass(type(holder), tuple) and hasattr(holder, "_make"))


def _rebuilt(holder: Any, items: list[Any]) -> Any:
    return holder._make(items) if hasattr(holder, "_make") else type(holder)(items)


def _replace_in(holder: Any, new: dict[int, Any]) -> None:
    kind = type(holder)
    if kind in (dict, OrderedDict, defaultdict):
        # A class's own dict is left alone, since the interpreter keeps what it has looked up there.
        if "__module__" not in holder or "__doc__" not in holder:
            items = [(new.get(id(key), key), new.get(id(item), item)) for key, item in list(holder.items())]
            if any(id(key) in new for key in holder):
                holder.clear()
            holder.update(items)
    elif kind is set:
        members = [member for member in holder if id(member) in new]
        holder.difference_update(members)
        holder.update(new[id(member)] for member in members)
    elif kind in (list, deque):
        for position in [position for position, item in enumerate(holder) if id(item) in new]:
            holder[position] = new[id(holder[position])]
    elif kind is types.CellType:
        holder.cell_contents = new.get(id(holder.cell_contents), holder.cell_contents)
    elif kind.__dictoffset__ and type(attributes := getattr(holder, "__dict__", None)) is dict:
        _replace_in(attributes, new)


def _forwarded(function: Any, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(unsettled(other), self.value)
    return lambda self, *others: function(self.value, *map(unsettled, others))


for _name in "add sub mul truediv floordiv mod divmod pow and or xor lshift rshift".split():
    _function = getattr(operator, f"__{_name}__", divmod)
    setattr(Settled, f"__{_name}__", _forwarded(_function))
    setattr(Settled, f"__r{_name}__", _forwarded(_function, reflected=True))
for _function in (
    *(bool, int, float, complex, hash, repr, round, format, math.floor, math.ceil, math.trunc),
    *(getattr(operator, _name) for _name in "eq ne lt le gt ge neg pos abs invert".split()),
):
    setattr(Settled, f"__{_function.__name__}__", _forwarded(_function))
