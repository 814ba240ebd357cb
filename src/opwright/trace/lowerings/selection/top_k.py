"""The least few keys of each row, found without sorting the row or storing it.

A long row is first narrowed down: its least k keys lie in the k blocks whose own least keys are least. So the keys are
read once, by a reduction that fuses with whatever computes them, and only some sqrt(k n) are computed again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from opwright.ir.definitions import Definition, define, define_reduction
from opwright.ir.dtypes import INT32, INT64
from opwright.ir.expressions import Expr, IndexValue, Lookup, NotNegative, const
from opwright.ir.index import ONE, Index, Shape, index, product, unflatten
from opwright.ir.primitives import add, cast, eq, minimum, select
from opwright.ir.reductions import ARGMIN, MIN
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.creation.constructors import pick
from opwright.trace.lowerings.reductions.scans import associative_scan
from opwright.trace.lowerings.reductions.searches import searchsorted
from opwright.trace.lowerings.selection.keys import in_memory, largest_key, taken
from opwright.trace.lowerings.selection.merge_sort import BLOCK, sorted_positions
from opwright.trace.lowerings.selection.radix_select import position_of_rank
from opwright.trace.value import Value, make

MOST_ROUNDS = 16  # so many cost less than the first step of a sort, but each is a loop of its own to compile
_NARROWEST_BLOCK = 8  # one vector
_NONE = const(INT64.limits[1], INT64)


@dataclass(frozen=True)
class _Candidates:
    """For each row of a batch, some of its elements."""

    rows: Definition
    extents: Shape
    key: Callable[[Shape, Shape], Expr]
    position: Callable[[Shape, Shape], Index]  # in the whole row

    @property
    def batch(self) -> Shape:
        return self.rows.shape[:-1]

    def least(self, term: Callable[[Expr, Expr], Expr]) -> Expr:
        """The minimum of a function of the key and the position."""
        return define_reduction(
            MIN, self.batch, self.extents, lambda i, j: term(self.key(i, j), IndexValue.build(self.position(i, j)))
        ).element

    def listed(self, element: Callable[[Shape, Shape], Expr]) -> Definition:
        return define((*self.batch, product(self.extents)), lambda i: element(i[:-1], unflatten(i[-1], self.extents)))


def least_positions(context: TraceContext, keys: Definition, count: Index) -> Definition:
    """Where the first `count` elements of each row would be after a stable sort."""
    batch, length = keys.shape[:-1], keys.shape[-1]
    if count is ONE:
        best = define_reduction(ARGMIN, batch, (length,), lambda i, j: keys.at((*i, *j)))
        return define((*batch, ONE), lambda i: best.at(i[:-1]))
    if not context.at_least(length, count * 4) or context.at_least(length, 2**31):
        return define((*batch, count), sorted_positions(context, keys).at)
    is_few = context.at_least(MOST_ROUNDS, count)
    choose = _by_rounds if is_few else _by_sorting
    if not context.at_least(length, (count + 1) * _NARROWEST_BLOCK * 4):
        is_short = is_few or context.at_least(4 * BLOCK, length)
        return choose(context, _whole(keys) if is_short else _up_to_rank(context, keys, count), count)
    width = _NARROWEST_BLOCK
    while context.at_least(length, (count + 1) * width**2 * 2):  # until blocks and candidates are about as many
        width *= 2
    shape = (*batch, context.named(length // width))
    minima = define_reduction(MIN, shape, (index(width),), lambda i, j: keys.at((*i[:-1], i[-1] * width + j[0])))
    blocks = choose(context, _whole(minima), count)
    if is_few:
        return _by_rounds(context, _contents(keys, blocks, width), count)
    # A sort keeps equal keys in the order in which it is given them, and would pick a repeated element twice.
    blocks = taken(blocks, sorted_positions(context, define(blocks.shape, lambda i: cast(blocks.at(i), INT32))))
    contents = _contents(keys, blocks, width)

    def key_once(i: Shape, j: Shape) -> Expr:
        is_new = NotNegative.build(count - 1 - j[0]) | NotNegative.build(length - width + j[1] - shape[-1] * width)
        return select(is_new, contents.key(i, j), largest_key(keys))

    return _by_sorting(context, replace(contents, key=key_once), count)


def _whole(keys: Definition) -> _Candidates:
    return _Candidates(keys, keys.shape[-1:], lambda i, j: keys.at((*i, *j)), lambda i, j: j[0])


def _contents(keys: Definition, blocks: Definition, width: int) -> _Candidates:
    """The chosen blocks, and one more that ends with the row, for the keys that fill no whole block."""
    length, count = keys.shape[-1], blocks.shape[-1]

    def start(i: Shape) -> Expr:
        is_chosen = NotNegative.build(count - 1 - i[-1])
        return select(is_chosen, blocks.at(i, is_chosen) * width, IndexValue.build(length - width))

    def position(i: Shape, j: Shape) -> Index:
        return Lookup.build(starts.at((*i, j[0]))) + j[1]

    starts = in_memory(define((*keys.shape[:-1], count + 1), start))
    return _Candidates(keys, (count + 1, index(width)), lambda i, j: keys.at((*i, position(i, j))), position)


def _up_to_rank(context: TraceContext, keys: Definition, count: Index) -> _Candidates:
    """Exactly the least `count`, in the order in which they lie."""
    batch = keys.shape[:-1]
    last = position_of_rank(context, keys, define(batch, lambda _: IndexValue.build(count - 1)))

    def is_kept(i: Shape) -> Expr:
        key, bound = keys.at(i), keys.at((*i[:-1], Lookup.build(last.at(i[:-1]))))
        return cast((key < bound) | (eq(key, bound) & (IndexValue.build(i[-1]) <= last.at(i[:-1]))), INT32)

    kept_so_far = associative_scan(make(context, keys.shape, is_kept, INT32), -1, add, 0).definition
    numbers = make(context, (*batch, count), lambda i: cast(IndexValue.build(i[-1] + 1), INT32), INT32)
    found = searchsorted(Value(context, in_memory(kept_so_far), INT32), numbers)
    places = in_memory(found.map(lambda place: minimum(place, IndexValue.build(keys.shape[-1] - 1))).definition)

    def position(i: Shape, j: Shape) -> Index:
        return Lookup.build(places.at((*i, *j)))

    return _Candidates(keys, (count,), lambda i, j: keys.at((*i, position(i, j))), position)


def _by_sorting(context: TraceContext, candidates: _Candidates, count: Index) -> Definition:
    order = sorted_positions(context, candidates.listed(candidates.key))
    positions = candidates.listed(lambda i, j: IndexValue.build(candidates.position(i, j)))
    return in_memory(taken(positions, define((*candidates.batch, count), order.at)))


def _by_rounds(context: TraceContext, candidates: _Candidates, count: Index) -> Definition:
    """Each round finds the least pair of a key and a position that comes after the last round's."""
    rounds = _wide_rounds if candidates.rows.dtype is INT64 else _packed_rounds
    positions = list(islice(rounds(candidates), context.fix(count)))
    last = IndexValue.build(candidates.rows.shape[-1] - 1)  # the result is read unchecked, so it is kept in range
    return in_memory(define((*candidates.batch, count), lambda i: minimum(pick(positions, i[-1]), last)))


def _packed_rounds(candidates: _Candidates) -> Iterator[Expr]:
    """The pair is one int64."""

    def packed(key: Expr, position: Expr) -> Expr:
        return cast(key, INT64) << 32 | position

    def later(key: Expr, position: Expr) -> Expr:
        return select(packed(key, position) > found, packed(key, position), _NONE)

    found = candidates.least(packed)
    while True:
        yield found & (2**32 - 1)
        found = candidates.least(later)


def _wide_rounds(candidates: _Candidates) -> Iterator[Expr]:
    """The key is found first, and then its position."""

    def is_later(key: Expr, position: Expr) -> Expr:
        return (key > last_key) | (eq(key, last_key) & (position > last_position))

    def later_key(key: Expr, position: Expr) -> Expr:
        return select(is_later(key, position), key, _NONE)

    def later_position(key: Expr, position: Expr) -> Expr:
        return select(is_later(key, position) & eq(key, found), position, _NONE)

    last_key: Expr = const(INT64.limits[0], INT64)
    last_position: Expr = const(-1, INT64)
    while True:
        found = candidates.least(later_key)
        last_key, last_position = found, candidates.least(later_position)
        yield last_position
