"""Recognising segmented sums: `sum(where(s < count[row], term, 0) for s)`."""

from dataclasses import dataclass

from opwright.ir.expressions import Expr, IndexValue, is_constant, operands_of
from opwright.ir.index import Axis
from opwright.ir.kernel.nodes import Kernel
from opwright.ir.primitives import lt, select
from opwright.ir.reductions import SUM, Reduce, Reducer


@dataclass(frozen=True)
class Segment:
    axis: Axis
    count: Expr
    test: Expr


def segment_of(reducer: Reducer | None, over: tuple[Axis, ...], term: Expr) -> Segment | None:
    choice = operands_of(term, select)
    sides = operands_of(choice[0], lt) if choice and reducer is SUM and is_constant(choice[2], 0) else ()
    if sides and isinstance(sides[0], IndexValue) and sides[1].axes.isdisjoint(over):
        axis = sides[0].index.atom
        if isinstance(axis, Axis) and axis in over:
            return Segment(axis, sides[1], choice[0])
    return None


def segments_in(kernel: Kernel) -> list[Segment]:
    """Those whose axis is used for nothing else."""

    def own(reduction: Reduce) -> Segment | None:
        return segment_of(reduction.reducer, reduction.over, reduction.body)

    return [
        segment
        for segment in dict.fromkeys(filter(None, map(own, kernel.reductions)))
        if all(own(reduction) == segment for reduction in kernel.reductions if segment.axis in reduction.over)
        and not any(segment.axis in write.loops for write in kernel.writes)
    ]


def ragged_axes(kernel: Kernel) -> set[Axis]:
    """Segments differ in length along these, so their iterations cannot go side by side."""
    return {axis for segment in segments_in(kernel) for axis in segment.count.axes}
