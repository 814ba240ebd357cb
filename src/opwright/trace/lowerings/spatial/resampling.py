"""Interpolation, one dimension at a time."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.dtypes import FLOAT32, INT64, DType
from opwright.ir.expressions import Expr, IndexValue
from opwright.ir.index import ONE, ZERO, Index, IndexLike, Shape, index
from opwright.ir.primitives import cast, eq, select
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.indexing.gathers import select_along
from opwright.trace.lowerings.pullbacks import gradient_of, zeros
from opwright.trace.lowerings.reductions.aggregates import sum_over
from opwright.trace.lowerings.shapes.rearrangements import repeat_interleave
from opwright.trace.lowerings.shapes.views import reshape
from opwright.trace.table import lowers
from opwright.trace.value import Value, elementwise, scalar

Resize = Callable[[Value, int, Index, float | None], Value]  # a tensor, a dimension, its new size and any scale factor


def _resampled(x: Value, size: Sequence[IndexLike], factors: Sequence[Any], resize: Resize) -> Value:
    context, rank = x.context, len(factors)
    if x.ndim != rank + 2 or len(size) != rank:
        raise RuntimeError(f"expected a {rank + 2}D input and {rank} sizes, but got {x.ndim}D and {len(size)}")
    for dim, count, factor in zip(range(2, x.ndim), map(context.extent, size), factors, strict=True):
        if x.shape[dim] is ZERO or not context.at_least(count, 1):
            raise RuntimeError("Input and output sizes should be greater than 0")
        x = resize(x, dim, count, context.static(factor) or None)
    return x


def _scaled(context: TraceContext, extent: Index, factor: float) -> Index:
    above, below = factor.as_integer_ratio()
    return extent * above // below if below <= 1024 else index(math.floor(context.fix(extent) * factor))


def _step(x: Value, dim: int, count: Index, factor: float | None, dtype: DType) -> Expr:
    """How far one element of the result moves in the input."""
    return scalar(x.shape[dim], dtype) / scalar(count, dtype) if factor is None else scalar(1 / factor, dtype)


def _at(x: Value, dim: int, count: Index, position: Callable[[Index], Expr]) -> Value:
    last = IndexValue.build(x.shape[dim] - 1)
    return select_along(x, dim, x.new([count], lambda i: p.minimum(cast(position(i[0]), INT64), last), INT64))


def _nearest(offset: float) -> Resize:
    def resize(x: Value, dim: int, count: Index, factor: float | None) -> Value:
        times, rest = count.divided(x.shape[dim])
        # A step that was rounded down falls short of some whole positions, as 41 times 1 / 41 does.
        copies = times.constant if rest is ZERO and factor in (None, times.constant) else None
        if copies and (offset or float(np.float32(1 / copies)) >= 1 / copies):
            return repeat_interleave(x, times, dim)
        step = _step(x, dim, count, factor, FLOAT32)  # PyTorch rounds so, whatever the dtype
        return _at(x, dim, count, lambda k: (scalar(k, FLOAT32) + offset) * step)

    return resize


def _linear(align_corners: bool) -> Resize:
    def resize(x: Value, dim: int, count: Index, factor: float | None) -> Value:
        dtype = x.dtype.compute
        if x.context.same(count, x.shape[dim]):
            return x

        def position(k: Index) -> Expr:
            step = _spacing(x, dim, count, factor, align_corners)
            return scalar(k, dtype) * step if align_corners else p.maximum((scalar(k, dtype) + 0.5) * step - 0.5, 0)

        low, high = _at(x, dim, count, position), _at(x, dim, count, lambda k: p.floor(position(k)) + 1)

        def element(i: Shape) -> Expr:
            weight = position(i[dim]) - p.floor(position(i[dim]))
            return low.at(i) * (1 - weight) + high.at(i) * weight

        return x.new(low.shape, element)

    return resize


def cubic(distance: Expr, slope: float) -> Expr:
    """Keys's kernel, at a distance that is not negative. `slope` is its slope at 1."""
    near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * slope
    return select(distance < 1, near, select(distance <= 2, far, 0))


def _lanczos(distance: Expr) -> Expr:
    angle = distance * math.pi
    return select(distance < 3, select(distance > 0, el.sin(angle) * el.sin(angle / 3) * 3 / (angle * angle), 1), 0)


def _for_small_images(x: Value, size: Sequence[IndexLike], factors: Sequence[Any]) -> list[Any]:
    """PyTorch's CPU kernel for them ignores a fractional factor that leaves a side as long, or twice as long."""
    context = x.context

    def is_ignored(extent: Index, count: IndexLike, factor: Any) -> bool:
        is_fractional = factor is not None and context.static(factor) % 1 != 0
        is_whole = is_fractional and (context.equal(count, extent) or context.equal(count, extent * 2))
        return is_whole and context.at_least(128, index(size[0]) + size[1])

    return [None if is_ignored(*side) else side[-1] for side in zip(x.shape[2:], size, factors, strict=False)]


def _spacing(x: Value, dim: int, count: Index, factor: float | None, align_corners: bool) -> Expr:
    dtype = x.dtype.compute
    if not align_corners:
        return _step(x, dim, count, factor, dtype)
    return scalar(0, dtype) if count is ONE else scalar(x.shape[dim] - 1, dtype) / scalar(count - 1, dtype)


def _filtered(x: Value, dim: int, places: Value, weights: Value) -> Value:
    """Both have a row for each result, and a column for each element that it reads."""
    last = IndexValue.build(x.shape[dim] - 1)
    taken = select_along(x, dim, places.map(lambda a: p.minimum(p.maximum(cast(a, INT64), 0), last), INT64))
    return sum_over(taken * reshape(weights, [*weights.shape, *[1] * (x.ndim - dim - 1)]), dim + 1)


def _bicubic(align_corners: bool) -> Resize:
    def resize(x: Value, dim: int, count: Index, factor: float | None) -> Value:
        step, half = _spacing(x, dim, count, factor, align_corners), 0 if align_corners else 0.5
        centres = x.new([count, index(4)], lambda i: (scalar(i[0], x.dtype) + half) * step - half)
        places = centres.new(centres.shape, lambda i: p.floor(centres.at(i)) + scalar(i[1] - 1, x.dtype))
        return _filtered(x, dim, places, (centres - places).map(lambda offset: cubic(abs(offset), -0.75)))

    return resize


def _antialiased(kernel: Callable[[Expr], Expr], radius: int, align_corners: bool) -> Resize:
    """When shrinking, the kernel is stretched to cover every element. Its weights are scaled to add up to 1."""

    def resize(x: Value, dim: int, count: Index, factor: float | None) -> Value:
        context, step = x.context, _spacing(x, dim, count, factor, align_corners)
        if context.same(count, x.shape[dim]):
            return x
        stretch, taps = p.maximum(step, 1), 2 * radius + 1
        while context.holds(stretch * (2 * radius) > taps - 1):
            taps += max(2, taps // 4)
        centres = x.new([count, index(taps)], lambda i: (scalar(i[0], x.dtype) + 0.5) * step)
        first = centres.map(lambda centre: p.maximum(p.trunc(centre - stretch * radius + 0.5), 0))
        places = first.new(first.shape, lambda i: first.at(i) + scalar(i[1], x.dtype))

        def weight(place: Expr, centre: Expr) -> Expr:
            return select(place < scalar(x.shape[dim], x.dtype), kernel(abs(place + 0.5 - centre) / stretch), 0)

        weights = elementwise(weight, places, centres)
        return _filtered(x, dim, places, weights / sum_over(weights, 1, True).map(lambda a: select(eq(a, 0), 1, a)))

    return resize


def _register(name: str, rank: int, method: Callable[..., Resize], kinds: str = "f") -> None:
    """`method` takes the settings between the size and the scales: `align_corners`, or nothing."""

    @lowers(f"{name}.default", kinds=kinds)
    def with_scales(x: Value, size: Sequence[IndexLike], *rest: Any) -> Value:
        factors = _for_small_images(x, size, rest) if name == "upsample_nearest2d" else rest[-rank:]
        return _resampled(x, size, factors, method(*rest[:-rank]))

    @lowers(name, kinds=kinds)
    def with_size_or_factors(x: Value, size: Any, *rest: Any) -> Value:
        *settings, factors = rest
        if factors is not None:
            size = [_scaled(x.context, n, x.context.static(f)) for n, f in zip(x.shape[2:], factors, strict=True)]
        return with_scales(x, size, *settings, *(factors or [None] * rank))

    @lowers(f"{name}_backward", kinds="f")
    def backward(grad: Value, size: Sequence[IndexLike], input_size: Sequence[IndexLike], *rest: Any) -> Value:
        x = zeros(grad, [*grad.shape[:2], *input_size[2:]])
        return gradient_of(with_scales, grad, x, size, *rest)


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"upsample_nearest{_rank}d", _rank, lambda: _nearest(0), "biuf")
    _register(f"_upsample_nearest_exact{_rank}d", _rank, lambda: _nearest(0.5), "biuf")
    _register(f"upsample_{_name}{_rank}d", _rank, _linear)
_register("upsample_bicubic2d", 2, _bicubic)
_register("_upsample_bilinear2d_aa", 2, partial(_antialiased, lambda distance: p.maximum(1 - distance, 0), 1))
_register("_upsample_bicubic2d_aa", 2, partial(_antialiased, lambda distance: cubic(distance, -0.5), 2))
_register("_upsample_lanczos2d_aa", 2, partial(_antialiased, _lanczos, 3))
