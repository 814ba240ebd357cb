"""How a sweep wants its operands and results to lie in memory. One that lies otherwise is copied, once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opwright.ir.definitions import Definition, define
from opwright.ir.index import ONE, Index, Shape, index
from opwright.ir.primitives import row_major
from opwright.ir.sizes import Sizes
from opwright.plan.layout import Order
from opwright.target import Target


@dataclass(frozen=True)
class Reading:
    """How a step reads a tensor that the sweep does not compute."""

    is_invariant: bool = False  # every step reads the same of it
    time: int | None = None  # the dimension that it goes along from step to step
    columns: int | None = None  # of a weight, the dimension that the vectors of its product lie along


@dataclass(frozen=True)
class Arrangement:
    """Where the elements of a tensor are in another."""

    shape: Shape
    place: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    original: Callable[[Shape], Shape]

    def copy_of(self, tensor: Definition) -> Definition:
        return define(self.shape, lambda i: row_major(tensor.at(self.original(i))))

    def view_of(self, copy: Definition, shape: Shape) -> Definition:
        return define(shape, lambda i: copy.at(self.place(i)))


def as_it_is(shape: Shape) -> Arrangement:
    return Arrangement(shape, tuple, tuple)


def time_first(shape: Shape, dim: int) -> Arrangement:
    def place(i: Shape) -> Shape:
        return (i[dim], *i[:dim], *i[dim + 1 :])

    return Arrangement(place(shape), place, lambda i: (*i[1 : dim + 1], i[0], *i[dim + 1 :]))


def moved_last(shape: Shape, dim: int) -> Arrangement:
    def place(i: Shape) -> Shape:
        return (*i[:dim], *i[dim + 1 :], i[dim])

    return Arrangement(place(shape), place, lambda i: (*i[:dim], i[-1], *i[dim:-1]))


def arrangement_for(shape: Shape, order: Order, reading: Reading, sizes: Sizes, target: Target) -> Arrangement | None:
    """None if the tensor, whose dimensions lie in `order`, is read well where it is."""
    moving = [dim for dim in order if shape[dim] is not ONE]
    if len(moving) < 2:
        return None
    if reading.time == moving[-1]:  # each element of a step would have a cache line of its own
        return time_first(shape, moving[-1])
    if (dim := reading.columns) is None or not target.has_simd_registers:
        return None
    width = target.vector_bytes // 4 * target.registers // 8
    if sizes.equal(shape[dim] % width, 0):
        return _in_panels(shape, dim, index(sizes.fix(shape[dim]) // width), width)
    return None if dim == moving[-1] else _in_panels(shape, dim, ONE, shape[dim])


def _in_panels(shape: Shape, dim: int, count: Index, width: Index | int) -> Arrangement:
    """As a tile packs its operand, which it would otherwise do at every step."""

    def place(i: Shape) -> Shape:
        panel = i[dim] // width
        return (panel, *i[:dim], *i[dim + 1 :], i[dim] - panel * width)

    def original(i: Shape) -> Shape:
        return (*i[1 : dim + 1], i[0] * width + i[-1], *i[dim + 1 : -1])

    return Arrangement((count, *shape[:dim], *shape[dim + 1 :], index(width)), place, original)
