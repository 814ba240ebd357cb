"""Convolutions. With a stride s, a dilation d and a padding p, all three kinds are derivatives of one number:

    sum(image[n, g C + c, s q + d r - p] * weight[g O + o, c, r] * response[n, g O + o, q])

So the gradient of each is the other two, in forms that a library or a tile computes well. Inverting the indices of a
strided window would give masked sums of sums instead.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, reduce

from opwright.ir.definitions import Definition, Opaque, Program, Workspace, define, define_reduction, defined
from opwright.ir.dtypes import DType
from opwright.ir.expressions import TRUE, Expr, within
from opwright.ir.index import ONE, ZERO, Index, Least, Shape, ceil_div, product, unflatten
from opwright.ir.node import Node
from opwright.ir.primitives import cast, row_major, select
from opwright.ir.reductions import SUM


class Side(IntEnum):
    """Exported programs hold these numbers."""

    IMAGE = 0  # a transposed convolution, or an input's gradient
    WEIGHT = 1
    RESPONSE = 2


class Window(Node):
    """Where the stride is not 1, it and the dilation and the taps are constants."""

    taps: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: Index
    channels: Index  # of the image, in one group
    filters: Index  # in one group


class Convolution(Opaque):
    """One side, from the other two in the order of `Side`. The planner may replace it by its `expansion`."""

    side: Side
    operands: tuple[Definition, Definition]
    window: Window
    shape: Shape

    @cached_property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.operands[0].dtype.compute

    @cached_property
    def sources(self) -> tuple[Definition, ...]:
        return tuple(dict.fromkeys(self.operands))

    @cached_property
    def sides(self) -> tuple[Definition, ...]:
        """The image, the weight and the response, one of which is this."""
        return (*self.operands[: self.side], self, *self.operands[self.side :])

    @property
    def multiplications(self) -> Index:
        return self.sides[Side.RESPONSE].numel * self.window.channels * product(self.window.taps)

    @cached_property
    def expansion(self) -> Definition:
        """The same values as plain definitions."""
        first, second = (defined(operand.shape, cast(operand.element, self.dtype)) for operand in self.operands)
        return (_image, _weight, _response)[self.side](first, second, self.window, self.shape)


def expanded(program: Program, keeps: Callable[[Convolution], bool] = lambda convolution: False) -> Program:
    def expand(original: Node, node: Node) -> Node:
        return node.expansion if isinstance(node, Convolution) and not keeps(node) else node

    return program.rewritten(expand) if any(isinstance(d, Convolution) for d in program.definitions) else program


def _response(image: Definition, weight: Definition, window: Window, shape: Shape) -> Definition:
    batch, _, *positions = shape
    patches = _patches(image, window, tuple(positions))

    def term(free: Shape, bound: Shape) -> Expr:
        n, g, o, *q = free
        return patches(n, g * window.channels + bound[0], q, bound[1:]) * weight.at((g * window.filters + o, *bound))

    own = (batch, window.groups, window.filters, *positions)
    return _merged(Workspace.of(define_reduction(SUM, own, (window.channels, *window.taps), term)), 1, shape)


def _weight(image: Definition, response: Definition, window: Window, shape: Shape) -> Definition:
    batch, _, *positions = response.shape
    patches = _patches(image, window, tuple(positions))

    def term(free: Shape, bound: Shape) -> Expr:
        (g, o, c, *r), (n, *q) = free, bound
        return patches(n, g * window.channels + c, q, r) * response.at((n, g * window.filters + o, *q))

    own = (window.groups, window.filters, window.channels, *window.taps)
    return _merged(Workspace.of(define_reduction(SUM, own, (batch, *positions), term)), 0, shape)


def _image(weight: Definition, response: Definition, window: Window, shape: Shape) -> Definition:
    """With t + p = q s + f, one phase f is a plain convolution over q, of the taps with r d = f (mod s).

    So no zeros are put between the responses: the phases are computed as channels, and then interleaved.
    """
    (batch, _, *size), rank = shape, len(window.taps)
    axes = [
        _Phases.of(*settings)
        for settings in zip(window.taps, window.stride, window.dilation, window.padding, strict=True)
    ]
    places = [axis.places(extent) for axis, extent in zip(axes, size, strict=True)]
    phases, taps = tuple(axis.count for axis in axes), tuple(axis.taps for axis in axes)
    reaches = [count + axis.gap * (axis.taps - 1) for axis, count in zip(axes, places, strict=True)]
    padded = _padded(response, [axis.gap * (axis.taps - 1) - axis.first for axis in axes], reaches)

    def mirrored(i: Shape) -> Expr:
        found = [axis.tap(i[2 + n], i[n - rank]) for n, axis in enumerate(axes)]
        exists = reduce(operator.and_, (pair[1] for pair in found))
        return select(exists, weight.at((i[0] * window.filters + i[2 + rank], i[1], *(p[0] for p in found)), exists), 0)

    filters = define((window.groups, window.channels, *phases, window.filters, *taps), mirrored)

    def term(free: Shape, bound: Shape) -> Expr:
        place = (q + r * axis.gap for q, r, axis in zip(free[-rank:], bound[1:], axes, strict=True))
        return padded.at((free[0], free[1] * window.filters + bound[0], *place)) * filters.at((*free[1:-rank], *bound))

    own = (batch, window.groups, window.channels)
    sums = Workspace.of(define_reduction(SUM, (*own, *phases, *places), (window.filters, *taps), term))

    def interleaved(i: Shape) -> Expr:
        shifted = [(t + axis.padding, axis) for t, axis in zip(i[3:], axes, strict=True)]
        phase, place = [t % axis.stride for t, axis in shifted], [t // axis.stride - axis.first for t, axis in shifted]
        tests = (within(f, axis.count) for f, axis in zip(phase, axes, strict=True) if axis.count is not axis.stride)
        is_reached = reduce(operator.and_, tests, TRUE)
        return row_major(select(is_reached, sums.at((*i[:3], *phase, *place), is_reached), 0))

    return _merged(define((*own, *size), interleaved), 1, shape)


@dataclass(frozen=True)
class _Phases:
    """One dimension of a transposed convolution, as `count` plain ones of `taps` taps that lie `gap` apart."""

    count: Index
    taps: Index
    gap: Index
    stride: Index
    dilation: Index
    padding: Index
    reach: Index

    @staticmethod
    def of(taps: Index, stride: Index, dilation: Index, padding: Index) -> "_Phases":
        reach = dilation * (taps - 1) + 1
        if stride is ONE:
            return _Phases(ONE, taps, dilation, stride, dilation, padding, reach)
        return _Phases(Least.build(stride, reach), ceil_div(reach, stride), ONE, stride, dilation, padding, reach)

    @property
    def first(self) -> Index:
        return self.padding // self.stride

    def places(self, extent: Index) -> Index:
        return (extent - 1 + self.padding) // self.stride - self.first + 1

    def tap(self, phase: Index, mirrored: Index) -> tuple[Index, Expr]:
        """Which of the weight's taps this is, and whether there is one."""
        if self.stride is ONE:
            return self.taps - 1 - mirrored, TRUE
        offset = (self.taps - 1 - mirrored) * self.stride + phase
        return offset // self.dilation, within(offset, self.reach) & within(offset % self.dilation, ONE)


def _patches(image: Definition, window: Window, positions: Shape) -> Callable[..., Expr]:
    """From a sample, a channel, a window's position and a tap to the element."""
    spans = zip(positions, window.stride, window.taps, window.dilation, strict=True)
    reaches = [(count - 1) * step + (taps - 1) * gap + 1 for count, step, taps, gap in spans]
    padded = _padded(image, window.padding, reaches) if set(window.padding) != {ZERO} else image

    def element(n: Index, channel: Index, position: Shape, tap: Shape) -> Expr:
        moves = zip(position, window.stride, tap, window.dilation, strict=True)
        return padded.at((n, channel, *(q * step + r * gap for q, step, r, gap in moves)))

    return element


def _padded(tensor: Definition, before: Sequence[Index], extents: Sequence[Index]) -> Definition:
    """Zeros stand around the last dimensions, up to these extents. A negative width crops."""

    def element(i: Shape) -> Expr:
        place = [position - width for position, width in zip(i[2:], before, strict=True)]
        inside = reduce(operator.and_, map(within, place, tensor.shape[2:]))
        return select(inside, tensor.at((*i[:2], *place), inside), 0)

    padded = define((*tensor.shape[:2], *extents), element)
    return tensor if padded is tensor else Workspace.of(padded)


def _merged(tensor: Definition, dim: int, shape: Shape) -> Definition:
    """With the groups at `dim`, and the dimension after them, as one."""
    return define(
        shape, lambda i: tensor.at((*i[:dim], *unflatten(i[dim], tensor.shape[dim : dim + 2]), *i[dim + 1 :]))
    )
