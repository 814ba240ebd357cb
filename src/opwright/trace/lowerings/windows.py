"""Convolution and pooling: reductions over sliding windows."""

from collections.abc import Sequence
from typing import Any

from opwright.ir.dtypes import INT64
from opwright.ir.expressions import IndexValue, Lookup
from opwright.ir.index import ONE, Index, IndexLike, Shape, ceil_div, flatten, index, product, unflatten
from opwright.ir.reductions import ARGMAX, SUM
from opwright.trace.context import Unsupported
from opwright.trace.lowerings import views
from opwright.trace.lowerings.constructors import filled
from opwright.trace.lowerings.contractions import contract
from opwright.trace.lowerings.joins import constant_pad, flip
from opwright.trace.lowerings.reductions import reduce
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Number, Value, listed


def _each(setting: Any, count: int) -> list[Index]:
    values = [index(value) for value in listed([setting])]
    if len(values) not in (1, count):
        raise RuntimeError(f"expected a single int or a list of {count}, but got {len(values)} values")
    return values * (count // len(values))


def _padded(x: Value, before: Sequence[IndexLike], after: Sequence[IndexLike], value: Number = 0) -> Value:
    return constant_pad(x, [width for pair in zip(before[::-1], after[::-1], strict=True) for width in pair], value)


def windows(x: Value, size: Sequence[Index], stride: Sequence[Index], dilation: Sequence[Index]) -> Value:
    """The last dimensions become the windows' positions, followed by the positions within a window."""
    context, lead, counts = x.context, x.ndim - len(size), []
    for dim, (n, step, gap) in enumerate(zip(size, stride, dilation, strict=True), lead):
        reach = gap * (n - 1) + 1
        if not all(context.at_least(value, 1) for value in (n, step, gap, x.shape[dim] - reach + 1)):
            raise RuntimeError(
                f"windows of {context.hints(size)} with stride {context.hints(stride)} and dilation "
                f"{context.hints(dilation)} do not fit a padded input of {context.hints(x.shape[lead:])}"
            )
        counts.append((x.shape[dim] - reach) // step + 1)

    def place(i: Shape) -> list[Index]:
        moves = zip(i[lead : x.ndim], i[x.ndim :], stride, dilation, strict=True)
        return [*i[:lead], *(position * step + within * gap for position, within, step, gap in moves)]

    return x.view(context.shape([*x.shape[:lead], *counts, *size]), place)


def _convolve(x: Value, weight: Value, bias: Value | None, stride: Any, dilation: Any, groups: IndexLike) -> Value:
    """`x` is padded already. Its channels are at the dimension before the spatial ones."""
    context, rank = x.context, weight.ndim - 2
    channel = x.ndim - rank - 1
    if not context.same(x.shape[channel], weight.shape[1] * groups) or not context.equal(weight.shape[0] % groups, 0):
        raise RuntimeError(
            f"Given groups={context.hint(groups)} and a weight of size {context.hints(weight.shape)}, "
            f"the input cannot have {context.hint(x.shape[channel])} channels"
        )
    grouped = views.unflatten(x, channel, [groups, weight.shape[1]])
    patches = windows(grouped, weight.shape[2:], _each(stride, rank), _each(dilation, rank))
    batch, positions, taps = ["n"] * channel, [*"xyz"[:rank]], [*"rst"[:rank]]
    filters = views.unflatten(weight, 0, [groups, -1]), ["g", "o", "c", *taps]
    result = contract([(patches, [*batch, "g", "c", *positions, *taps]), filters], [*batch, "g", "o", *positions])
    result = views.flatten(result, channel, channel + 1)
    if bias is None:
        return result
    if bias.dtype is not x.dtype or not context.same_shape(bias.shape, [result.shape[channel]]):
        raise RuntimeError("the bias must have the input's dtype, and one element for each output channel")
    return result + views.reshape(bias, [bias.numel] + [1] * rank)


def _require_rank(name: str, rank: int, x: Value, weight: Value | None = None) -> None:
    if x.ndim - rank not in (1, 2) or (weight is not None and weight.ndim != rank + 2):
        raise RuntimeError(f"{name}: expected a {rank + 1}D or {rank + 2}D input, and any weight {rank + 2}D")


def _register_convolutions(rank: int) -> None:
    @lowers(f"conv{rank}d", autocast=Autocast.LOW)
    def convolution(
        x: Value, weight: Value, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
    ) -> Value:
        _require_rank(f"conv{rank}d", rank, x, weight)
        if padding == "same":
            if any(step is not ONE for step in _each(stride, rank)):
                raise RuntimeError("padding='same' is not supported for strided convolutions")
            totals = [gap * (n - 1) for gap, n in zip(_each(dilation, rank), weight.shape[2:], strict=True)]
            before = [index(x.context.fix(total) // 2) for total in totals]
            after = [total - width for total, width in zip(totals, before, strict=True)]
        else:
            before = after = _each(0 if padding == "valid" else padding, rank)
        return _convolve(_padded(x, before, after), weight, bias, stride, dilation, groups)

    @lowers(f"conv_transpose{rank}d", autocast=Autocast.LOW)
    def transposed(
        x: Value,
        weight: Value,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: Any = 1,
        dilation: Any = 1,
    ) -> Value:
        """A plain convolution of the input spread out with zeros, by the mirrored filters."""
        _require_rank(f"conv_transpose{rank}d", rank, x, weight)
        steps = _each(stride, rank)
        for dim, step in enumerate(steps, x.ndim - rank):
            gaps: list[Any] = [0, 0] * (x.ndim - 1 - dim) + [0, step - 1]
            x = views.flatten(constant_pad(views.unsqueeze(x, dim + 1), gaps), dim, dim + 1)
        reaches = zip(weight.shape[2:], _each(dilation, rank), _each(padding, rank), strict=True)
        before = [gap * (n - 1) - width for n, gap, width in reaches]
        after = [
            b + extra - step + 1 for b, extra, step in zip(before, _each(output_padding, rank), steps, strict=True)
        ]
        filters = views.flatten(views.transpose(views.unflatten(weight, 0, [groups, -1]), 1, 2), 0, 1)
        return _convolve(_padded(x, before, after), flip(filters, list(range(2, rank + 2))), bias, 1, dilation, groups)


def _pool_settings(x: Value, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    """The size, stride, dilation and padding, and how much further the last window reaches."""
    _require_rank("pooling", rank, x)
    context, size = x.context, _each(kernel, rank)
    steps = size if stride in (None, (), []) else _each(stride, rank)
    gaps, widths, overhangs = _each(dilation, rank), _each(padding, rank), []
    for extent, n, step, gap, width in zip(x.shape[-rank:], size, steps, gaps, widths, strict=True):
        reach = gap * (n - 1) + 1
        if not context.at_least(n, width * 2):
            raise RuntimeError("pad should be at most half of the kernel size")
        last = ceil_div(extent + width * 2 - reach, step) * step  # where a window that hangs over would start
        hangs = ceil_mode and context.at_least(extent + width - 1, last)
        overhangs.append(context.fix(last + reach - extent - width * 2) if hangs else 0)
    return size, steps, gaps, widths, overhangs


def _register_pools(rank: int) -> None:
    inner = list(range(-rank, 0))

    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(
        x: Value, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
    ) -> tuple[Value, Value]:
        size, steps, gaps, widths, extra = _pool_settings(x, rank, kernel_size, stride, padding, dilation, ceil_mode)
        after = [width + more for width, more in zip(widths, extra, strict=True)]
        patches = views.flatten(windows(_padded(x, widths, after, x.dtype.limits[0]), size, steps, gaps), -rank)
        best = reduce(ARGMAX, patches, -1, False)

        def source(i: Shape) -> Any:
            moves = zip(i[-rank:], unflatten(Lookup.build(best.at(i)), tuple(size)), steps, gaps, widths, strict=True)
            return IndexValue.build(
                flatten([p * step + w * gap - pad for p, w, step, gap, pad in moves], x.shape[-rank:])
            )

        values = patches.view(best.shape, lambda i: (*i, Lookup.build(best.at(i))))
        return values, best.new(best.shape, source, INT64)

    lowers(f"max_pool{rank}d")(lambda x, *args, **kwargs: max_pool(x, *args, **kwargs)[0])

    @lowers(f"avg_pool{rank}d")
    def avg_pool(
        x: Value,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        size, steps, gaps, widths, extra = _pool_settings(x, rank, kernel_size, stride, padding, 1, ceil_mode)

        def summed(value: Value, fill: int) -> Value:
            padded = _padded(_padded(value, widths, widths, fill), [0] * rank, extra)
            return reduce(SUM, windows(padded, size, steps, gaps), inner, False)

        if divisor_override or (not any(extra) and (count_include_pad or all(w.constant == 0 for w in widths))):
            return summed(x, 0) / (divisor_override or product(size))
        return summed(x, 0) / summed(filled(x.context, x.shape[-rank:], 1, x.dtype), int(count_include_pad))

    def adaptive(x: Value, output_size: Any) -> list[Index]:
        sizes = listed([output_size]) * (rank // len(listed([output_size])))
        sizes = [extent if n is None else n for n, extent in zip(sizes, x.shape[-rank:], strict=True)]
        if not all(x.context.equal(extent % n, 0) for n, extent in zip(sizes, x.shape[-rank:], strict=True)):
            raise Unsupported("adaptive pooling needs an output size that divides the input's. Pool it outside the op.")
        return [x.context.floor_div(x.shape[dim], n) for dim, n in enumerate(sizes, -rank)]

    lowers(f"adaptive_avg_pool{rank}d")(lambda x, output_size: avg_pool(x, adaptive(x, output_size)))
    lowers(f"adaptive_max_pool{rank}d")(lambda x, output_size: max_pool(x, adaptive(x, output_size)))


for _rank in (1, 2, 3):
    _register_convolutions(_rank)
    _register_pools(_rank)


@lowers("im2col")
def im2col(x: Value, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    _require_rank("unfold", 2, x)
    padded = _padded(x, _each(padding, 2), _each(padding, 2))
    patches = windows(padded, _each(kernel_size, 2), _each(stride, 2), _each(dilation, 2))
    return views.flatten(views.flatten(views.movedim(patches, (-4, -3), (-2, -1)), -2), -4, -2)
