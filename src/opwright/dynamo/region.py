"""Running one region of a graph.

A region is handed the tensors that own its operands' memory. The views between those and the operands are taken once
for each layout, to prepare the kernels, and a warm call needs only their addresses.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opwright.backends.selection import back_end_for
from opwright.compiler.script import Script
from opwright.dynamo.nodes import SymbolicLayout
from opwright.dynamo.recipe import Recipe, carried, fused_for
from opwright.errors import TraceError
from opwright.runtime.bounded_cache import BoundedCache
from opwright.torch_internals import exact_check, private

Tensors = Sequence[torch.Tensor]
Launch = Callable[..., Tensors | None]  # from the floats and the bases; None if it does not hold for those floats

LOG = logging.getLogger("opwright.dynamo")
_MOST_LAYOUTS = 128


@dataclass(frozen=True)
class Description:
    """The ints of a call are those that the recipes take, and then a value for each symbol."""

    views: Recipe  # from the bases and the ints to the operands
    bases: tuple[int, ...]  # of each operand
    body: Recipe
    used: tuple[int, ...]  # the ints that the body takes
    destinations: tuple[
        SymbolicLayout | int, ...
    ]  # for each result, a new tensor or the operand that it is written over
    symbols: tuple[Any, ...]
    device: torch.device
    stores_anything: bool


class Region:
    __name__ = "region"  # FX names the call after it

    def __init__(self, description: Description) -> None:
        self._description = description
        self._recent: tuple[Any, Callable[..., bool], Any] = (None, bool, None)
        self._known: BoundedCache[Any, tuple[Any, Callable[..., bool], Launch]] = BoundedCache(_MOST_LAYOUTS)

    def __call__(self, integers: tuple[int, ...], floats: tuple[float, ...], *bases: torch.Tensor) -> Tensors:
        """The new tensors among its results."""
        expected, check, launch = self._recent
        if integers == expected and check(*bases) and (results := launch(floats, *bases)) is not None:
            return results
        bases = tuple(t.clone() if t.is_neg() or private("is_zero_tensor")(t) else t for t in bases)
        key = (integers, *[(t.dtype, t.device, t.shape, t.stride()) for t in bases])
        entry = self._known.get(key)
        if entry is None or (results := entry[2](floats, *bases)) is None:
            entry = integers, bool, _prepared(self._description, integers, floats, bases)
            results = entry[2](floats, *bases)
            assert results is not None
        if entry[1] is bool or not entry[1](*bases):  # the check also covers `requires_grad` and the class
            entry = self._known.remember(key, (integers, exact_check(bases) if bases else lambda: True, entry[2]))
        self._recent = entry
        return results


def _prepared(region: Description, integers: tuple[int, ...], floats: tuple[float, ...], bases: Tensors) -> Launch:
    count = len(integers) - len(region.symbols)
    values = tuple(zip(region.symbols, integers[count:], strict=True))
    layouts = {
        k: place.given(values) for k, place in enumerate(region.destinations) if isinstance(place, SymbolicLayout)
    }
    empties = {k: _allocator(layout, region.device) for k, layout in layouts.items()}

    def views(*bases: torch.Tensor) -> Tensors:
        return region.views.run([*bases, *integers[:count]])

    operands = views(*bases)
    numbers = [carried(integers[position]) for position in region.used]
    carriers = [number[1] for number in numbers if not isinstance(number, int)]
    destinations = [empties[k]() if k in empties else place for k, place in enumerate(region.destinations)]
    slots = iter(range(len(operands) + len(carriers), len(operands) + len(carriers) + len(empties)))
    into = [place if isinstance(place, int) else next(slots) for place in destinations]
    try:
        fused = fused_for(region.body, region.stores_anything)
        prepared = fused.prepare((operands, numbers, list(floats), destinations), region.device, into)
    except TraceError as error:  # it was traced for other sizes or floats when the graph was compiled
        LOG.warning("a region is left to PyTorch for these sizes: %s", error)
        given = [integers[position] for position in region.used]
        return lambda floats, *bases: _in_pytorch(region, views(*bases), [*given, *floats], empties)

    script = Script("region", "floats", *(f"b{position}" for position in range(len(bases))))
    if prepared.holds_for:
        script.add(f"if not {script.name(prepared.holds_for)}(floats): return None")
    pairs = list(zip(operands, region.bases, strict=True))
    if all(operand.untyped_storage() is bases[base].untyped_storage() for operand, base in pairs):
        arguments = [_address(operand, bases[base], f"b{base}") for operand, base in pairs]
    else:  # a reshape had to copy
        arguments = [f"*{script.name(views)}({', '.join(f'b{position}' for position in range(len(bases)))})"]
    script.add(*(f"r{k} = {script.name(empty)}()" for k, empty in empties.items()))
    results = [f"r{k}" for k in empties]
    script.add(
        f"{script.name(prepared.launch)}(floats, {', '.join([*arguments, *map(script.name, carriers), *results])})"
    )
    script.add(f"return [{', '.join(results)}]")
    return script.function()


def _allocator(layout: SymbolicLayout, device: torch.device) -> Callable[[], torch.Tensor]:
    reach = 1 + sum((extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True))
    if reach > math.prod(layout.shape):
        return partial(torch.empty_strided, layout.shape, layout.strides, dtype=layout.dtype, device=device)
    return back_end_for(device).allocator(layout.shape, layout.strides, layout.dtype)


def _address(operand: torch.Tensor, base: torch.Tensor, name: str) -> str:
    """Code for a tensor that starts where the operand does."""
    shift = operand.storage_offset() - base.storage_offset()
    if not shift and (operand.ndim or not base.ndim):  # a 0-d tensor may be passed by value
        return name
    return f"{name}.as_strided({tuple(operand.shape)}, {operand.stride()}, {name}.storage_offset() + {shift})"


def _in_pytorch(region: Description, operands: Tensors, numbers: list[Any], empties: dict[int, Any]) -> Tensors:
    results = region.body.run([*operands, *numbers])
    fresh = [empty().copy_(results[k]) for k, empty in empties.items()]
    updates = [(place, results[k].clone()) for k, place in enumerate(region.destinations) if isinstance(place, int)]
    for place, value in updates:
        operands[place].copy_(value)
    return fresh
