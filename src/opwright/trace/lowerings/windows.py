"""Sliding windows, and convolution over them."""

from collections.abc import Sequence
from typing import Any

from opwright.ir.index import ONE, Index, IndexLike, Shape, index
from opwright.ir.reductions import SUM
from opwright.trace.lowerings import views
from opwright.trace.lowerings.constructors import filled
from opwright.trace.lowerings.contractions import contract
from opwright.trace.lowerings.padding import constant_pad
from opwright.trace.lowerings.rearrangements import flip
from opwright.trace.lowerings.scatters import combined
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Number, Value, listed


def per_dimension(setting: Any, count: int) -> list[Index]:
    values = [index(value) for value in listed([setting])]
    if len(values) not in (1, count):
        raise RuntimeError(f"expected a single int or a list of {count}, but got {len(values)} values")
    return values * (count // len(values))


def border_widths(x: Value, padding: Any, count: int) -> list[Index]:
    widths = per_dimension(padding, count)
    if not all(x.context.at_least(width, 0) for width in widths):
        raise RuntimeError(f"padding must not be negative, but got {x.context.hints(widths)}")
    return widths


def with_border(x: Value, before: Sequence[IndexLike], after: Sequence[IndexLike], value: Number = 0) -> Value:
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
    if not context.at_least(groups, 1):
        raise RuntimeError("non-positive groups is not supported")
    if not context.same(x.shape[channel], weight.shape[1] * groups) or not context.equal(weight.shape[0] % groups, 0):
        raise RuntimeError(
            f"Given groups={context.hint(groups)} and a weight of size {context.hints(weight.shape)}, "
            f"the input cannot have {context.hint(x.shape[channel])} channels"
        )
    grouped = views.unflatten(x, channel, [groups, weight.shape[1]])
    patches = windows(grouped, weight.shape[2:], per_dimension(stride, rank), per_dimension(dilation, rank))
    batch, positions, taps = ["n"] * channel, [*"xyz"[:rank]], [*"rst"[:rank]]
    filters = views.unflatten(weight, 0, [groups, -1]), ["g", "o", "c", *taps]
    result = contract([(patches, [*batch, "g", "c", *positions, *taps]), filters], [*batch, "g", "o", *positions])
    result = views.flatten(result, channel, channel + 1)
    if bias is None:
        return result
    if bias.dtype is not x.dtype or not context.same_shape(bias.shape, [result.shape[channel]]):
        raise RuntimeError("the bias must have the input's dtype, and one element for each output channel")
    return result + views.reshape(bias, [bias.numel] + [1] * rank)


def require_rank(name: str, rank: int, x: Value, weight: Value | None = None) -> None:
    if x.ndim - rank not in (1, 2) or (weight is not None and weight.ndim != rank + 2):
        raise RuntimeError(f"{name}: expected a {rank + 1}D or {rank + 2}D input, and any weight {rank + 2}D")


def _register_convolutions(rank: int) -> None:
    @lowers(f"conv{rank}d", autocast=Autocast.LOW, kinds="iuf")
    def convolution(
        x: Value, weight: Value, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
    ) -> Value:
        require_rank(f"conv{rank}d", rank, x, weight)
        if isinstance(padding, str) and padding not in ("same", "valid"):
            raise RuntimeError(f"Invalid padding string: {padding!r}")
        if padding == "same":
            if any(step is not ONE for step in per_dimension(stride, rank)):
                raise RuntimeError("padding='same' is not supported for strided convolutions")
            totals = [gap * (n - 1) for gap, n in zip(per_dimension(dilation, rank), weight.shape[2:], strict=True)]
            before = [index(x.context.fix(total) // 2) for total in totals]
            after = [total - width for total, width in zip(totals, before, strict=True)]
        else:
            before = after = border_widths(x, 0 if padding == "valid" else padding, rank)
        return _convolve(with_border(x, before, after), weight, bias, stride, dilation, groups)

    @lowers(f"conv_transpose{rank}d", autocast=Autocast.LOW, kinds="iuf")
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
        require_rank(f"conv_transpose{rank}d", rank, x, weight)
        steps = per_dimension(stride, rank)
        for dim, step in enumerate(steps, x.ndim - rank):
            gaps: list[Any] = [0, 0] * (x.ndim - 1 - dim) + [0, step - 1]
            x = views.flatten(constant_pad(views.unsqueeze(x, dim + 1), gaps), dim, dim + 1)
        reaches = zip(weight.shape[2:], per_dimension(dilation, rank), border_widths(x, padding, rank), strict=True)
        before = [gap * (n - 1) - width for n, gap, width in reaches]
        after = [
            b + extra - step + 1
            for b, extra, step in zip(before, per_dimension(output_padding, rank), steps, strict=True)
        ]
        filters = views.flatten(views.transpose(views.unflatten(weight, 0, [groups, -1]), 1, 2), 0, 1)
        return _convolve(
            with_border(x, before, after), flip(filters, list(range(2, rank + 2))), bias, 1, dilation, groups
        )


for _rank in (1, 2, 3):
    _register_convolutions(_rank)


@lowers("im2col")
def im2col(x: Value, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    require_rank("unfold", 2, x)
    padded = with_border(x, border_widths(x, padding, 2), border_widths(x, padding, 2))
    patches = windows(padded, per_dimension(kernel_size, 2), per_dimension(stride, 2), per_dimension(dilation, 2))
    return views.flatten(views.flatten(views.movedim(patches, (-4, -3), (-2, -1)), -2), -4, -2)


@lowers("col2im")
def col2im(x: Value, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Value:
    require_rank("fold", 1, x)
    size, steps, gaps = (per_dimension(setting, 2) for setting in (kernel_size, stride, dilation))
    widths, channels = border_widths(x, padding, 2), views.unflatten(x, -2, [-1, *size])
    image = filled(x.context, [*channels.shape[:-3], *per_dimension(output_size, 2)], 0, x.dtype)
    canvas = with_border(image, widths, widths)
    patches = views.unflatten(channels, -1, windows(canvas, size, steps, gaps).shape[-4:-2])

    def place(i: Shape) -> list[Index]:
        return [*i[:-4], *(i[n - 2] * steps[n] + i[n - 4] * gaps[n] for n in range(2))]

    return with_border(combined(SUM, canvas, place, patches), [-n for n in widths], [-n for n in widths])
