"""A tile whose sums of products are taken by a matrix instruction, `mma.sync`.

One instruction adds a 16 x 8 block of results, over 8 words of 32 bits: 16 terms of 16 bits, or 8 in TF32. With a
work-item's number in its warp written 4 g + t, it holds

    of the left operand    rows g and g + 8, at words t and t + 4
    of the right operand   column g, at words t and t + 4
    of the results         rows g and g + 8, at columns 2 t and 2 t + 1.

Operands are rounded only to TF32, and only where PyTorch's setting allows. Otherwise a float32 operand of a 16-bit one
is cut into two pieces, which keep about 16 of its bits or more.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from opwright.ir.definitions import loads_in
from opwright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT16, UINT32, DType
from opwright.ir.expressions import Expr, NotNegative, const, is_constant, operands_of
from opwright.ir.index import ONE, Axis, Index, ceil_div, index, substitute, volume
from opwright.ir.kernel.nodes import Buffer, MatrixProduct, NextTile, StageLoad, Write
from opwright.ir.primitives import CAST, bitcast, cast, is_infinite, is_nan, mul, select, shift_left
from opwright.ir.reductions import SUM, Reduce, Reducer, bound_axes
from opwright.ir.sizes import Sizes
from opwright.schedule.context import Choose
from opwright.schedule.gpu.digits import spread, spread_at
from opwright.target import MatrixInstruction, Target

_WORDS = 16  # of a row in one block of terms
_LEAST_SIDE = 16
_SHAPES = ((2, 4), (1, 4), (1, 2))  # instructions for each warp, along the rows and the columns. More would spill.
_TYPES = {MatrixInstruction.FLOAT16: FLOAT16, MatrixInstruction.BFLOAT16: BFLOAT16}

# A work-item's digits: its warp's row and column, g in two parts, and t.
_ITEMS = tuple(Axis(name, index(n)) for name, n in (("warp_y", 4), ("warp_x", 2), ("g1", 2), ("g0", 4), ("t", 4)))
_WARP_Y, _WARP_X, _G1, _G0, _T = _ITEMS
_G = index(_G1) * 4 + _G0
_HALF, _PAIR, _STEP = Axis("half", index(2)), Axis("pair", index(2)), Axis("step", index(_WORDS // 8))


@dataclass(frozen=True)
class _Product:
    """Each side is the sum of its pieces."""

    instruction: MatrixInstruction
    left: tuple[Expr, ...]
    right: tuple[Expr, ...]


class MatrixTile:
    items = _ITEMS

    def __init__(
        self, products: dict[Expr, _Product], sides: Sequence[list[Axis]], reduced: list[Axis], shape: Sequence[int]
    ) -> None:
        self._products, self._sides, self._reduced = products, sides, reduced
        self._type = _TYPES.get(next(iter(products.values())).instruction, FLOAT32)
        self._counts = Axis("y_run", index(shape[0])), Axis("x_run", index(shape[1]))
        self._lengths = 64 * shape[0], 16 * shape[1]
        self._fills: dict[Axis, None] = {}
        self.depth = _WORDS * 4 // self._type.size
        self.grid = tuple(
            Axis(f"{name}_group", ceil_div(volume(axes), length))
            for name, axes, length in zip("yx", sides, self._lengths, strict=True)
        )
        self.loops: tuple[Axis, ...] = ()

    @property
    def held(self) -> tuple[Axis, ...]:
        return bound_axes((*self._fills, _STEP, *self._counts, _HALF, _PAIR))

    def total(self, reducer: Reducer, term: Expr, first: Index, blocks: Index) -> Expr:
        """Each trip multiplies the block that the trip before has put into shared memory, so there is one more."""
        (trip,) = self.loops = (Axis("block", blocks + 1),)
        start, found = (first + trip) * self.depth, self._products[term]
        row = (index(_WARP_Y) * self._counts[0].extent + self._counts[0]) * 16
        column = (index(_WARP_X) * self._counts[1].extent + self._counts[1]) * 8
        words = [index(_STEP) * 8 + _T + n for n in (0, 4)]
        places = [(row + n, word) for word in words for n in (0, 8)], [(column, word) for word in words]
        left, right = (
            [self._fragment(piece, side, start, trip, places[side]) for piece in pieces]
            for side, pieces in enumerate((found.left, found.right))
        )
        registers = tuple(register for a, b in product(left, right) for register in (*a, *b))
        is_filled = NotNegative.build(index(trip) - 1)
        return Reduce(SUM, (trip, _STEP), MatrixProduct(found.instruction, registers, _HALF, _PAIR, is_filled))

    def written(self, write: Write, updated: Iterable[Buffer]) -> Write:
        rows = spread(self._sides[0], (self.grid[0], _WARP_Y, self._counts[0], _HALF, _G1, _G0))
        columns = spread(self._sides[1], (self.grid[1], _WARP_X, self._counts[1], _T, _PAIR))
        return columns.written(rows.written(write, updated), updated)

    def _fragment(
        self, operand: Expr, side: int, start: Index, trip: Axis, places: list[tuple[Index, Index]]
    ) -> list[Expr]:
        """At `places`, which are a word and the first of eight rows, of which this work-item takes the one at g.

        A warp fills the tile along whichever way the operand lies in memory. Neither that nor reading it has two
        work-items at one bank: the words of a row are rotated (swizzled), or the rows at one word are padded.
        """
        axes, length, warp = self._sides[side], self._lengths[side], index(_WARP_Y) * 2 + _WARP_X
        offsets = [load.indices[0] for load in loads_in([operand])]
        if any(offset.stride(axes[-1]) is ONE for offset in offsets):
            fills: tuple[Axis, ...] = Axis("fill", index(length // 32)), Axis("fill_word", index(_WORDS // 8))
            own_row, own_word = index(fills[0]) * 32 + _G * 4 + _T, index(fills[1]) * 8 + warp
            size, place = _WORDS * (length + 8), own_word * (length + 8) + own_row
            read = [word * (length + 8) + row + _G for row, word in places]
        else:
            fills = (Axis("fill", index(length // 16)),)
            own_row, own_word = index(fills[0]) * 16 + warp * 2 + _G1, index(_G0) * 4 + _T
            size, place = _WORDS * length, own_row * _WORDS + (own_word + warp * 4) % _WORDS
            read = [(row + _G) * _WORDS + (word + _G // 2 * 4) % _WORDS for row, word in places]
        self._fills.update(dict.fromkeys(fills))

        point, count = spread_at(axes, index(self.grid[side]) * length + own_row, ()).point, 4 // self._type.size
        terms = (spread_at(self._reduced, start + own_word * count + n, ()) for n in range(count))
        word = _packed([select(t.inside, substitute(operand, point | t.point), 0) for t in terms], self._type)
        tile = NextTile(bound_axes((*fills, *_ITEMS)), word, place + index(trip) % 2 * size, 2 * size)
        return [StageLoad(tile, (offset + (index(trip) + 1) % 2 * size,)) for offset in read]


def matrix_tile(
    terms: Sequence[tuple[Reducer, Expr]],
    sides: Sequence[list[Axis]],
    reduced: list[Axis],
    batch: Index,
    sizes: Sizes,
    target: Target,
    choose: Choose,
) -> MatrixTile | None:
    """None unless one of the target's instructions suits all the terms."""
    groups = target.work_groups
    if not target.matrix_instructions or not groups or groups.items < (volume(_ITEMS).constant or 1):
        return None
    products = {term: _as_product(term, sides, reduced, target) for reducer, term in terms if reducer is SUM}
    found = {term: each for term, each in products.items() if each}
    if len(found) < len(set(terms)) or len({each.instruction for each in found.values()}) > 1:
        return None
    if any(axis.extent.axes for axis in reduced) or not all(
        sizes.at_least(volume(axes), _LEAST_SIDE) for axes in (*sides, reduced)
    ):
        return None
    pieces = [len({x for each in found.values() for x in getattr(each, side)}) for side in ("left", "right")]

    def fits(shape: tuple[int, int]) -> bool:
        rows = pieces[0] * (64 * shape[0] + 8) + pieces[1] * (16 * shape[1] + 8)
        return 2 * rows * _WORDS * 4 <= groups.shared_bytes and shape[0] * shape[1] * len(found) <= 8

    def suits(shape: tuple[int, int]) -> bool:
        lengths = 64 * shape[0], 16 * shape[1]
        is_filled = all(sizes.at_least(volume(axes) * 4, n * 3) for axes, n in zip(sides, lengths, strict=True))
        return is_filled and sizes.at_least(batch * volume(sides[0] + sides[1]), lengths[0] * lengths[1] * target.cores)

    if not (shapes := list(filter(fits, _SHAPES))):
        return None
    default = next(filter(suits, shapes), shapes[-1])
    chosen = choose("matrix tile", default[0] * 10 + default[1], [a * 10 + b for a, b in shapes])
    return MatrixTile(found, sides, reduced, divmod(chosen, 10))


def _as_product(term: Expr, sides: Sequence[list[Axis]], reduced: list[Axis], target: Target) -> _Product | None:
    factors = operands_of(term, mul) if term.dtype is FLOAT32 else ()
    own = [[f for f in factors if f.axes.isdisjoint(other) and not f.axes.isdisjoint(reduced)] for other in sides[::-1]]
    if list(map(len, own)) != [1, 1] or own[0] == own[1]:
        return None
    (left,), (right,) = own
    types = _exact_type(left), _exact_type(right)
    narrow = set(types) - {FLOAT32}
    instruction = next((each for each, dtype in _TYPES.items() if {dtype} == narrow), MatrixInstruction.TF32)
    if FLOAT32 in types and (target.allows_tf32 or FLOAT16 in types):  # whose range is too small for the pieces
        instruction = MatrixInstruction.TF32
    if instruction not in target.matrix_instructions or not (narrow or target.allows_tf32):
        return None

    def pieces(x: Expr, dtype: DType) -> tuple[Expr, ...]:
        if dtype is not FLOAT32 or (target.allows_tf32 and instruction is MatrixInstruction.TF32):
            return (x,)
        high = bitcast(
            bitcast(x, UINT32) & (0xFFFFE000 if instruction is MatrixInstruction.TF32 else 0xFFFF0000), dtype
        )
        return high, select(is_infinite(x), 0, x - high)

    return _Product(instruction, pieces(left, types[0]), pieces(right, types[1]))


def _unmasked(x: Expr) -> tuple[list[Expr], Expr]:
    """The conditions without which it is zero, and its value where they hold."""
    masks: list[Expr] = []
    while (choice := operands_of(x, select)) and is_constant(choice[2], 0):
        masks, x = [*masks, choice[0]], choice[1]
    return masks, x


def _exact_type(x: Expr) -> DType:
    """A 16-bit type, if the value was widened from one."""
    _, x = _unmasked(x)
    return next((inner.dtype for inner in operands_of(x, CAST) if inner.dtype in _TYPES.values()), FLOAT32)


def _packed(terms: Sequence[Expr], dtype: DType) -> Expr:
    if dtype is FLOAT32:  # the instruction would drop the low bits, and adding to a NaN's may carry into its sign
        (x,) = terms
        return select(is_nan(x), const(0x7FC00000, UINT32), (bitcast(x, UINT32) + 0x1000) & 0xFFFFE000)
    low, high = (_bits(x, dtype) for x in terms)
    return low | shift_left(high, const(16, UINT32))


def _bits(x: Expr, dtype: DType) -> Expr:
    """A value that was widened is moved as it was read."""
    masks, x = _unmasked(x)
    bits = cast(bitcast(cast(x, dtype), UINT16), UINT32)
    for mask in masks:
        bits = select(mask, bits, 0)
    return bits
