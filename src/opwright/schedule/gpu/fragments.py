"""The operands of `mma.sync`, as the fragments that a warp's work-items hold.

One instruction adds a 16 x 8 block of results, over 8 words of 32 bits: 16 terms of 16 bits, or 8 in TF32. With a
work-item's number in its warp written 4 g + t, it holds

    of the left operand    rows g and g + 8, at words t and t + 4
    of the right operand   column g, at words t and t + 4
    of the results         rows g and g + 8, at columns 2 t and 2 t + 1.

Which of a matrix's rows, columns and terms play those parts is ours to choose. Each g is given a run of neighbouring
rows or columns, and each t a run of neighbouring terms. So memory is read and written in wide runs, and a work-item's
columns of one product are its terms of the next.

Shared memory is swizzled into the order of the fragments: the 32 work-items' runs of words lie side by side. Neither
filling nor reading it then has two of them at one bank.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

from opwright.ir.definitions import loads_in
from opwright.ir.dtypes import UINT32
from opwright.ir.expressions import Expr, const
from opwright.ir.index import ONE, ZERO, Axis, Clamped, Index, ceil_div, flatten, index, substitute, unflatten, volume
from opwright.ir.kernel.nodes import NextTile, SharedTile, StageLoad
from opwright.ir.kernel.products import Product, factors_along, packed, product_by, terms_in_word
from opwright.ir.primitives import select
from opwright.ir.reductions import bound_axes
from opwright.ir.sizes import Sizes
from opwright.matrix_instructions import ON_CUDA, MatrixInstruction
from opwright.schedule.gpu.digits import spread_run
from opwright.target import Target

G, T = Axis("g", index(8)), Axis("t", index(4))
HALF, PAIR = Axis("half", index(2)), Axis("pair", index(2))  # the four results that one instruction gives
_WIDEST = 4  # words in one access


def as_product(term: Expr, sides: Sequence[Sequence[Axis]], reduced: Sequence[Axis], target: Target) -> Product | None:
    """By the fastest instruction that can take it, and of those by the one that needs no pieces."""
    if (factors := factors_along(term, sides[0], sides[1], reduced)) is None:
        return None
    instructions = filter(target.matrix_instructions.__contains__, ON_CUDA)
    found = filter(None, (product_by(instruction, *factors, target.allows_tf32) for instruction in instructions))

    def cost(each: Product) -> tuple[float, int]:
        pairs = len(each.left) * len(each.right)
        return pairs / terms_in_word(each.instruction), pairs

    return min(found, key=cost, default=None)


@dataclass(frozen=True)
class Runs:
    """From `start` along some flattened axes, `count` times over, each value of a `digit` has `length` neighbours."""

    axes: Sequence[Axis]
    start: Index
    count: int
    digit: Axis
    length: int

    def first(self, number: Index) -> Index:
        """Of the work-item's run."""
        return self.start + (number * self.digit.extent + self.digit) * self.length


class SharedOperand:
    """The warps take its fragments in turn, in patches that are long whichever way it lies in memory.

    It is read two rows by two words at a time, in the order in which the instructions want their registers.
    """

    def __init__(
        self,
        operand: Expr,
        instruction: MatrixInstruction,
        side: Runs,
        terms: Runs,
        warps: Sequence[Axis],
        sizes: Sizes,
        is_left: bool = False,
    ) -> None:
        count = terms_in_word(instruction)
        is_along_side = any(load.indices[0].stride(side.axes[-1]) is ONE for load in loads_in([operand]))
        self._is_left, self._run = is_left, terms.length // count
        self._height = height = min(side.length, _WIDEST if is_along_side else 2)
        self._width = width = min(self._run, 2 if is_along_side else _WIDEST)
        extents = side.count, side.length // height, terms.count, self._run // width
        self._shape, patches, each = tuple(map(index, extents)), prod(extents), volume(warps).constant or 1

        fills = Axis("fill", ceil_div(patches, each)), Axis("fill_row", index(height)), Axis("fill_word", index(width))
        patch = flatten(map(index, (fills[0], *warps)), (axis.extent for axis in (fills[0], *warps)))
        patch = index(Clamped(index(patches - 1), patch)) if patches % each else patch
        (side_run, down, term_run, across), row, word = unflatten(patch, self._shape), *map(index, fills[1:])
        point = spread_run(side.axes, side.first(side_run) + down * height, row, height, sizes).point
        first = terms.first(term_run) + across * width * count
        places = [spread_run(terms.axes, first, word * count + n, width * count, sizes) for n in range(count)]
        elements = [substitute(operand, point | place.point) for place in places]
        if sizes.equal(volume(terms.axes) % (terms.count * terms.length * 4), 0):  # no padding is ever multiplied
            body = packed(elements, instruction.left)
        elif len({place.inside for place in places}) == 1:
            body = select(places[0].inside, packed(elements, instruction.left), 0)
        else:
            body = packed([select(p.inside, x, 0) for p, x in zip(places, elements, strict=True)], instruction.left)
        self.fills = bound_axes(fills)
        size = patches * height * width * 32
        self._tile = SharedTile((*self.fills, *warps, G, T), body, self._place(patch, row, word), size)

    def words(self, run: Index, row: Index, trip: Axis | None = None) -> list[Expr]:
        """A work-item's, of one row or column of a run. Each `trip` of a loop reads what the one before has filled."""
        tile, shift, height, width = self._tile, ZERO, self._height, self._width
        if trip:
            filled, shift = ((index(trip) + n) % 2 * tile.size for n in (0, 1))
            tile = NextTile(tile.over, tile.body, tile.place + filled, 2 * tile.size)
        found: list[Expr] = []
        for term_run, word in product(range(self._shape[2].constant or 1), map(index, range(self._run))):
            patch = flatten((run, row // height, index(term_run), word // width), self._shape)
            found.append(StageLoad(tile, (self._place(patch, row % height, word % width) + shift,)))
        return found

    def _place(self, patch: Index, row: Index, word: Index) -> Index:
        rows, words = min(2, self._height), min(2, self._width)
        square = (patch * (self._height // rows) + row // rows) * (self._width // words) + word // words
        within = word % words * rows + row % rows if self._is_left else row % rows * words + word % words
        return ((square * G.extent + G) * T.extent + T) * rows * words + within


def registers_of(lefts: Sequence[Sequence[Sequence[Expr]]], rights: Sequence[Sequence[Expr]]) -> tuple[Expr, ...]:
    """Six for each instruction. A left piece is the words of two rows, and a right one those of a column."""
    zero, registers = const(0, UINT32), list[Expr]()
    for first in range(0, len(rights[0]), 2):  # all the pieces at one word together, so that few are live
        for (upper, lower), column in product(lefts, rights):
            a, b, c = ([*words[first : first + 2], zero][:2] for words in (upper, lower, column))
            registers += [a[0], b[0], a[1], b[1], *c]
    return tuple(registers)
