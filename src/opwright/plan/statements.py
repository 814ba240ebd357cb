"""A stored definition as a statement: one expression that reads only inputs and other stored definitions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from opwright.ir.definitions import Define, Definition, Load, is_local, local_nodes
from opwright.ir.expressions import TRUE, Expr
from opwright.ir.index import (
    Axis,
    Shape,
    volume,
)
from opwright.ir.kernel.buckets import TINY
from opwright.ir.node import Node, rewrite
from opwright.ir.reductions import Reduce, Reducer, bound_axes
from opwright.ir.sizes import Sizes


@dataclass(frozen=True)
class Statement:
    """`target[indices] = value` at each point of `axes`, reduced over `over` if there is a reducer."""

    target: Definition
    indices: Shape
    axes: tuple[Axis, ...]
    value: Expr
    reducer: Reducer | None = None
    over: tuple[Axis, ...] = ()
    mask: Expr = TRUE  # for a scatter

    @property
    def result(self) -> Expr:
        return Reduce.build(self.reducer, self.over, self.value) if self.reducer else self.value

    @cached_property
    def nodes(self) -> list[Node]:
        return local_nodes([self.value, self.mask, *self.indices])

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @cached_property
    def nested(self) -> frozenset[Reduce]:
        return frozenset(node for node in self.nodes if isinstance(node, Reduce))

    def substituted(self, given: Mapping[Any, Any]) -> "Statement":
        """With axes replaced by indices, or loads by their values."""
        new = rewrite([self.value, self.mask, *self.indices], given=given, enter=is_local)
        return replace(
            self,
            indices=tuple(new[position] for position in self.indices),
            axes=bound_axes(given.get(axis, axis) for axis in self.axes),
            over=bound_axes(given.get(axis, axis) for axis in self.over),
            value=new[self.value],
            mask=new[self.mask],
        )


def is_tiny_reduction(tensor: Definition, sizes: Sizes) -> bool:
    """Such a one is written out term by term, and is then pointwise like any other."""
    return (
        isinstance(tensor, Define)
        and isinstance(tensor.body, Reduce)
        and sizes.at_least(TINY, volume(tensor.body.over))
    )
