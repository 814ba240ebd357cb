"""A tile whose sums of products are taken by a matrix instruction, `mma.sync`, from double-buffered shared memory."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from opwright.ir.expressions import Expr, NotNegative
from opwright.ir.index import Axis, Index, ceil_div, index, volume
from opwright.ir.kernel.nodes import Buffer, MatrixProduct, Write
from opwright.ir.kernel.products import Product, terms_in_word
from opwright.ir.reductions import SUM, Reduce, Reducer, bound_axes
from opwright.ir.sizes import Sizes
from opwright.schedule.context import Choose
from opwright.schedule.gpu.digits import spread_run
from opwright.schedule.gpu.fragments import HALF, PAIR, G, Runs, SharedOperand, T, as_product, registers_of
from opwright.target import Target

_WORDS = 16  # of a row in one block of terms
_LEAST_SIDE = 16
_SHAPES = ((2, 8), (2, 4), (1, 4), (1, 2))  # instructions for each warp, along the rows and the columns
_MOST_INSTRUCTIONS = 16  # more would spill
_WARPS = Axis("warp_y", index(4)), Axis("warp_x", index(2))
_ITEMS = (*_WARPS, G, T)


class MatrixTile:
    items = _ITEMS

    def __init__(
        self,
        products: dict[Expr, Product],
        sides: Sequence[list[Axis]],
        reduced: list[Axis],
        shape: Sequence[int],
        sizes: Sizes,
    ) -> None:
        self._products, self._reduced, self._sizes = products, reduced, sizes
        self._counts = Axis("y_run", index(shape[0])), Axis("x_run", index(shape[1]))
        self._fills: dict[Axis, None] = {}
        self.depth = _WORDS * terms_in_word(next(iter(products.values())).instruction)
        lengths = 64 * shape[0], 16 * shape[1]
        self.grid = tuple(
            Axis(f"{name}_group", ceil_div(volume(axes), length))
            for name, axes, length in zip("yx", sides, lengths, strict=True)
        )
        self._rows = Runs(sides[0], index(self.grid[0]) * lengths[0], 4, G, 2 * shape[0])
        self._columns = Runs(sides[1], index(self.grid[1]) * lengths[1], 2, G, shape[1])
        self.loops: tuple[Axis, ...] = ()

    @property
    def held(self) -> tuple[Axis, ...]:
        return bound_axes((*self._fills, *self._counts, HALF, PAIR))

    def total(self, reducer: Reducer, term: Expr, first: Index, blocks: Index) -> Expr:
        """Each trip multiplies the block that the trip before has put into shared memory, so there is one more."""
        (trip,) = self.loops = (Axis("block", blocks + 1),)
        found, (row, column), (y, x) = self._products[term], map(index, self._counts), map(index, _WARPS)
        terms = Runs(self._reduced, (first + trip) * self.depth, 1, T, self.depth // 4)
        left, right = (
            [
                SharedOperand(piece, found.instruction, side, terms, _WARPS, self._sizes, side is self._rows)
                for piece in pieces
            ]
            for side, pieces in ((self._rows, found.left), (self._columns, found.right))
        )
        self._fills.update((axis, None) for operand in (*left, *right) for axis in operand.fills)
        registers = registers_of(
            [[operand.words(y, row * 2 + half, trip) for half in range(2)] for operand in left],
            [operand.words(x, column, trip) for operand in right],
        )
        is_filled = NotNegative.build(index(trip) - 1)
        return Reduce(SUM, (trip,), MatrixProduct(found.instruction, registers, (HALF, PAIR), is_filled))

    def written(self, write: Write, updated: Iterable[Buffer]) -> Write:
        """A work-item has the columns that two values of g have read."""
        (row, column), (y, x) = self._counts, _WARPS
        pairs = replace(self._columns, digit=T, length=2 * self._columns.length)
        for runs, warp, group, held in (
            (self._rows, y, self.grid[0], (row, HALF)),
            (pairs, x, self.grid[1], (PAIR, column)),
        ):
            within = index(held[0]) * held[1].extent + held[1]
            spread = spread_run(runs.axes, runs.first(index(warp)), within, runs.length, self._sizes)
            write = replace(spread, digits=bound_axes((group, warp, runs.digit, *held))).written(write, updated)
        return write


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
    products = {term: as_product(term, sides, reduced, target) for reducer, term in terms if reducer is SUM}
    found = {term: each for term, each in products.items() if each}
    if len(found) < len(set(terms)) or len({each.instruction for each in found.values()}) > 1:
        return None
    if any(axis.extent.axes for axis in reduced) or not all(
        sizes.at_least(volume(axes), _LEAST_SIDE) for axes in (*sides, reduced)
    ):
        return None
    pieces = [len({x for each in found.values() for x in getattr(each, side)}) for side in ("left", "right")]

    def fits(shape: tuple[int, int]) -> bool:
        rows = pieces[0] * 64 * shape[0] + pieces[1] * 16 * shape[1]
        return 2 * rows * _WORDS * 4 <= groups.shared_bytes and shape[0] * shape[1] * len(found) <= _MOST_INSTRUCTIONS

    def suits(shape: tuple[int, int]) -> bool:
        lengths = 64 * shape[0], 16 * shape[1]
        is_filled = all(sizes.at_least(volume(axes) * 4, n * 3) for axes, n in zip(sides, lengths, strict=True))
        return is_filled and sizes.at_least(batch * volume(sides[0] + sides[1]), lengths[0] * lengths[1] * target.cores)

    if not (shapes := list(filter(fits, _SHAPES))):
        return None
    default = next(filter(suits, shapes), shapes[-1])
    chosen = choose("matrix tile", default[0] * 10 + default[1], [a * 10 + b for a, b in shapes])
    return MatrixTile(found, sides, reduced, divmod(chosen, 10), sizes)
