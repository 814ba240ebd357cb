"""Inlining: a stored definition becomes a statement, with all that is not stored written out inside it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from opwright.ir.definitions import Define, Definition, DisjointScatter, Input, Load, Scan, Scatter, is_local
from opwright.ir.expressions import TRUE, Apply, Expr, const, is_constant, operands_of
from opwright.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Quotient,
    Shape,
    Size,
    axes_of,
    in_order,
    index,
    indices_of,
    never_negative,
    substitute,
    volume,
)
from opwright.ir.inlining import open_load
from opwright.ir.kernel.buckets import TINY
from opwright.ir.kernel.nodes import NestedAxis
from opwright.ir.kernel.unrolling import unrolled
from opwright.ir.node import Node, postorder
from opwright.ir.primitives import CAST, cast, detach, row_major, select, where, with_gradient_of
from opwright.ir.reductions import SUM, Reduce, bound_axes
from opwright.ir.sizes import Sizes
from opwright.plan.statements import Statement, is_tiny_reduction
from opwright.target import Target


class Inliner:
    def __init__(
        self, definitions: Sequence[Definition], stored: Iterable[Definition], sizes: Sizes, target: Target
    ) -> None:
        self.fixed: dict[Node, Index] = {}  # the sizes that unrolling has settled
        self._sizes = sizes
        self._target = target
        self._stored = set(stored)
        self._done: dict[Node, Any] = {}
        self._opened: dict[Load, Expr] = {}
        # Nested reductions name their axes by depth, so that one never captures the axis of another around it.
        self._depths: dict[Definition, int] = {}
        for tensor in definitions:
            below = max((self._depths[s] for s in tensor.sources if s not in self._stored), default=0)
            self._depths[tensor] = below + (isinstance(tensor, Define) and tensor.is_reduction)

    def whole(self, target: Definition, source: Definition) -> Statement:
        """The statement that fills `target` with the elements of `source`."""
        value = self._inline(source.element)
        return self._split(Statement(target, indices_of(target.shape), _looped(target.shape), value))

    def statement(self, tensor: Definition) -> Statement:
        """For a scatter, this is the update that follows `whole(tensor, tensor.initial)`."""
        if isinstance(tensor, Scatter):
            indices = tuple(map(self._inline, tensor.indices))
            value, mask = self._inline(tensor.value), self._inline(tensor.mask)
            disjoint = _looped(tensor.domain[:1]) if isinstance(tensor, DisjointScatter) else ()
            axes = _looped(tensor.domain)
            return self._split(Statement(tensor, indices, axes, value, tensor.reducer, mask=mask, disjoint=disjoint))
        if isinstance(tensor, Scan):
            value = self._inline(tensor.step(tensor.previous))
            return Statement(tensor, indices_of(tensor.shape), _looped(tensor.shape), value)
        if not isinstance(tensor, Define):
            return self.whole(tensor, tensor.sources[0])
        body, place = tensor.body, (tensor, indices_of(tensor.shape), _looped(tensor.shape))
        if isinstance(body, Reduce) and not is_tiny_reduction(tensor, self._sizes):
            statement = Statement(*place, self._inline(body.body), body.reducer, body.over)
            return self._split(_as_one_sum(statement) if self._target.has_shared_memory else statement)
        return self._split(Statement(*place, self._inline(body)))

    def _split(self, statement: Statement) -> Statement:
        """Where `i // d` occurs and `d` divides the extent of `i`, loop over the quotient and the remainder instead."""
        while (split := _find_split(statement, self._sizes)) is not None:
            axis, inner = split
            high, low = Axis(f"{axis.name}h", axis.extent // inner), Axis(f"{axis.name}l", inner)
            statement = statement.substituted({axis: index(high) * inner + low})
        return statement

    def _inline(self, root: Any) -> Any:
        for node in postorder([] if root in self._done else [root], self._parts):
            self._done[node] = self._done[self._opened[node]] if node in self._opened else self._rebuilt(node)
        return self._done[root]

    def _parts(self, node: Node) -> list[Node]:
        parts: Sequence[Node] = node.children
        if _is_empty(node):
            parts = []
        elif isinstance(node, Load) and not isinstance(node.source, Input) and node.source not in self._stored:
            parts = [self._open(node)]
        elif isinstance(node, Apply) and node.primitive is with_gradient_of:
            parts = node.operands[:1]
        return [part for part in parts if is_local(part) and part not in self._done]

    def _open(self, load: Load) -> Expr:
        source, over = load.source, []
        if isinstance(source, Define) and isinstance(source.body, Reduce):
            depth = self._depths[source]
            over = [NestedAxis(f"k{depth}_{n}", axis.extent) for n, axis in enumerate(source.body.over)]
        self._opened[load] = open_load(load, over)
        return self._opened[load]

    def _rebuilt(self, node: Node) -> Node:
        """Gradients have been taken, so the primitives that only steer them go."""
        if isinstance(node, Load | Reduce) and _is_empty(node):
            return node.reducer.identity(node.dtype) if isinstance(node, Reduce) else const(0, node.dtype)
        if isinstance(node, Apply) and node.primitive in (detach, row_major, with_gradient_of):
            return self._done[node.operands[0]]
        if isinstance(node, Apply) and node.primitive is where:
            return Apply.build(select, tuple(self._done[operand] for operand in node.operands), node.dtype)
        if isinstance(node, Apply) and node.primitive is CAST:
            return cast(self._done[node.operands[0]], node.dtype)
        rebuilt = node.rebuilt(self._done)
        while isinstance(rebuilt, Reduce) and self._sizes.at_least(TINY, volume(rebuilt.over)):
            axis = rebuilt.over[-1]
            count = self._sizes.fix(axis.extent)
            if isinstance(axis.extent.atom, Size):
                self.fixed[axis.extent.atom] = index(count)
            rebuilt = unrolled(rebuilt, axis, count, self._target.has_fma)
        return rebuilt


def _is_empty(node: Node) -> bool:
    """Empty tensors stay in the program so that gradients reach them, and end here."""
    return (
        volume(node.over) is ZERO if isinstance(node, Reduce) else isinstance(node, Load) and node.source.numel is ZERO
    )


def _looped(shape: Shape) -> tuple[Axis, ...]:
    return bound_axes(axes_of(shape))


def _as_one_sum(statement: Statement) -> Statement:
    """A sum of nested sums, as in a convolution's gradient, is one long sum that can be tiled in shared memory."""
    choice = operands_of(statement.value, select)
    mask, inner = choice[:2] if choice and is_constant(choice[2], 0) else (TRUE, statement.value)
    if statement.reducer is not SUM or not isinstance(inner, Reduce) or inner.reducer is not SUM:
        return statement
    if not statement.axes or not inner.axes.issuperset(statement.axes + statement.over):
        return statement
    over = tuple(Axis(f"j{n}", axis.extent) for n, axis in enumerate(inner.over))
    term = substitute(inner.body, dict(zip(inner.over, map(index, over), strict=True)))
    return replace(statement, value=select(mask, term, 0), over=statement.over + over)


def _find_split(statement: Statement, sizes: Sizes) -> tuple[Axis, Index] | None:
    by_position = statement.reducer is not None and statement.reducer.finds_position
    splittable = set(statement.axes) | set(() if by_position else statement.over)
    for node in statement.nodes:
        if isinstance(node, Quotient):
            for axis in in_order(node.dividend.axes & splittable):
                stride = node.dividend.stride(axis)
                if stride is None or stride is ZERO:
                    continue
                inner, inexact = node.divisor.divided(stride)
                if inexact is ZERO and inner is not ONE and never_negative(inner - 1):
                    outer, inexact = axis.extent.divided(inner)
                    if inexact is ZERO and outer is not ONE:
                        return axis, inner
                    is_tiny = inexact is not ZERO and (inner.constant or TINY + 1) <= TINY
                    if is_tiny and sizes.at_least(axis.extent, inner * 2) and sizes.equal(axis.extent % inner, 0):
                        return axis, inner
    return None
