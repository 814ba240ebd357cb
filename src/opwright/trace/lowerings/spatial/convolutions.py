"""Convolution, its transpose and their backward."""

from collections.abc import Sequence
from typing import Any

from opwright.ir.expressions import TRUE, Expr, within
from opwright.ir.index import ONE, Index, IndexLike, Shape, ceil_div, index
from opwright.ir.primitives import row_major, select
from opwright.trace.lowerings.linalg.contractions import contract
from opwright.trace.lowerings.pullbacks import only
from opwright.trace.lowerings.reductions.aggregates import sum_over
from opwright.trace.lowerings.shapes import views
from opwright.trace.lowerings.shapes.rearrangements import flip
from opwright.trace.lowerings.spatial.windows import border_widths, per_dimension, require_rank, windows, with_border
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Value

_TRAITS = {"autocast": Autocast.LOW, "kinds": "iuf"}


def _patches(x: Value, weight: Value, stride: Any, dilation: Any, groups: IndexLike) -> tuple[Value, list[str]]:
    """The windows of a padded `x`, labelled by batch, group, channel, position and tap."""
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
    return patches, [*"n" * channel, "g", "c", *"xyz"[:rank], *"rst"[:rank]]


def _convolve(x: Value, weight: Value, stride: Any, dilation: Any, groups: IndexLike) -> Value:
    rank = weight.ndim - 2
    channel = x.ndim - rank - 1
    patches = _patches(x, weight, stride, dilation, groups)
    filters = views.unflatten(weight, 0, [groups, -1]), [*"goc", *"rst"[:rank]]
    return views.flatten(contract([patches, filters], [*"n" * channel, *"go", *"xyz"[:rank]]), channel, channel + 1)


def _biased(result: Value, bias: Value | None, rank: int) -> Value:
    if bias is None:
        return result
    if bias.dtype is not result.dtype or not bias.context.same_shape(bias.shape, [result.shape[-rank - 1]]):
        raise RuntimeError("the bias must have the input's dtype, and one element for each output channel")
    return result + views.reshape(bias, [bias.numel] + [1] * rank)


def _transposed(x: Value, weight: Value, size: Shape, stride: Any, padding: Any, dilation: Any, groups: Any) -> Value:
    """Input o and tap r meet at o s + r d - p, for a stride s, a dilation d and a padding p.

    With t + p = q s + f, the results of one phase f are a plain convolution over q that uses only the taps with
    r d = f (mod s). So no zeros are put between the inputs: the phases are computed as channels, and then interleaved.
    """
    context, rank = x.context, weight.ndim - 2
    lead = x.ndim - rank - 1
    if not context.same(x.shape[lead], weight.shape[0]) or not context.equal(weight.shape[0] % groups, 0):
        raise RuntimeError(
            f"Given transposed=1, groups={context.hint(groups)} and a weight of size {context.hints(weight.shape)}, "
            f"the input cannot have {context.hint(x.shape[lead])} channels"
        )
    steps, gaps, widths = per_dimension(stride, rank), per_dimension(dilation, rank), border_widths(x, padding, rank)
    if not all(context.at_least(value, 1) for value in (*steps, *gaps, *size)):
        raise RuntimeError("the stride, the dilation and the size of a transposed convolution must be positive")
    filters = views.transpose(views.unflatten(weight, 0, [groups, -1]), 1, 2)
    if all(step is ONE for step in steps):
        before = [gap * (n - 1) - width for n, gap, width in zip(weight.shape[2:], gaps, widths, strict=True)]
        after = [n + width - m for n, width, m in zip(size, widths, x.shape[-rank:], strict=True)]
        mirrored = flip(views.flatten(filters, 0, 1), list(range(2, rank + 2)))
        return _convolve(with_border(x, before, after), mirrored, 1, gaps, groups)

    filters, taps, phases = _by_phase(filters, steps, gaps)
    first = [width // step for width, step in zip(widths, steps, strict=True)]
    last = [(n - 1 + width) // step for n, width, step in zip(size, widths, steps, strict=True)]
    before = [count - 1 - start for count, start in zip(taps, first, strict=True)]
    after = [stop + 1 - m for stop, m in zip(last, x.shape[-rank:], strict=True)]
    grouped = views.unflatten(with_border(x, before, after), lead, [groups, -1])
    patches = windows(grouped, taps, [ONE] * rank, [ONE] * rank), [*"n" * lead, *"gc", *"xyz"[:rank], *"rst"[:rank]]
    labelled = filters, [*"go", *"uvw"[:rank], "c", *"rst"[:rank]]
    sums = contract([patches, labelled], [*"n" * lead, *"go", *"uvw"[:rank], *"xyz"[:rank]])

    def element(i: Shape) -> Expr:
        shifted = [t + width for t, width in zip(i[-rank:], widths, strict=True)]
        phase = [t % step for t, step in zip(shifted, steps, strict=True)]
        place = [t // step - start for t, step, start in zip(shifted, steps, first, strict=True)]
        is_reached = TRUE
        for f, count, step in zip(phase, phases, steps, strict=True):
            is_reached = is_reached if count is step else is_reached & within(f, count)
        return row_major(select(is_reached, sums.at([*i[:-rank], *phase, *place], is_reached), 0))

    return views.flatten(sums.new([*sums.shape[: lead + 2], *context.shape(size)], element), lead, lead + 1)


def _by_phase(filters: Value, steps: Sequence[Index], gaps: Sequence[Index]) -> tuple[Value, Shape, Shape]:
    """(group, out, in, *taps) as (group, out, *phases, in, *mirrored taps), and the counts of taps and phases."""
    context, rank = filters.context, len(steps)
    sizes = [index(context.fix(n)) for n in filters.shape[3:]]
    reaches = [gap * (n - 1) + 1 for n, gap in zip(sizes, gaps, strict=True)]
    taps = context.shape(map(ceil_div, reaches, steps))
    phases = context.shape(s if context.at_least(reach, s) else reach for reach, s in zip(reaches, steps, strict=True))

    def element(i: Shape) -> Expr:
        exists, place = TRUE, []
        for n in range(rank):
            offset = (taps[n] - 1 - i[n - rank]) * steps[n] + i[2 + n]
            exists = exists & within(offset, reaches[n]) & within(offset % gaps[n], ONE)
            place.append(offset // gaps[n])
        return select(exists, filters.at([*i[:2], i[2 + rank], *place], exists), 0)

    return filters.new([*filters.shape[:2], *phases, filters.shape[2], *taps], element), taps, phases


def _plain(x: Value, weight: Value, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any) -> Value:
    rank = weight.ndim - 2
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
    return _biased(_convolve(with_border(x, before, after), weight, stride, dilation, groups), bias, rank)


@lowers("convolution convolution_overrideable", **_TRAITS)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: IndexLike,
) -> Value:
    rank = weight.ndim - 2
    require_rank("convolution", min(max(rank, 1), 3), x, weight)
    if not transposed:
        return _plain(x, weight, bias, stride, padding, dilation, groups)
    steps, widths, gaps, extras = (per_dimension(given, rank) for given in (stride, padding, dilation, output_padding))
    size = tuple(
        (x.shape[n - rank] - 1) * steps[n] + gaps[n] * (weight.shape[n + 2] - 1) + 1 - widths[n] * 2 + extras[n]
        for n in range(rank)
    )
    return _biased(_transposed(x, weight, size, stride, padding, dilation, groups), bias, rank)


lowers("_convolution", **_TRAITS)(lambda x, *rest: convolution(x, *rest[:8]))


@lowers("convolution_backward_overrideable", kinds="f")
def convolution_backward(
    grad: Value,
    x: Value,
    weight: Value,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: IndexLike,
    mask: Sequence[bool],
) -> tuple[Value | None, ...]:
    """A convolution and its transpose are each other's backward. `image` is the side that the windows slide over."""
    rank = weight.ndim - 2
    image, responses = (grad, x) if transposed else (x, grad)
    widths = border_widths(x, padding, rank)
    context = x.context
    if not x.ndim == grad.ndim == weight.ndim:
        raise RuntimeError("convolution_backward needs a gradient, an input and a weight of one number of dimensions")

    def fitted(value: Value, dim: int) -> Value:
        """Output padding may leave room for more windows than there were inputs."""
        shape = [*value.shape[:dim], *responses.shape[2:], *value.shape[dim + rank :]]
        return value if context.same_shape(value.shape, shape) else value.view(shape, lambda i: i)

    patches, labels = _patches(with_border(image, widths, widths), weight, stride, dilation, groups)
    compare = context.at_least if transposed else context.same
    expected = [image.shape[0], weight.shape[0], *patches.shape[3 : 3 + rank]]
    if not all(context.same(*pair) or compare(*pair) for pair in zip(expected, responses.shape, strict=True)):
        raise RuntimeError(f"a gradient of shape {context.hints(grad.shape)} does not fit this convolution")
    operands = [(fitted(patches, 3), labels), (views.unflatten(responses, 1, [groups, -1]), [*"ngo", *"xyz"[:rank]])]
    for_weight = views.flatten(contract(operands, [*"goc", *"rst"[:rank]]), 0, 1)
    for_input = None
    if mask[0] and transposed:
        for_input = fitted(_plain(grad, weight, None, stride, padding, dilation, groups), 2)
    elif mask[0]:
        for_input = _transposed(grad, weight, x.shape[2:], stride, padding, dilation, groups)
    return only(mask, for_input, for_weight, sum_over(grad, [0, *range(2, grad.ndim)]))


@lowers("convolution_backward", kinds="f")
def convolution_backward_with_sizes(grad: Value, x: Value, weight: Value, bias_sizes: Any, *settings: Any) -> Any:
    return convolution_backward(grad, x, weight, *settings)


def _register(rank: int) -> None:
    @lowers(f"conv{rank}d", **_TRAITS)
    def plain(
        x: Value, weight: Value, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
    ) -> Value:
        require_rank(f"conv{rank}d", rank, x, weight)
        return _plain(x, weight, bias, stride, padding, dilation, groups)

    @lowers(f"conv_transpose{rank}d", **_TRAITS)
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
        require_rank(f"conv_transpose{rank}d", rank, x, weight)
        return convolution(x, weight, bias, stride, padding, dilation, True, output_padding, groups)


for _rank in (1, 2, 3):
    _register(_rank)
