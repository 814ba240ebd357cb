"""Grouped GEMM: products by gathered weights, with the rows sorted by their index.

    out[r, f] = sum(x[r, d] * w[group[r], d, f] for d)          # a mixture of experts
    dw[group[r], d, f] += x[r, d] * g[r, f]                     # its gradient

As written, each row reads a matrix of its own. A counting sort puts each group's rows together, padded to whole blocks.
The first is then a batch of plain products, one for each block, and the second a segmented sum for each group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opwright.ir.definitions import (
    Carry,
    Define,
    Definition,
    Load,
    Program,
    Scan,
    Scatter,
    Workspace,
    define_reduction,
    domain_of,
    is_local,
    loads_in,
    reads_data,
)
from opwright.ir.dtypes import INT64
from opwright.ir.expressions import TRUE, Expr, IndexValue, Lookup, const, is_constant, operands_of
from opwright.ir.index import (
    ZERO,
    Axis,
    Index,
    Shape,
    ceil_div,
    flatten,
    index,
    indices_of,
    substitute,
    total,
    unflatten,
    volume,
)
from opwright.ir.inlining import open_load
from opwright.ir.kernel.buckets import REUSE
from opwright.ir.node import Node, rewrite
from opwright.ir.primitives import CAST, cast, eq, minimum, mul, row_major, select
from opwright.ir.reductions import MAX, SUM, Reduce, bound_axes
from opwright.ir.sizes import Sizes
from opwright.plan.draft import Draft

_BLOCKS = (96, 48, 24, 12)  # rows; multiples of every tile's height
_LEAST_SIDE = 16


def group_products(draft: Draft) -> None:
    draft.program = with_grouped_products(draft.program, draft.sizes)


def with_grouped_products(program: Program, sizes: Sizes) -> Program:
    def grouped(original: Node, node: Node) -> Node:
        if isinstance(node, Scatter):
            return _grouped_scatter(node, sizes) or node
        is_sum = isinstance(node, Define) and isinstance(node.body, Reduce) and node.body.reducer is SUM
        if isinstance(node, Define) and is_sum and sizes.at_least(program.memory.allowance, node.numel):
            return _grouped_sum(node, sizes) or node
        return node

    if any(grouped(tensor, tensor) is not tensor for tensor in program.definitions):
        return program.rewritten(grouped)
    return program


@dataclass(frozen=True)
class _Sorting:
    """The points of `axes`, in order of their groups. Each group starts a new block."""

    axes: tuple[Axis, ...]
    lookup: Index  # of a point's group
    groups: Index
    block: int

    @staticmethod
    def of(
        axes: tuple[Axis, ...], lookup: Index, groups: Index, sides: Sequence[Index], sizes: Sizes
    ) -> "_Sorting | None":
        """None unless the padding, and the sort's table of rows by groups, cost little beside the product."""
        is_wide = all(sizes.at_least(side, _LEAST_SIDE) for side in sides) and sizes.at_least(total(sides), groups)
        if not is_wide or not sizes.at_least(volume(axes), groups * _BLOCKS[-1]):
            return None
        block = next((n for n in _BLOCKS if sizes.at_least(volume(axes), groups * n * 4)), _BLOCKS[-1])
        return _Sorting(axes, lookup, groups, block)

    @property
    def blocks(self) -> Index:
        return volume(self.axes) // self.block + self.groups

    @property
    def row(self) -> Index:
        return flatten(map(index, self.axes), (axis.extent for axis in self.axes))

    def count(self, group: Index) -> Expr:
        return self._ranks.at((volume(self.axes) - 1, group))

    def start(self, group: Index) -> Expr:
        return (self._ends.at((group,)) - self._blocks_of(group)) * self.block

    def place(self, row: Index) -> Index:
        group = Lookup.build(self._group(row))
        return Lookup.build(self.start(group) + self._ranks.at((row, group)) - 1)

    def owner(self, block: Index) -> Index:
        """The blocks past the last group's are computed for nothing."""
        passed = define_reduction(
            SUM, (self.blocks,), (self.groups,), lambda b, g: cast(self._ends.at(g) <= IndexValue.build(b[0]), INT64)
        )
        return Lookup.build(minimum(passed.at((block,)), IndexValue.build(self.groups - 1)))

    def sorted(self, expr: Expr, others: tuple[Axis, ...]) -> Definition:
        """`expr` at each place and each point of `others`. Padding repeats the first row."""
        places, (row,) = self.blocks * self.block, indices_of([volume(self.axes)])
        rows = Scatter(
            Define((places,), const(0, INT64)),
            MAX,
            (volume(self.axes),),
            (self.place(row),),
            IndexValue.build(row),
            TRUE,
        )
        place, *rest = indices_of(shape := (places, *(axis.extent for axis in others)))
        point = self._point(Lookup.build(rows.at((place,)))) | dict(zip(others, rest, strict=True))
        return Workspace(shape, row_major(substitute(expr, point)))

    def _point(self, row: Index) -> dict[Axis, Index]:
        return dict(zip(self.axes, unflatten(row, tuple(axis.extent for axis in self.axes)), strict=True))

    def _group(self, row: Index) -> Expr:
        return IndexValue.build(substitute(self.lookup, self._point(row)))

    def _blocks_of(self, group: Index) -> Expr:
        return IndexValue.build(ceil_div(Lookup.build(self.count(group)), self.block))

    @cached_property
    def _ranks(self) -> Scan:
        """How many of the rows up to each are in each group."""
        row, group = indices_of(shape := (volume(self.axes), self.groups))
        return Scan(
            shape, 0, Carry(INT64) + cast(eq(self._group(row), IndexValue.build(group)), INT64), const(0, INT64)
        )

    @cached_property
    def _ends(self) -> Scan:
        (group,) = indices_of([self.groups])
        return Scan((self.groups,), 0, Carry(INT64) + self._blocks_of(group), const(0, INT64))


def _grouped_sum(tensor: Define, sizes: Sizes) -> Definition | None:
    whole = tensor.body
    assert isinstance(whole, Reduce)
    factors = [_without_views(factor) for factor in _factors(whole.body) if tensor.dtype.is_float]
    gathered = [
        (factor, load) for factor in factors for load in loads_in([factor]) if any(map(reads_data, load.indices))
    ]
    if len(gathered) != 1 or (found := _gathered_dimension(gathered[0][1].indices)) is None:
        return None
    (weight, load), (dim, lookup) = gathered[0], found
    other, own = factors[factors[0] is weight], rewrite([weight], given={lookup: ZERO}, enter=is_local)[weight].axes
    domain = bound_axes(domain_of(tensor))
    rows = tuple(axis for axis in domain if axis not in own)
    terms, columns = (
        tuple(axis for axis in domain if axis in own and (axis in whole.over) is side) for side in (True, False)
    )
    if load.mask is not TRUE or not own.isdisjoint(lookup.axes) or not other.axes.isdisjoint(columns):
        return None
    if sizes.at_least(volume(set(rows) - lookup.axes), REUSE):
        return None  # each matrix meets enough rows as it is
    if (sorting := _Sorting.of(rows, lookup, load.source.shape[dim], (volume(terms), volume(columns)), sizes)) is None:
        return None
    operand = sorting.sorted(other, terms)

    def term(free: Shape, bound: Shape) -> Expr:
        point: dict[Any, Node] = {
            lookup: sorting.owner(free[0]),
            **dict(zip((*columns, *terms), (*free[2:], *bound), strict=True)),
        }
        return (
            operand.at((free[0] * sorting.block + free[1], *bound))
            * rewrite([weight], given=point, enter=is_local)[weight]
        )

    shape = (sorting.blocks, index(sorting.block), *(axis.extent for axis in columns))
    products = Workspace.of(define_reduction(SUM, shape, tuple(axis.extent for axis in terms), term))
    result = products.at((*unflatten(sorting.place(sorting.row), shape[:2]), *map(index, columns)))
    return Define(tensor.shape, Reduce.build(SUM, tuple(axis for axis in whole.over if axis in rows), result))


def _grouped_scatter(scatter: Scatter, sizes: Sizes) -> Definition | None:
    found = _gathered_dimension(scatter.indices)
    if found is None or scatter.reducer is not SUM or scatter.mask is not TRUE or not scatter.dtype.is_float:
        return None
    dim, lookup = found
    kept = {
        i.atom: n
        for n, i in enumerate(scatter.indices)
        if isinstance(i.atom, Axis) and i.atom.extent is scatter.shape[n]
    }
    factors = _factors(scatter.value)
    sides = [tuple(axis for axis in kept if axis in factor.axes) for factor in factors]
    if len(kept) != len(scatter.shape) - 1 or sum(map(len, sides)) != len(kept) or not lookup.axes.isdisjoint(kept):
        return None
    rows = tuple(axis for axis in bound_axes(domain_of(scatter)) if axis not in kept)
    if (
        not factors
        or (sorting := _Sorting.of(rows, lookup, scatter.shape[dim], list(map(volume, sides)), sizes)) is None
    ):
        return None

    def term(free: Shape, bound: Shape) -> Expr:
        is_inside, place = (
            IndexValue.build(bound[0]) < sorting.count(free[dim]),
            bound[0] + Lookup.build(sorting.start(free[dim])),
        )
        first, second = (
            sorting.sorted(factor, side).at((place, *(free[kept[axis]] for axis in side)), is_inside)
            for factor, side in zip(factors, sides, strict=True)
        )
        return select(is_inside, first * second, 0)

    sums = Workspace.of(define_reduction(SUM, scatter.shape, (volume(rows),), term))
    is_zero = isinstance(scatter.initial, Define) and is_constant(scatter.initial.body, 0)
    return sums if is_zero else Define(scatter.shape, scatter.initial.element + sums.element)


def _gathered_dimension(indices: Shape) -> tuple[int, Index] | None:
    """If just one index is read from data."""
    found = [(dim, position) for dim, position in enumerate(indices) if reads_data(position)]
    return found[0] if len(found) == 1 else None


def _factors(term: Expr) -> tuple[Expr, ...]:
    """The two, if the term is a product or loads one."""
    term = _without_views(term)
    if isinstance(term, Load) and isinstance(term.source, Define) and not term.source.is_reduction:
        term = open_load(term)
    return operands_of(term, mul)


def _without_views(expr: Expr) -> Expr:
    """With the views, gathers and casts that it loads written out."""
    inner = expr
    while casted := operands_of(inner, CAST):
        inner = casted[0]
    if isinstance(inner, Load) and isinstance(inner.source, Define):
        body = inner.source.body
        if isinstance((operands_of(body, CAST) or (body,))[0], Load):
            return rewrite([expr], given={inner: _without_views(open_load(inner))}, enter=is_local)[expr]
    return expr
