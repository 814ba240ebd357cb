"""The maximum or the mean of each window."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from opwright.ir.dtypes import INT64
from opwright.ir.expressions import TRUE, Expr, IndexValue, Lookup, NotNegative, within
from opwright.ir.index import ONE, ZERO, Index, Shape, ceil_div, flatten, index, product, unflatten
from opwright.ir.primitives import cast, maximum, minimum, select
from opwright.ir.reductions import ARGMAX, SUM
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.divisions import trunc_divide
from opwright.trace.lowerings.reductions.aggregates import reduce
from opwright.trace.lowerings.shapes import views
from opwright.trace.lowerings.spatial.windows import border_widths, per_dimension, require_rank, windows, with_border
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, listed, scalar


def _require_image(x: Value, rank: int, non_empty: int) -> None:
    require_rank("pooling", rank, x)
    if ZERO in x.shape[-non_empty:]:
        raise RuntimeError(f"the last {non_empty} dimensions of a pooled tensor must not be empty")


def _largest(
    x: Value,
    patches: Value,
    rank: int,
    place: Callable[[Shape, Shape], list[Index]],
    overlaps: bool,
    first_inside: Callable[[Shape], Expr] | None = None,
) -> tuple[Value, Value]:
    """The maximum of each window and its position in the image, given where a window's elements are."""
    size, image, flat = patches.shape[-rank:], x.shape[-rank:], views.flatten(patches, -rank)
    found = reduce(ARGMAX, flat, -1, False)
    # Padding wins a tie with elements that are all -inf, but it has no position.
    best = found.new(found.shape, lambda i: maximum(found.at(i), first_inside(i))) if first_inside else found

    def position(i: Shape) -> Expr:
        return IndexValue.build(flatten(place(i, unflatten(Lookup.build(best.at(i)), size)), image))

    def element(i: Shape) -> Expr:
        """Where windows overlap, a scatter of the results is less work than a search of the windows over each input."""
        if not overlaps:
            return flat.at((*i, Lookup.build(best.at(i))))
        point = place(i, unflatten(Lookup.build(best.at(i)), size))
        inside = functools.reduce(operator.and_, map(within, point, image))
        return select(inside, x.at((*i[:-rank], *point), inside), x.dtype.limits[0])

    return x.new(best.shape, element), best.new(best.shape, position, INT64)


def pool_settings(x: Value, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    """The size, stride, dilation and padding, and how much further the last window reaches."""
    _require_image(x, rank, rank + 1)
    context, size = x.context, per_dimension(kernel, rank)
    steps = size if stride in (None, (), []) else per_dimension(stride, rank)
    gaps, widths, overhangs = per_dimension(dilation, rank), border_widths(x, padding, rank), []
    for extent, n, step, gap, width in zip(x.shape[-rank:], size, steps, gaps, widths, strict=True):
        reach = gap * (n - 1) + 1
        if not (context.at_least(n, width * 2) and context.at_least(step, 1)):
            raise RuntimeError("pad should be at most half of the kernel size, and the stride greater than zero")
        last = ceil_div(extent + width * 2 - reach, step) * step  # where a window that hangs over would start
        hangs = ceil_mode and context.at_least(extent + width - 1, last)
        overhangs.append(context.fix(last + reach - extent - width * 2) if hangs else 0)
    return size, steps, gaps, widths, overhangs


def _register_pools(rank: int) -> None:
    inner = list(range(-rank, 0))

    @lowers(f"max_pool{rank}d_with_indices", kinds="iuf")
    def max_pool(
        x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> tuple[Value, Value]:
        size, steps, gaps, widths, extra = pool_settings(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        after = [width + more for width, more in zip(widths, extra, strict=True)]
        patches = windows(with_border(x, widths, after, x.dtype.limits[0]), size, steps, gaps)

        def place(window: Shape, within: Shape) -> list[Index]:
            return [window[n - rank] * steps[n] + within[n] * gaps[n] - widths[n] for n in range(rank)]

        def first_inside(window: Shape) -> Expr:
            corner = place(window, (ZERO,) * rank)
            skipped = (maximum(IndexValue.build(ceil_div(-corner[n], gaps[n])), 0) for n in range(rank))
            return IndexValue.build(flatten(map(Lookup.build, skipped), size))

        is_padded = any(width is not ZERO for width in widths)
        overlaps = not all(
            x.context.at_least(step, gap * (n - 1) + 1) for n, step, gap in zip(size, steps, gaps, strict=True)
        )
        return _largest(x, patches, rank, place, overlaps, first_inside if is_padded else None)

    lowers(f"max_pool{rank}d", kinds="iuf")(lambda x, *args, **kwargs: max_pool(x, *args, **kwargs)[0])

    @lowers(f"avg_pool{rank}d", kinds="if")
    def avg_pool(
        x: Value,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        size, steps, gaps, widths, extra = pool_settings(x, rank, kernel_size, stride, padding, 1, ceil_mode)

        def summed(value: Value, fill: int) -> Value:
            padded = with_border(with_border(value, widths, widths, fill), [0] * rank, extra)
            return reduce(SUM, windows(padded, size, steps, gaps), inner, False)

        if divisor_override == 0:
            raise RuntimeError("divisor must be not zero")
        divisor: Value | Number = divisor_override or product(size)
        if not divisor_override and (any(extra) or (not count_include_pad and any(w is not ZERO for w in widths))):
            divisor = summed(filled(x.context, x.shape[-rank:], 1, x.dtype), int(count_include_pad))
        return summed(x, 0) / divisor if x.dtype.is_float else trunc_divide(summed(x, 0), divisor)

    @lowers(f"adaptive_avg_pool{rank}d", kinds="f")
    def adaptive_avg_pool(x: Value, output_size: Any) -> Value:
        spans = _Spans.of(x, rank, output_size)
        sums = reduce(SUM, spans.windows(x, 0), inner, False)
        return sums.new(sums.shape, lambda i: sums.at(i) / scalar(product(spans.lengths(i[-rank:])), x.dtype))

    @lowers(f"adaptive_max_pool{rank}d", kinds="f")
    def adaptive_max_pool(x: Value, output_size: Any) -> tuple[Value, Value]:
        spans = _Spans.of(x, rank, output_size)
        return _largest(x, spans.windows(x, -math.inf), rank, spans.place, True)


@lowers("fractional_max_pool2d fractional_max_pool3d", kinds="f")
def fractional_max_pool(x: Value, kernel_size: Any, output_size: Any, samples: Value) -> tuple[Value, Value]:
    """The windows are spread evenly, from an offset that `samples` gives for each image, channel and dimension."""
    context, rank = x.context, len(output_size)
    _require_image(x, rank, rank + 1)
    size, counts = per_dimension(kernel_size, rank), context.shape(output_size)
    slacks = [extent - n for extent, n in zip(x.shape[-rank:], size, strict=True)]
    if not all(context.at_least(slack + 1, count) for slack, count in zip(slacks, counts, strict=True)):
        raise RuntimeError("fractional max pooling: the kernel and the output are too large for the input")
    lead = x.ndim - rank
    wanted = [*[ONE] * (2 - lead), *x.shape[:lead], index(rank)]
    if samples.ndim != 3 or not all(map(context.at_least, samples.shape, wanted)):
        raise RuntimeError(f"fractional max pooling needs random samples of shape {context.hints(wanted)}")

    def start(image: Shape, n: int, window: Index) -> Index:
        sample = samples.at([*[0] * (2 - lead), *image, 1 - n if rank == 2 else n])
        step, last = scalar(slacks[n], x.dtype) / scalar(counts[n] - 1, x.dtype), IndexValue.build(slacks[n])
        early = cast((scalar(window, x.dtype) + sample) * step, INT64) - cast(sample * step, INT64)
        return Lookup.build(select(NotNegative.build(window + 1 - counts[n]), last, minimum(maximum(early, 0), last)))

    def place(window: Shape, within: Shape) -> list[Index]:
        return [start(window[:lead], n, window[lead + n]) + within[n] for n in range(rank)]

    patches = x.view([*x.shape[:lead], *counts, *size], lambda i: [*i[:lead], *place(i[:-rank], i[-rank:])])
    return _largest(x, patches, rank, place, True)


@dataclass(frozen=True)
class _Spans:
    """Adaptive windows. Of m across n elements, window k runs from floor(k n / m) up to ceil((k + 1) n / m)."""

    extents: Shape
    counts: Shape
    longest: Shape

    @staticmethod
    def of(x: Value, rank: int, output_size: Any) -> "_Spans":
        _require_image(x, rank, rank)
        context, wanted = x.context, listed([output_size])
        wanted = wanted if isinstance(output_size, Sequence) else wanted * rank
        if len(wanted) != rank:
            raise RuntimeError(f"adaptive pooling: output_size must have {rank} elements, but has {len(wanted)}")
        counts = context.shape(x.shape[dim] if count is None else count for dim, count in enumerate(wanted, -rank))
        if ZERO in counts:
            raise Unsupported("adaptive pooling needs an output size of at least 1. Make the empty tensor directly.")
        longest = [
            context.floor_div(x.shape[dim], count) + (0 if context.equal(x.shape[dim] % count, 0) else 2)
            for dim, count in enumerate(counts, -rank)
        ]
        return _Spans(x.shape[-rank:], tuple(map(context.canonical, counts)), context.shape(longest))

    def place(self, window: Shape, within: Shape) -> list[Index]:
        spans = zip(window[-len(within) :], within, self.extents, self.counts, strict=True)
        return [k * n // m + j for k, j, n, m in spans]

    def lengths(self, window: Shape) -> list[Index]:
        return [
            ceil_div((k + 1) * n, m) - k * n // m for k, n, m in zip(window, self.extents, self.counts, strict=True)
        ]

    def windows(self, x: Value, fill: float) -> Value:
        """Each is filled up to the length of the longest."""
        rank = len(self.counts)

        def element(i: Shape) -> Expr:
            window, within, inside = i[-2 * rank : -rank], i[-rank:], TRUE
            for position, length in zip(within, self.lengths(window), strict=True):
                inside = inside & NotNegative.build(length - 1 - position)
            return select(inside, x.at([*i[: -2 * rank], *self.place(window, within)], inside), fill)

        return x.new([*x.shape[:-rank], *self.counts, *self.longest], element)


for _rank in (1, 2, 3):
    _register_pools(_rank)
