"""Nearest and linear interpolation, one dimension at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opwright.ir import primitives as p
from opwright.ir.dtypes import FLOAT32, INT64, DType
from opwright.ir.expressions import Expr, IndexValue
from opwright.ir.index import ZERO, Index, IndexLike, Shape, index
from opwright.ir.primitives import cast
from opwright.trace.context import Context
from opwright.trace.lowerings.gathers import select_along
from opwright.trace.lowerings.pullbacks import gradient_of, zeros
from opwright.trace.lowerings.rearrangements import repeat_interleave
from opwright.trace.table import lowers
from opwright.trace.value import Value, scalar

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


def _scaled(context: Context, extent: Index, factor: float) -> Index:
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
        if rest is ZERO and times.constant and factor in (None, times.constant):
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
            if not align_corners:
                return p.maximum((scalar(k, dtype) + 0.5) * _step(x, dim, count, factor, dtype) - 0.5, 0)
            return scalar(k, dtype) * (scalar(x.shape[dim] - 1, dtype) / p.maximum(scalar(count - 1, dtype), 1))

        low, high = _at(x, dim, count, position), _at(x, dim, count, lambda k: p.floor(position(k)) + 1)

        def element(i: Shape) -> Expr:
            weight = position(i[dim]) - p.floor(position(i[dim]))
            return low.at(i) * (1 - weight) + high.at(i) * weight

        return x.new(low.shape, element)

    return resize


def _register(name: str, rank: int, method: Callable[..., Resize], kinds: str = "f") -> None:
    """`method` takes the settings between the size and the scales: `align_corners`, or nothing."""

    @lowers(f"{name}.default", kinds=kinds)
    def with_scales(x: Value, size: Sequence[IndexLike], *rest: Any) -> Value:
        return _resampled(x, size, rest[-rank:], method(*rest[:-rank]))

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
