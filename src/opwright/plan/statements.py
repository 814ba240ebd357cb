"""A stored definition as a statement: one expression that reads only inputs and other stored definitions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import Define, Definition, Load, is_local, local_nodes, reads_data
from opwright.ir.expressions import TRUE, Expr
from opwright.ir.index import (
    ONE,
    Axis,
    Shape,
    volume,
)
from opwright.ir.kernel.buckets import REUSE, TINY
from opwright.ir.loops import Loop, Sweep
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
    disjoint: tuple[Axis, ...] = ()  # along which a scatter's updates are known not to meet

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
            disjoint=bound_axes(given.get(axis, axis) for axis in self.disjoint),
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


@dataclass(frozen=True)
class OpaqueStatement:
    """A library's convolution or a loop, which writes `targets`."""

    work: Convolution | Loop | Sweep
    operands: tuple[Definition, ...]
    targets: tuple[Definition, ...]


def is_pairwise(statement: Statement, sizes: Sizes) -> bool:
    """Whether the reduction reads every operand many times over."""
    if not statement.axes or not statement.loads:
        return False
    domain = statement.axes + statement.over

    def is_reused(load: Load) -> bool:
        missing = volume(set(domain) - load.axes)
        if any(map(reads_data, load.indices)):  # the same rows of a table come up again and again
            return sizes.at_least(volume(domain), load.source.numel * REUSE)
        if missing is ONE:  # overlapping windows
            return sizes.at_least(volume(domain), load.source.numel * REUSE * 8)
        return bool(statement.nested) or sizes.at_least(missing, REUSE)

    return all(map(is_reused, statement.loads))
