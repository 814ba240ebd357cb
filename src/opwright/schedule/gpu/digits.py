"""Spreading the points of some axes over digits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from opwright.ir.definitions import Load, is_local
from opwright.ir.expressions import TRUE, Expr, NotNegative
from opwright.ir.index import ONE, Axis, Clamped, Index, capacity, flatten, index, product, substitute, unflatten
from opwright.ir.kernel.nodes import Buffer, Write
from opwright.ir.node import Node, rewrite
from opwright.ir.primitives import select
from opwright.ir.reductions import PRODUCT, SUM, Reduce, Reducer, bound_axes
from opwright.ir.sizes import Sizes


@dataclass(frozen=True)
class Spread:
    """Digits that pass the last point stand for it again. So no load needs a mask, and only results need `inside`."""

    digits: tuple[Axis, ...]
    point: dict[Axis, Index]
    inside: Expr = TRUE

    def reduced(self, reducer: Reducer, term: Expr) -> Expr:
        term = substitute(term, self.point)
        if reducer in (SUM, PRODUCT):
            term = select(self.inside, term, reducer.identity(term.dtype))
        return Reduce.build(reducer, self.digits, term)

    def written(self, write: Write, overwritten: Iterable[Buffer] = ()) -> Write:
        """A buffer that the kernel updates is read only by the work-item that will write the element."""
        value, mask = (substitute(part, self.point) for part in (write.value, write.mask))

        def restrict(original: Node, node: Node) -> Node:
            is_updated = isinstance(node, Load) and node.source in buffers
            return node.source.at(node.indices, node.mask & self.inside) if is_updated else node  # type: ignore[attr-defined]

        if buffers := set(overwritten):
            value = rewrite([value], restrict, enter=is_local)[value]
        loops = (*(axis for axis in write.loops if axis not in self.point), *self.digits)
        return write.changed(
            offset=substitute(write.offset, self.point), loops=loops, value=value, mask=mask & self.inside
        )


def spread(axes: Sequence[Axis], digits: Sequence[Axis], lane: Axis | None = None) -> Spread:
    """Row-major over both. `lane` is one more digit, whose extent divides that of the last axis."""
    position = flatten(map(index, digits), map(capacity, digits))
    return spread_at(axes, position, (*digits, lane) if lane else digits, lane)


def spread_at(axes: Sequence[Axis], position: Index, digits: Sequence[Axis], lane: Axis | None = None) -> Spread:
    extents = _extents(axes, lane)
    last = product(extents) - 1
    inside = NotNegative.build(last - position)
    coordinates = list(unflatten(position if inside is TRUE else index(Clamped(last, position)), extents))
    if lane:
        coordinates[-1] = coordinates[-1] * lane.extent + lane
    return Spread(bound_axes(digits), dict(zip(axes, coordinates, strict=True)), inside)


def spread_run(axes: Sequence[Axis], first: Index, within: Index, length: int, sizes: Sizes) -> Spread:
    """At a place `within` a run that starts at a multiple of its length. If it can, it clamps the run as a whole."""
    if length == 1 or not sizes.equal(axes[-1].extent % length, 0):
        return spread_at(axes, first + within, ())
    lane = Axis("run", index(length))
    whole = spread_at(axes, first // length, (), lane)
    return replace(whole, point=whole.point | {axes[-1]: whole.point[axes[-1]] - lane + within})


def count_of(axes: Sequence[Axis], lane: Axis | None = None) -> Index:
    """How many positions `spread` has to cover."""
    return product(_extents(axes, lane))


def _extents(axes: Sequence[Axis], lane: Axis | None) -> tuple[Index, ...]:
    return tuple(axis.extent // (lane.extent if lane and axis is axes[-1] else ONE) for axis in axes)


def power_to_cover(count: Index, most: int, sizes: Sizes, each: int = 1) -> int:
    """The least power of two that covers `count` with `each` apiece, but no more than `most`."""
    power = 1
    while power < most and not sizes.at_least(power * each, count):
        power *= 2
    return power


def powers(least: int, most: int) -> list[int]:
    return [1 << bits for bits in range(least.bit_length() - 1, most.bit_length())]
