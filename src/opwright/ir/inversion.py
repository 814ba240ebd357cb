"""Turning an access inside out: given an element, which points of a domain touch it?

For `x[2 * o + r]` over (o, r), element `t` is touched by `o = (t - r) // 2` for each `r` that makes the division
exact and puts `o` in range. Gradients of loads and writes through views are both built on this.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from opwright.ir.expressions import TRUE, Expr, same_index, within
from opwright.ir.index import (
    ZERO,
    Axis,
    Dimension,
    Index,
    Shape,
    flatten,
    in_order,
    index,
    indices_of,
    never_negative,
    substitute,
    total,
)
from opwright.ir.inlining import under_mask


@dataclass(frozen=True)
class Inverse:
    """The points that touch the element at a tensor's own axes: one for each value of `over` where `mask` holds."""

    point: dict[Axis, Index]
    over: tuple[Axis, ...]
    mask: Expr

    def of(self, expr: Expr) -> Expr:
        """An expression of the domain's axes, at those points."""
        return under_mask(substitute(expr, self.point), self.mask)


def invert(indices: Shape, shape: Shape, domain: Sequence[Axis], searches: bool = False) -> Inverse | None:
    """Most indices that are read from data can only be inverted by a search. Without `searches`, that gives None."""
    unknowns = [Axis(f"unknown{position}", axis.extent) for position, axis in enumerate(domain)]
    renamed = dict(zip(domain, map(index, unknowns), strict=True))
    sides = [substitute(position, renamed) for position in indices]
    equations = list(zip(sides, indices_of(shape), strict=True))
    if uneven := [dim for dim, side in enumerate(sides) if not _is_affine(side)]:
        dims = slice(uneven[0], uneven[-1] + 1)
        if _is_affine(flat := flatten(sides[dims], shape[dims])):  # a reshape
            equations[dims] = [(flat, flatten(indices_of(shape)[dims], shape[dims]))]
        elif _is_affine(flat := flatten(sides, shape)):
            equations = [(flat, flatten(indices_of(shape), shape))]

    solver = _Solver(unknowns, len(shape))
    for left, right in equations:
        if _is_affine(left):
            solver.solve(left, right)
    looked_up = [(left, right) for left, right in equations if not _is_affine(left)]
    if not searches and any(solver.over or not left.axes <= solver.point.keys() for left, _ in looked_up):
        return None
    for unknown in unknowns:
        if unknown not in solver.point and index(unknown) is not ZERO:
            solver.leave_free(unknown)
    mask = solver.mask
    for left, right in looked_up:
        mask = mask & under_mask(same_index(substitute(left, solver.point), right), solver.mask)
    point = {axis: solver.point.get(unknown, ZERO) for axis, unknown in zip(domain, unknowns, strict=True)}
    return Inverse(point, tuple(solver.over), mask)


def _is_affine(position: Index) -> bool:
    strides = [position.stride(axis) for axis in position.axes]
    return all(stride is not None and (_ascends(stride, position) or never_negative(-stride)) for stride in strides)


def _ascends(stride: Index, position: Index) -> bool:
    """An extent is positive, even one such as a count of windows, whose formula does not show it."""
    for axis in in_order(position.axes):
        if not never_negative(stride) and (parts := stride.divided(axis.extent))[1] is ZERO:
            stride = parts[0]
    return never_negative(stride)


class _Solver:
    def __init__(self, unknowns: list[Axis], rank: int) -> None:
        self.unknowns = unknowns
        self.rank = rank
        self.point: dict[Axis, Index] = {}
        self.over: list[Axis] = []
        self.mask: Expr = TRUE

    def leave_free(self, unknown: Axis) -> Index:
        self.over.append(Dimension.at(self.rank + len(self.over), unknown.extent))
        self.point[unknown] = index(self.over[-1])
        return self.point[unknown]

    def solve(self, left: Index, right: Index) -> None:
        """Read `right` as a mixed-radix number whose digits are the unknowns, counted backwards if they descend."""
        pending = [axis for axis in self.unknowns if axis in left.axes and axis not in self.point]
        weights, descending = {}, set()
        rest = right - substitute(left, {**self.point, **dict.fromkeys(pending, ZERO)})
        for axis in pending:
            weight = left.stride(axis) or ZERO
            if not _ascends(weight, left):
                descending.add(axis)
                weight = -weight
                rest = rest + weight * (axis.extent - 1)
            weights[axis] = weight

        def leads(axis: Axis) -> bool:
            span = total(weights[other] * (other.extent - 1) for other in pending if other is not axis)
            return never_negative(weights[axis] - 1 - span)

        previous = None
        while pending:
            digit = next(filter(leads, pending), None)
            if digit is None:  # windows overlap, so the innermost unknown is searched
                digit = pending[-1]
                value = self.leave_free(digit)
                value, previous = digit.extent - 1 - value if digit in descending else value, None
            else:
                value = rest // weights[digit]
                if previous is not weights[digit] * digit.extent:
                    self.mask = self.mask & within(value, digit.extent)
                self.point[digit] = digit.extent - 1 - value if digit in descending else value
                previous = weights[digit]
            rest = rest - value * weights[digit]
            pending.remove(digit)
        self.mask = self.mask & same_index(rest, ZERO)
