"""The pieces of a pairwise formula for one block. Its rows are innermost, so vectors lie along them, and what reduces
over the columns needs no sum across lanes."""

from collections.abc import Callable, Mapping

from opwright.ir.definitions import Define, Definition, Load, defined, is_local
from opwright.ir.expressions import Expr, operands_of
from opwright.ir.index import ZERO, Axis, Shape, axes_of, index
from opwright.ir.node import Node, Steps, rewrite
from opwright.ir.primitives import row_major
from opwright.plan.pairs.region import PairRegion
from opwright.plan.sweeps.assembly import Array, Write
from opwright.plan.sweeps.labels import Label
from opwright.plan.sweeps.operands import Arrangement, Reading, moved_last
from opwright.plan.sweeps.pieces import Slicer, Span, Window, origin_of, window_read


class PairSlicer(Slicer):
    """Any `transposed` gains the rows' operands of the products, which are turned round once for all the columns."""

    def __init__(
        self,
        region: PairRegion,
        spans: Mapping[Label, Span],
        known: Mapping[Definition, Definition],
        array_for: Callable[[Definition, Reading], Definition | None],
        assumed: Callable[[Definition], Mapping[Node, Expr]],
        transposed: dict[Array, Write] | None,
    ) -> None:
        self._region, self._assumed, self._transposed = region, assumed, transposed
        self.in_memory: dict[Definition, Definition] = {}  # each pair's piece, as it would be stored
        super().__init__(region.columns, spans, known, array_for)

    def _is_stepped(self, tensor: Definition) -> bool:
        return tensor in self._region.rows.axes

    def _known_in(self, tensor: Definition) -> Mapping[Node, Expr]:
        return self._assumed(tensor)

    def _computed(self, tensor: Definition, window: Window, shape: Shape) -> Steps[Definition]:
        piece = yield super()._computed(tensor, window, shape)
        if not self._region.is_pair(tensor):
            return piece
        arrangement = rows_last(tensor, shape, self._region)
        self.in_memory[tensor] = rearranged(piece, arrangement)
        return arrangement.view_of(self.in_memory[tensor], shape)

    def _source(self, reader: Definition, load: Load, spans: Mapping[Axis, Span]) -> Steps[tuple[Definition, Shape]]:
        region = self._region
        if reader not in region.products or self._is_stepped(load.source) or region.columns.axes[reader] in load.axes:
            return (yield super()._source(reader, load, spans))
        dims = [dim for dim, position in enumerate(load.indices) if position.atom is region.rows.axes[reader]]
        window = window_read(load, spans)
        if self._transposed is None or len(dims) != 1 or window[dims[0]] is None:
            return (yield super()._source(reader, load, spans))
        piece = yield self._piece(load.source, window)
        arrangement = moved_last(piece.shape, dims[0])
        array = Array(piece, True, arrangement.shape, piece.dtype)
        self._transposed[array] = arrangement.copy_of(piece), array, (ZERO,) * len(piece.shape)
        return arrangement.view_of(array, piece.shape), origin_of(window)


def rows_last(tensor: Definition, shape: Shape, region: PairRegion) -> Arrangement:
    return moved_last(shape, region.rows.dims[tensor])


def rearranged(piece: Definition, arrangement: Arrangement) -> Definition:
    """The same formula, for the elements in their new order."""
    if not isinstance(piece, Define):
        return arrangement.copy_of(piece)
    own = arrangement.original(tuple(map(index, axes_of(arrangement.shape))))

    def plain(original: Node, node: Node) -> Node:
        return next(iter(operands_of(node, row_major)), node)

    given = dict(zip(axes_of(piece.shape), own, strict=True))
    return defined(arrangement.shape, rewrite([piece.body], plain, given, is_local)[piece.body])
