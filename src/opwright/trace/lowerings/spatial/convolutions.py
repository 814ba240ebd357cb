"""Convolution, its transpose and their backward."""

from collections.abc import Sequence
from typing import Any

from opwright.ir.convolutions import Convolution, Side, Window
from opwright.ir.index import ONE, ZERO, Index, IndexLike, Shape, index, product
from opwright.ir.kernel.buckets import TINY
from opwright.trace.lowerings.pullbacks import only
from opwright.trace.lowerings.reductions.aggregates import sum_over
from opwright.trace.lowerings.shapes import views
from opwright.trace.lowerings.spatial.windows import border_widths, per_dimension, require_rank, windows, with_border
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Value

_TRAITS = {"autocast": Autocast.LOW, "kinds": "iuf"}


def _window(weight: Value, stride: Any, padding: Sequence[Index], dilation: Any, groups: IndexLike) -> Window:
    context, rank = weight.context, weight.ndim - 2
    if not context.at_least(groups, 1):
        raise RuntimeError("non-positive groups is not supported")
    if not context.equal(weight.shape[0] % groups, 0):
        raise RuntimeError(f"a weight of size {context.hints(weight.shape)} does not fit groups={context.hint(groups)}")
    taps, steps, gaps = weight.shape[2:], per_dimension(stride, rank), per_dimension(dilation, rank)
    if not all(context.at_least(value, 1) for value in (*taps, *steps, *gaps)):
        raise RuntimeError("the kernel size, the stride and the dilation of a convolution must be positive")
    settings = [tuple(taps), tuple(steps), tuple(gaps)]
    if any(step is not ONE for step in steps):
        settings = [tuple(index(context.fix(value)) for value in values) for values in settings]
    count, filters = context.extent(groups), context.extent(context.floor_div(weight.shape[0], groups))
    return Window(settings[0], settings[1], tuple(padding), settings[2], count, weight.shape[1], filters)


def _convolution(side: Side, first: Value, second: Value, window: Window, shape: Sequence[Index]) -> Value:
    """An empty one, one of integers, or one so short that it is written out, is expanded at once."""
    if first.dtype is not second.dtype:
        raise RuntimeError(f"expected operands of one dtype, but got {[first.dtype, second.dtype]}")
    context, operands = first.context, (first.definition, second.definition)
    whole = Convolution(side, operands, window, context.shape(shape))
    is_plain = not first.dtype.is_float or any(part.numel is ZERO for part in whole.sides)
    is_short = side is Side.RESPONSE and context.at_least(TINY, window.channels * product(window.taps))
    return Value(context, whole.expansion if is_plain or is_short else whole, first.dtype)


def _require_channels(x: Value, count: Index, weight: Value, groups: IndexLike) -> None:
    context = x.context
    if not context.same(x.shape[1], count):
        raise RuntimeError(
            f"Given groups={context.hint(groups)} and a weight of size {context.hints(weight.shape)}, "
            f"the input cannot have {context.hint(x.shape[1])} channels"
        )


def _positions(image: Value, window: Window) -> Shape:
    """How many windows fit along each dimension."""
    padded = with_border(image, window.padding, window.padding)
    return windows(padded, window.taps, window.stride, window.dilation).shape[2 : image.ndim]


def _biased(result: Value, bias: Value | None, rank: int) -> Value:
    if bias is None:
        return result
    if bias.dtype is not result.dtype or not bias.context.same_shape(bias.shape, [result.shape[-rank - 1]]):
        raise RuntimeError("the bias must have the input's dtype, and one element for each output channel")
    return result + views.reshape(bias, [bias.numel] + [1] * rank)


def _plain(x: Value, weight: Value, stride: Any, padding: Any, dilation: Any, groups: Any) -> Value:
    rank = weight.ndim - 2
    if isinstance(padding, str) and padding not in ("same", "valid"):
        raise RuntimeError(f"Invalid padding string: {padding!r}")
    if padding == "same":
        if any(step is not ONE for step in per_dimension(stride, rank)):
            raise RuntimeError("padding='same' is not supported for strided convolutions")
        spans = zip(per_dimension(dilation, rank), weight.shape[2:], strict=True)
        totals = [x.context.fix(gap * (n - 1)) for gap, n in spans]
        x, padding = with_border(x, [0] * rank, [total % 2 for total in totals]), [total // 2 for total in totals]
    window = _window(weight, stride, border_widths(x, 0 if padding == "valid" else padding, rank), dilation, groups)
    _require_channels(x, weight.shape[1] * groups, weight, groups)
    return _convolution(Side.RESPONSE, x, weight, window, [x.shape[0], weight.shape[0], *_positions(x, window)])


def _transposed(x: Value, weight: Value, stride: Any, padding: Any, extra: Any, dilation: Any, groups: Any) -> Value:
    rank = weight.ndim - 2
    window = _window(weight, stride, border_widths(x, padding, rank), dilation, groups)
    _require_channels(x, weight.shape[0], weight, groups)
    settings = zip(x.shape[2:], *window.fields[:4], per_dimension(extra, rank), strict=True)
    size = [(n - 1) * step + gap * (taps - 1) + 1 - width * 2 + more for n, taps, step, width, gap, more in settings]
    if not all(x.context.at_least(extent, 1) for extent in size):
        raise RuntimeError("the size of a transposed convolution's result must be positive")
    return _convolution(Side.IMAGE, weight, x, window, [x.shape[0], weight.shape[1] * groups, *size])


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
    batch = x if x.ndim == weight.ndim else views.unsqueeze(x, 0)
    if transposed:
        result = _transposed(batch, weight, stride, padding, output_padding, dilation, groups)
    else:
        result = _plain(batch, weight, stride, padding, dilation, groups)
    return _biased(result if batch is x else result.view(result.shape[1:], lambda i: (0, *i)), bias, rank)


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
    context = x.context
    if not x.ndim == grad.ndim == weight.ndim:
        raise RuntimeError("convolution_backward needs a gradient, an input and a weight of one number of dimensions")
    window = _window(weight, stride, border_widths(x, padding, rank), dilation, groups)
    _require_channels(image, weight.shape[1] * groups, weight, groups)
    compare = context.at_least if transposed else context.same  # output padding may leave room for more windows
    expected = [image.shape[0], weight.shape[0], *_positions(image, window)]
    if not all(context.same(*pair) or compare(*pair) for pair in zip(expected, responses.shape, strict=True)):
        raise RuntimeError(f"a gradient of shape {context.hints(grad.shape)} does not fit this convolution")
    for_weight = _convolution(Side.WEIGHT, image, responses, window, weight.shape)
    side, operands = (Side.RESPONSE, (grad, weight)) if transposed else (Side.IMAGE, (weight, grad))
    for_input = _convolution(side, *operands, window, x.shape) if mask[0] else None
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
        return convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)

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
