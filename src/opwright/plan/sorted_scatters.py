"""A scatter of many updates on a GPU: sorted by place, so that it needs no atomics and no owner reads every index.

A radix sort puts each place's updates together, and keeps their order. A work-item then applies one block of them.
Only a block's first place can be another block's too, so its updates to that are carried: they are combined into one,
and the carries are a shorter scatter that is already sorted.

The axes that have a dimension to themselves and move no other index, as the columns of an embedding do, are left out
of the sort. All of it is written in the index IR.
"""

from collections.abc import Callable
from dataclasses import dataclass

from opwright.ir.definitions import (
    Define,
    Definition,
    DisjointScatter,
    Scatter,
    Workspace,
    define,
    define_reduction,
    domain_of,
    owned_axes,
)
from opwright.ir.dtypes import INT32, INT64
from opwright.ir.expressions import TRUE, Expr, IndexValue, Lookup, NotNegative, const
from opwright.ir.index import (
    ZERO,
    Axis,
    Clamped,
    Index,
    Least,
    Shape,
    ceil_div,
    flatten,
    index,
    indices_of,
    product,
    substitute,
    unflatten,
    volume,
)
from opwright.ir.kernel.buckets import RESIDENT_ITEMS
from opwright.ir.node import Node
from opwright.ir.patches import LAST
from opwright.ir.primitives import cast, eq, ne, select
from opwright.ir.reductions import SUM, bound_axes
from opwright.ir.sizes import Sizes
from opwright.plan.draft import Draft

_DIGIT_BITS = 8
_RADIX = 1 << _DIGIT_BITS  # also the elements that the sort counts together
_BLOCK = 32  # updates for one work-item

# Nanoseconds on a typical GPU.
_SKIP = 25  # for an owner to pass over an update
_UPDATE = 500  # to apply one, which waits for memory
_LAUNCH = 5000
_PASS = 6 * _LAUNCH  # of the sort
_LEVEL = 3 * _LAUNCH + 2 * _BLOCK * _UPDATE  # of blocks and their carries
_SORTED_EACH_NANOSECOND = 4  # in one pass


def sort_scatters(draft: Draft) -> None:
    """The sort takes some 30 bytes for each index, which a memory limit has not allowed for."""
    target, program = draft.target, draft.program
    if not target.has_shared_memory or target.is_inside_kernel or program.memory.limit is not None:
        return

    def sorted_if_faster(original: Node, node: Node) -> Node:
        if type(node) is not Scatter or ZERO in (node.numel, product(node.domain)):
            return node
        sorting = _Sorting(node, draft.sizes, RESIDENT_ITEMS * target.cores)
        return sorting.result() if sorting.pays() else node

    if any(type(tensor) is Scatter for tensor in program.definitions):
        draft.program = program.rewritten(sorted_if_faster)


@dataclass(frozen=True)
class _Updates:
    """In the order of their places."""

    count: Index
    place: Callable[[Index], Expr]
    value: Callable[[Index, Shape], Expr]  # of one, at a point of the columns


class _Sorting:
    def __init__(self, scatter: Scatter, sizes: Sizes, resident: int) -> None:
        self._scatter, self._sizes, self._resident = scatter, sizes, resident
        domain = bound_axes(domain_of(scatter))
        self._owned = owned_axes(domain, scatter.indices)
        users = (*scatter.indices, scatter.mask)
        self._columns = [axis for axis in self._owned if sum(axis in user.axes for user in users) == 1]
        self._rows = [axis for axis in domain if axis not in self._columns]
        self._dims = [dim for dim, position in enumerate(scatter.indices) if position.axes.isdisjoint(self._columns)]
        self._shape = tuple(scatter.shape[dim] for dim in self._dims)
        self._places = product(self._shape)  # as a place itself, it stands for none

    def pays(self) -> bool:
        scatter, sizes, count = self._scatter, self._sizes, volume(self._rows)
        before = self._time_in_order(volume(set(self._rows).difference(self._owned)), volume(self._owned))
        if not sizes.at_least(before, _PASS + _LEVEL) or not all(
            sizes.at_least(2**31 - 1, n) for n in (count, self._places)
        ):
            return False
        after = (count // _SORTED_EACH_NANOSECOND + _PASS) * self._passes() + _LEVEL
        return sizes.at_least(before, after) and (scatter.reducer is LAST or scatter.dtype is scatter.dtype.compute)

    def result(self) -> Definition:
        scatter, extents = self._scatter, tuple(axis.extent for axis in self._rows)
        elements = self._sorted()

        def element(number: Index) -> Expr:
            return elements.at(unflatten(number, elements.shape))

        def value(number: Index, columns: Shape) -> Expr:
            row = unflatten(Lookup.build(element(number) & 0xFFFFFFFF), extents)
            return substitute(scatter.value, dict(zip((*self._rows, *self._columns), (*row, *columns), strict=True)))

        updates = _Updates(volume(self._rows), lambda number: element(number) >> 32, value)
        if scatter.reducer is LAST:
            return self._last_of_each(updates)
        result, width = scatter.initial, volume(self._columns)
        while self._sizes.at_least(self._time_in_order(updates.count, width), _LEVEL):
            result, updates = self._in_blocks(result, updates)
        return self._applied(Scatter, result, updates, (updates.count,), lambda i: (i[0], TRUE))

    def _time_in_order(self, updates: Index, owned: Index) -> Index:
        """As it is written. The work-items that the device has to spare share out each one's updates."""
        return updates * _SKIP + updates * _UPDATE * Least.build(index(self._resident), owned) // self._resident

    def _passes(self) -> int:
        return next(n for n in range(1, 5) if self._sizes.at_least(_RADIX**n - 1, self._places))

    def _sorted(self) -> Definition:
        """Each element has a place in its high half, and the number of its update in the low one."""
        scatter, count = self._scatter, volume(self._rows)
        place = IndexValue.build(flatten((scatter.indices[dim] for dim in self._dims), self._shape))

        def element(i: Shape) -> Expr:
            number, is_inside = _in_block(i, _RADIX, count)
            point = dict(zip(self._rows, unflatten(number, tuple(a.extent for a in self._rows)), strict=True))
            is_wanted = is_inside & substitute(scatter.mask, point)
            own = select(is_wanted, substitute(place, point), IndexValue.build(self._places))
            return own << 32 | IndexValue.build(number)

        elements = define((ceil_div(count, _RADIX), index(_RADIX)), element)
        for number in range(self._passes()):
            elements = _by_digit(elements, 32 + number * _DIGIT_BITS, self._sizes)
        return elements

    def _last_of_each(self, updates: _Updates) -> Definition:
        def if_last(i: Shape) -> tuple[Index, Expr]:
            is_followed = NotNegative.build(updates.count - 2 - i[0])
            following = updates.place(index(Clamped(updates.count - 1, i[0] + 1)))
            return i[0], ~is_followed | ne(updates.place(i[0]), following)

        return self._applied(DisjointScatter, self._scatter.initial, updates, (updates.count,), if_last)

    def _in_blocks(self, initial: Definition, updates: _Updates) -> tuple[Definition, _Updates]:
        """With all but the carried updates applied, and the carries."""
        reducer, rows = self._scatter.reducer, (ceil_div(updates.count, _BLOCK), index(_BLOCK))

        def if_carried(i: Shape, is_wanted: bool) -> tuple[Index, Expr]:
            number, is_inside = _in_block(i, _BLOCK, updates.count)
            before = updates.place(-Least.build(ZERO, 1 - i[0] * _BLOCK))
            is_carried = NotNegative.build(i[0] - 1) & eq(updates.place(number), before)
            return number, is_inside & (is_carried if is_wanted else ~is_carried)

        block, step, *columns = indices_of(domain := (*rows, *(axis.extent for axis in self._columns)))
        number, mask = if_carried((block, step), True)
        nothing = Define((rows[0], *domain[2:]), reducer.identity(initial.dtype))
        carries = Scatter(nothing, reducer, domain, (block, *columns), updates.value(number, tuple(columns)), mask)
        return (
            self._applied(DisjointScatter, initial, updates, rows, lambda i: if_carried(i, False)),
            _Updates(rows[0], lambda block: updates.place(block * _BLOCK), lambda block, i: carries.at((block, *i))),
        )

    def _applied(
        self,
        kind: type[Scatter],
        initial: Definition,
        updates: _Updates,
        rows: Shape,
        chosen: Callable[[Shape], tuple[Index, Expr]],
    ) -> Definition:
        """At each point of `rows`, `chosen` gives the number of an update, and whether to apply it."""
        scatter, domain = self._scatter, (*rows, *(axis.extent for axis in self._columns))
        (number, mask), columns = chosen(indices_of(rows)), indices_of(domain)[len(rows) :]
        place, point = updates.place(number), dict[Axis, Index](zip(self._columns, columns, strict=True))
        known = dict(zip(self._dims, unflatten(Lookup.build(place), self._shape), strict=True))
        indices = tuple(known.get(dim) or substitute(position, point) for dim, position in enumerate(scatter.indices))
        mask &= place < IndexValue.build(self._places)
        return kind(initial, scatter.reducer, domain, indices, updates.value(number, columns), mask)


def _in_block(i: Shape, length: int, count: Index) -> tuple[Index, Expr]:
    """From the number of a block and a place in it, to a number below `count` and whether it is the true one."""
    number = i[0] * length + i[1]
    return index(Clamped(count - 1, number)), NotNegative.build(count - 1 - number)


def _by_digit(elements: Definition, shift: int, sizes: Sizes) -> Definition:
    """A stable counting sort. Each element follows those of lower digits, and its own digit's in earlier places."""
    shape, blocks = elements.shape, elements.shape[0]

    def digit(*i: Index) -> Expr:
        return cast(elements.at(i) >> shift, INT32) & _RADIX - 1

    ranks = _sums(shape, shape[1], lambda i, j: cast(eq(digit(i[0], j), digit(*i)) & _is_before(j, i[1]), INT32))
    counts = _sums(
        shape[::-1], shape[1], lambda i, j: cast(eq(digit(i[1], j), cast(IndexValue.build(i[0]), INT32)), INT32)
    )
    start = _sums_before(lambda number: counts.at(unflatten(number, counts.shape)), product(shape), sizes)
    i = unflatten(indices_of([elements.numel])[0], shape)
    place = Lookup.build(cast(start(Lookup.build(cast(digit(*i), INT64)) * blocks + i[0]) + ranks.at(i), INT64))
    nothing = Define(shape, const(0, INT64))
    return DisjointScatter(nothing, SUM, (elements.numel,), unflatten(place, shape), elements.at(i), TRUE)


def _sums_before(term: Callable[[Index], Expr], count: Index, sizes: Sizes) -> Callable[[Index], Expr]:
    """An exclusive prefix sum, as a tree of sums that all run side by side."""
    if sizes.at_least(4 * _RADIX, count):
        whole = _sums((count,), count, lambda i, j: select(_is_before(j, i[0]), term(j), 0))
        return lambda number: whole.at([number])

    def inside(block: Index, place: Index) -> Expr:
        number, is_inside = _in_block((block, place), _RADIX, count)
        return select(is_inside, term(number), 0)

    shape = ceil_div(count, _RADIX), index(_RADIX)
    within = _sums(shape, shape[1], lambda i, j: select(_is_before(j, i[1]), inside(i[0], j), 0))
    last = shape[1] - 1
    before = _sums_before(lambda block: within.at((block, last)) + inside(block, last), shape[0], sizes)
    return lambda number: before(number // _RADIX) + within.at(unflatten(number, shape))


def _is_before(a: Index, b: Index) -> Expr:
    return NotNegative.build(b - a - 1)


def _sums(shape: Shape, terms: Index, term: Callable[[Shape, Index], Expr]) -> Definition:
    return Workspace.of(define_reduction(SUM, shape, (terms,), lambda i, j: term(i, j[0])))
