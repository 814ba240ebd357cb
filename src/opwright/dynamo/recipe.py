"""Some of a graph's nodes as a function. It has no names in it, so repeated layers have equal recipes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node

from opwright.dynamo.inlining import RUN, inline_program
from opwright.ops.fused import Fused
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.elementwise.casts import rounded
from opwright.trace.symbolic import Cell, Symbolic
from opwright.trace.trees import tree_map

_LONGEST = 2**63 - 1  # of a tensor


@dataclass(frozen=True)
class _Slot:
    """An input, or after those the result of a step."""

    number: int


@dataclass(frozen=True)
class Recipe:
    text: str  # compared in place of the steps, because 1, 1.0 and True are equal
    steps: tuple[tuple[Callable[..., Any], Any, Any], ...] = field(compare=False)
    results: tuple[int, ...]
    inputs: int

    @staticmethod
    def of(
        inputs: Sequence[Node], nodes: Sequence[Node], results: Sequence[Node], instead: Mapping[Any, Any] | None = None
    ) -> "Recipe":
        """`instead` gives operators to call in place of others."""
        slots = {node: number for number, node in enumerate([*inputs, *nodes])}
        calls = [((instead or {}).get(node.target, node.target), node.args, node.kwargs) for node in nodes]
        steps = _replaced(tuple(calls), Node, lambda node: _Slot(slots[node]))
        return Recipe(repr(steps), steps, tuple(slots[node] for node in results), len(inputs))

    def run(self, inputs: Sequence[Any], is_traced: bool = False) -> list[torch.Tensor]:
        values = list(inputs)
        for step in self.steps:
            function, args, kwargs = _replaced(step, _Slot, lambda slot: values[slot.number])
            result = (inline_program if is_traced and function is RUN else function)(*args, **kwargs)
            values.append(tree_map(_as_stored, result) if is_traced else result)
        return [values[number] for number in self.results]


def as_body(recipe: Recipe) -> Callable[..., list[torch.Tensor]]:
    """For the tracer. It takes tensors, ints as `carried` gives them, floats, and each result's destination.

    A destination is a tensor, or the position of one among the first.
    """

    def region(tensors: Any, integers: Any, floats: Any, destinations: Any) -> list[torch.Tensor]:
        numbers = [item if isinstance(item, int) else item[0] * item[1].shape[0] for item in integers]
        results = recipe.run([*tensors, *numbers, *floats], is_traced=True)
        for result, destination in zip(results, destinations, strict=True):
            like = tensors[destination] if isinstance(destination, int) else destination
            # The comparison also tells the tracer that the two have the same sizes.
            if result is None or result.dtype != like.dtype or tuple(result.shape) != tuple(like.shape):
                raise Unsupported("the graph declares another shape or dtype for its result")
        return results

    return region


@lru_cache(maxsize=4096)
def fused_for(recipe: Recipe, stores_anything: bool) -> Fused:
    return Fused(as_body(recipe), stores_anything=stores_anything)


def carried(integer: int) -> Any:
    """As a sign and the length of a tensor, which keeps its value out of the kernels, if a length can be that."""
    if isinstance(integer, bool) or abs(integer) > _LONGEST:
        return integer
    return -1 if integer < 0 else 1, torch.empty(abs(integer), dtype=torch.uint8, device="meta")


def _as_stored(item: Any) -> Any:
    """Every node's value is rounded to its dtype, so it is the same whether it is fused, saved or computed again."""
    if not isinstance(item, Symbolic) or (value := rounded(item.cell.read())) is item.cell.read():
        return item
    return Symbolic.of(Cell(value), item.device)


def _replaced(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_replaced(item, kind, replace) for item in tree)
    if isinstance(tree, dict):
        return {key: _replaced(item, kind, replace) for key, item in tree.items()}
    return replace(tree) if isinstance(tree, kind) else tree
