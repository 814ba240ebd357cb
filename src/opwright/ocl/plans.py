"""The warm path of every operator: describe the call, look its plan up, and run that."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.bounded_cache import BoundedCache

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# Takes the call's floats and tensors, flattened, and then the call as it came.
Plan = Callable[[list[float], list[Tensor], Args, Kwargs], Any]

_MOST_PLANS = 1024
_MOST_FLOATS = 64
_STATIC = frozenset((int, bool, str, type(None), torch.dtype))
_SEQUENCES = frozenset((list, tuple, torch.Size))


def planned(make_plan: Callable[[Args, Kwargs], Plan]) -> Callable[..., Any]:
    """A plan serves every call that differs only in its floats and in the data of its tensors."""
    plans: BoundedCache[tuple[Any, ...], Plan] = BoundedCache(_MOST_PLANS)
    default_dtype, find = torch.get_default_dtype, plans.get

    def call(*args: Any, **kwargs: Any) -> Any:
        parts: list[Any] = [default_dtype()]
        tensors: list[Tensor] = []
        floats: list[float] = []
        _describe(args, parts, tensors, floats)
        if kwargs:
            parts += kwargs
            _describe(kwargs.values(), parts, tensors, floats)
        plan = find(key := tuple(parts))
        if plan is None:
            plan = plans.remember(key, make_plan(args, kwargs))
        return plan(floats, tensors, args, kwargs)

    return call


def by_floats(make_plan: Callable[[Args, Kwargs], tuple[Plan, Any]], first: tuple[Plan, Any]) -> Plan:
    """For a function that branches on its floats. Each plan comes with a test, too slow for every call, or None."""
    known = [first]
    chosen: BoundedCache[tuple[float, ...], Plan] = BoundedCache(_MOST_FLOATS)

    def choose(floats: list[float], tensors: list[Tensor], args: Args, kwargs: Kwargs) -> Any:
        plan = chosen.get(key := tuple(floats))
        if plan is None:
            plan = next((plan for plan, holds_for in known if holds_for is None or holds_for(floats)), None)
            if plan is None:
                known[:] = [make_plan(args, kwargs), *known[:7]]
                plan = known[0][0]
            chosen.remember(key, plan)
        return plan(floats, tensors, args, kwargs)

    return choose


def _describe(items: Iterable[Any], parts: list[Any], tensors: list[Tensor], floats: list[float]) -> None:
    for item in items:
        kind = type(item)
        if kind is float:
            floats.append(item)
            parts.append(kind)
        elif kind in _STATIC:
            parts += kind, item
        elif isinstance(item, Tensor):
            tensors.append(item)
            parts += item.shape, item.stride(), item.dtype, item.device
        elif kind not in _SEQUENCES:
            parts += kind, item
        elif item and type(item[0]) is int:
            parts.append(tuple(item))
        else:
            parts.append(len(item))
            _describe(item, parts, tensors, floats)
