"""Sliding windows."""

from collections.abc import Sequence
from typing import Any

from opwright.ir.index import Index, IndexLike, Shape, index
from opwright.ir.reductions import SUM
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.indexing.scatters import combined
from opwright.trace.lowerings.shapes import views
from opwright.trace.lowerings.shapes.padding import constant_pad
from opwright.trace.table import lowers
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


def require_rank(name: str, rank: int, x: Value, weight: Value | None = None) -> None:
    if x.ndim - rank not in (1, 2) or (weight is not None and weight.ndim != rank + 2):
        raise RuntimeError(f"{name}: expected a {rank + 1}D or {rank + 2}D input, and any weight {rank + 2}D")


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
