"""A stable merge sort of each row of keys: short blocks by counting, and then a pass for each doubling of the runs.

A pass cuts its output into segments of one length. Bisection finds where in the two runs each segment starts (the merge
path of Odeh et al.), and a scan then merges it. So the work is n log n, and no segment waits for another. The lengths
are sizes that the kernels are passed, so all passes share the same code.

The second run of each pair is kept backwards. The two cursors then move towards each other, and one that leaves its run
meets only elements that lose, so neither needs a bound.

An element travels as one int64: its key, then its first position, then a cursor for the scan that writes it.
"""

from dataclasses import dataclass

from opwright.ir.definitions import Carry, Define, Definition, Scan, Scatter, define, define_reduction
from opwright.ir.dtypes import BOOL, INT32, INT64
from opwright.ir.expressions import TRUE, Expr, IndexValue, Lookup, NotNegative, const
from opwright.ir.index import ONE, Index, Shape, ceil_div, index, indices_of, unflatten
from opwright.ir.primitives import cast, maximum, minimum, select
from opwright.ir.reductions import SUM
from opwright.trace.context import TraceContext, Unsupported
from opwright.trace.lowerings.selection.keys import in_memory, largest_key, taken

BLOCK = 64
LONGEST_ROW = 2**32 // BLOCK
_LONGEST_SEGMENT = 1024


def sorted_positions(context: TraceContext, keys: Definition) -> Definition:
    """Where each element of the sorted rows is."""
    length = keys.shape[-1]
    if not context.at_least(LONGEST_ROW, length):
        raise Unsupported(f"an op sorts rows of up to {LONGEST_ROW:,} elements. Sort longer ones outside the op.")
    if keys.dtype is INT64:  # the low halves first, as in a radix sort
        order = sorted_positions(context, define(keys.shape, lambda i: cast(keys.at(i), INT32) ^ INT32.limits[0]))
        high = define(keys.shape, lambda i: cast(keys.at(i) >> 32, INT32))
        return taken(order, sorted_positions(context, taken(high, order)))
    segment = _segment_for(context, length)
    elements, width = _sorted_blocks(context, keys, segment), BLOCK
    while not context.at_least(width, length):
        width *= 2
        level, steps = (context.named(index(n)) for n in (width.bit_length() - 1, min(width, segment)))
        segments = context.named(ceil_div(length, segment) * (segment // min(width, segment)))
        elements = _Pass(elements, level, segment - 1).merged(segments, steps)
    shift = segment.bit_length() - 1
    return define(keys.shape, lambda i: (_element(elements, i[:-1], i[-1]) & (2**32 - 1)) >> shift)


def _segment_for(context: TraceContext, length: Index) -> int:
    """A longer one has fewer starts to find and streams better, but pads more, and leaves fewer bits for positions."""
    segment = BLOCK
    while segment < _LONGEST_SEGMENT and context.at_least(length, 32 * segment + 1):
        if not context.at_least(2**32 // (4 * segment), length):
            break
        segment *= 4
    return segment


def _element(elements: Definition, batch: Shape, position: Index) -> Expr:
    return elements.at((*batch, *unflatten(position, elements.shape[-2:])))


def _is_backwards(run: Expr) -> Expr:
    """On the way down the tree of merges to this run, each turn to the right reverses the order."""
    for shift in (16, 8, 4, 2, 1):
        run = run ^ (run >> shift)
    return cast(run & 1, BOOL)


def _sorted_blocks(context: TraceContext, keys: Definition, segment: int) -> Definition:
    """An element's place is the number of those in its block that go before it. Rows are filled to whole segments."""
    *batch, length = keys.shape
    is_short = context.at_least(BLOCK, length)
    count, width = (ONE, length) if is_short else (ceil_div(length, segment) * (segment // BLOCK), index(BLOCK))
    shape = (*batch, count, width)

    def element(i: Shape) -> Expr:
        position = i[-2] * width + i[-1]
        inside = NotNegative.build(length - 1 - position)
        key = select(inside, keys.at((*i[:-2], position), inside), largest_key(keys))
        return cast(key, INT64) << 32 | IndexValue.build(position * segment)

    blocks, i = in_memory(define(shape, element)), indices_of(shape)
    ranks = define_reduction(SUM, shape, (width,), lambda i, j: cast(blocks.at((*i[:-1], *j)) < blocks.at(i), INT64))
    place = select(_is_backwards(IndexValue.build(i[-2])), BLOCK - 1 - ranks.at(i), ranks.at(i))
    return Scatter(Define(shape, const(0, INT64)), SUM, shape, (*i[:-1], Lookup.build(place)), blocks.at(i), TRUE)


@dataclass(frozen=True)
class _Pass:
    """It merges the runs of `elements` in pairs, into runs of 2 ** `level`."""

    elements: Definition
    level: Index
    cursor_mask: int

    def merged(self, segments: Index, steps: Index) -> Definition:
        batch = self.elements.shape[:-2]
        starts, shape = self._starts((*batch, segments), steps), (*batch, segments, steps)
        *row, segment, step = indices_of(shape)
        rank, first, last, is_backwards = self._pair(segment * steps)
        start = starts.at((self.level - 1, *row, segment))
        cursor = Carry(INT64) & self.cursor_mask  # how many of this segment's elements have come from the first run
        a, b = (
            _element(self.elements, tuple(row), Lookup.build(place + cursor))
            for place in (first + start, last - rank + start - IndexValue.build(step))
        )
        takes_a = (a < b) ^ is_backwards
        body = select(takes_a, a, b) & ~self.cursor_mask | (cursor + cast(takes_a, INT64)) & self.cursor_mask
        return Scan(shape, len(shape) - 1, body, const(0, INT64))

    def _starts(self, shape: Shape, steps: Index) -> Definition:
        """How many of the elements before each segment come from the first run, found bit by bit from the top."""
        bit, *row, segment = indices_of((self.level, *shape))
        rank, first, last, is_backwards = self._pair(segment * steps)
        count = minimum(Carry(INT64) + (const(1, INT64) << IndexValue.build(self.level - 1 - bit)), rank)
        a, b = (
            _element(self.elements, tuple(row), Lookup.build(place))
            for place in (maximum(first + count - 1, 0), last - rank + count)
        )
        body = select((a < b) ^ is_backwards, count, Carry(INT64))
        return Scan((self.level, *shape), 0, body, const(0, INT64))

    def _pair(self, position: Index) -> tuple[Expr, Expr, Expr, Expr]:
        """For a position of the output: its place in its run, the two ends of the run, and whether it is backwards."""
        level, place = IndexValue.build(self.level), IndexValue.build(position)
        run, length = place >> level, IndexValue.build(self.elements.shape[-2] * self.elements.shape[-1])
        return place - (run << level), run << level, minimum((run + 1) << level, length) - 1, _is_backwards(run)
