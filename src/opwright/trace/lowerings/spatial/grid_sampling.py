"""Sampling an image at points that are read from a grid."""

from collections.abc import Sequence
from typing import Any

from opwright.ir import primitives as p
from opwright.ir.definitions import define_reduction
from opwright.ir.dtypes import INT32, INT64
from opwright.ir.expressions import TRUE, Expr, Lookup
from opwright.ir.index import ZERO, Index, Shape, index
from opwright.ir.primitives import cast, select, where
from opwright.ir.reductions import SUM
from opwright.trace.lowerings.pullbacks import pull_back
from opwright.trace.lowerings.spatial.resampling import cubic
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Value, scalar

_LINEAR, _NEAREST, _CUBIC = range(3)  # ATen's numbers
_ZEROS, _BORDER, _REFLECTION = range(3)
_TAPS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}


def _brought_inside(position: Expr, extent: Expr, padding: int, align_corners: bool) -> Expr:
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        start, span = (0.0, p.maximum(extent - 1, 1)) if align_corners else (-0.5, extent)
        distance = abs(position - start)
        within_period = distance - p.floor(distance / (span * 2)) * (span * 2)
        position = where(within_period < span, within_period, span * 2 - within_period) + start
    return where(position > 0, where(position < extent - 1, position, extent - 1), 0)


def _tap(coordinate: Expr, extent: Expr, tap: Expr, mode: int, padding: int, align_corners: bool) -> tuple[Expr, Expr]:
    """The position, as a float, and the weight of one of the elements around a coordinate between -1 and 1."""
    position = (coordinate + 1) * ((extent - 1) / 2) if align_corners else (coordinate + 1) * (extent / 2) - 0.5
    if mode == _CUBIC:
        place = p.floor(position) + tap - 1
        share = position - p.floor(position)
        weight = cubic(select(tap < 2, share + (1 - tap), (tap - 1) - share), -0.75)
        return _brought_inside(place, extent, padding, align_corners), weight
    position = _brought_inside(position, extent, padding, align_corners)
    if mode == _NEAREST:
        return p.round_even(position), scalar(1, position.dtype)
    share = position - p.floor(position)
    return p.floor(position) + tap, select(tap < 1, 1 - share, share)


@lowers("grid_sampler grid_sampler_2d grid_sampler_3d", autocast=Autocast.FLOAT32, kinds="f")
def grid_sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    context, rank = x.context, x.ndim - 2
    fits = rank in (2, 3) and grid.ndim == x.ndim and ZERO not in x.shape[2:]
    if not fits or not context.same_shape([grid.shape[0], grid.shape[-1]], [x.shape[0], rank]):
        shapes = f"{context.hints(x.shape)} and {context.hints(grid.shape)}"
        raise RuntimeError(f"grid_sample needs (N, C, H, W) and (N, H', W', 2), or the same in 3-D, but got {shapes}")
    if grid.dtype is not x.dtype or (mode == _CUBIC and rank == 3):
        raise RuntimeError("grid_sample needs an input and a grid of one dtype, and is bicubic only in 2-D")

    whole = INT32 if all(context.at_least(2**30, size) for size in x.shape[2:]) else INT64  # vectors convert to it

    def term(i: Shape, taps: Shape) -> Expr:
        inside, weight = TRUE, scalar(1, x.dtype)
        places: list[Index] = []
        for n, size in enumerate(x.shape[2:]):
            coordinate, extent = grid.at([i[0], *i[2:], rank - 1 - n]), scalar(size, x.dtype)
            place, share = _tap(coordinate, extent, scalar(taps[n], x.dtype), mode, padding, align_corners)
            is_inside = (place >= 0) & (place < extent)
            places.append(Lookup.build(cast(cast(select(is_inside, place, 0), whole), INT64)))
            inside, weight = inside & is_inside, weight * share
        return where(inside, x.at([*i[:2], *places]) * weight, 0)

    shape = (*x.shape[:2], *grid.shape[1:-1])
    return Value(context, define_reduction(SUM, shape, (index(_TAPS[mode]),) * rank, term), x.dtype)


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward", kinds="f")
def grid_sampler_backward(
    grad: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool, mask: Sequence[bool]
) -> tuple[Any, ...]:
    for_input, for_grid = pull_back(grid_sampler, grad, [x, grid, mode, padding, align_corners], [0, 1])
    return for_input if mask[0] else None, for_grid
