"""Copies that only move or repeat elements."""

from collections.abc import Sequence
from typing import Any

from opwright.ir.index import ZERO, Index, IndexLike, index
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.elementwise.casts import contiguous
from opwright.trace.lowerings.shapes.joins import cat
from opwright.trace.lowerings.shapes.slices import slice_of
from opwright.trace.lowerings.shapes.views import (
    at_least,
    expand,
    flatten,
    movedim,
    reshape,
    transpose,
    unflatten,
    unsqueeze,
)
from opwright.trace.table import lowers
from opwright.trace.value import Value, listed, normalise_dim, replaced


@lowers("flip")
def flip(x: Value, *order: Any, dims: Any = None) -> Value:
    flipped = [normalise_dim(dim, x.ndim) for dim in listed(order if dims is None else [dims])]
    if len(set(flipped)) < len(flipped):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {flipped}")
    return x.view(x.shape, lambda i: [n - 1 - i[dim] if dim in flipped else i[dim] for dim, n in enumerate(x.shape)])


def _flip_of_rank(x: Value, rank: int) -> Value:
    if x.ndim < rank:
        raise RuntimeError(f"Input must be >= {rank}-d.")
    return flip(x, rank - 1)


lowers("flipud")(lambda x: _flip_of_rank(x, 1))
lowers("fliplr")(lambda x: _flip_of_rank(x, 2))


@lowers("rot90")
def rot90(x: Value, k: IndexLike = 1, dims: Sequence[int] = (0, 1)) -> Value:
    if len(dims) != 2 or not all(-x.ndim <= dim < x.ndim for dim in dims) or (dims[0] - dims[1]) % x.ndim == 0:
        raise RuntimeError(f"rot90 needs two different dimensions of the {x.ndim}-D tensor, but got {list(dims)}")
    turns = x.context.fix(k) % 4
    flipped = flip(x, [[], [dims[1]], dims, [dims[0]]][turns])
    return transpose(flipped, *dims) if turns % 2 else flipped


@lowers("roll")
def roll(x: Value, shifts: Any, dims: Any = ()) -> Value:
    context, shifts, dims = x.context, listed([shifts]), listed([() if dims is None else dims])
    if not dims and len(shifts) == 1:
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    if not shifts or len(shifts) != len(dims):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {len(shifts)}, dims: {len(dims)}")
    if not x.ndim:
        raise IndexError("a 0-d tensor has no dimension to roll")
    for shift, dim in zip(shifts, dims, strict=True):
        extent = x.shape[normalise_dim(dim, x.ndim)]
        if x.numel is not ZERO:
            shift = index(shift) - extent * context.fix(index(shift) // extent)
            x = cat([slice_of(x, dim, extent - shift), slice_of(x, dim, 0, extent - shift)], dim)
    return x


@lowers("repeat")
def repeat(x: Value, *counts: Any, repeats: Any = None) -> Value:
    repeats = listed(counts) if repeats is None else list(repeats)
    if len(repeats) < x.ndim:
        raise RuntimeError("Number of dimensions of repeat dims can not be smaller than number of dimensions of tensor")
    x = at_least(x, len(repeats))
    for dim, count in enumerate(repeats):
        x = _repeated(x, dim, dim, count)
    return x


@lowers("tile")
def tile(x: Value, *counts: Any, dims: Any = None) -> Value:
    repeats = listed(counts) if dims is None else list(dims)
    return repeat(x, [1] * (x.ndim - len(repeats)) + repeats)


@lowers("repeat_interleave")
def repeat_interleave(x: Value, repeats: Any = None, dim: int | None = None, *, output_size: Any = None) -> Value:
    if not isinstance(repeats, int | Index):
        raise Unsupported("the shape of repeat_interleave depends on data. Give the repeats as one int.")
    x, dim = (flatten(x), 0) if dim is None else (at_least(x, 1), normalise_dim(dim, x.ndim))
    return _repeated(x, dim, dim + 1, repeats)


def _repeated(x: Value, dim: int, new_dim: int, count: IndexLike) -> Value:
    spread = unsqueeze(x, new_dim)
    return reshape(expand(spread, replaced(spread.shape, new_dim, count)), replaced(x.shape, dim, x.shape[dim] * count))


def _require_blocks(name: str, x: Value, factor: IndexLike, dims: Sequence[int], block: Index) -> None:
    context = x.context
    if x.ndim < 3 or not context.at_least(factor, 1) or not all(context.equal(x.shape[d] % block, 0) for d in dims):
        raise RuntimeError(
            f"{name} needs 3 or more dimensions, of which {list(dims)} are divisible by {context.hint(block)}, "
            f"but got a shape of {context.hints(x.shape)}"
        )


@lowers("pixel_shuffle")
def pixel_shuffle(x: Value, upscale_factor: IndexLike) -> Value:
    r = index(upscale_factor)
    _require_blocks("pixel_shuffle", x, r, [-3], r * r)
    blocks = movedim(unflatten(x, -3, [-1, r, r]), (-4, -3), (-3, -1))  # (c, r, r, h, w) becomes (c, h, r, w, r)
    return contiguous(flatten(flatten(blocks, -2), -3, -2))


@lowers("pixel_unshuffle")
def pixel_unshuffle(x: Value, downscale_factor: IndexLike) -> Value:
    r = index(downscale_factor)
    _require_blocks("pixel_unshuffle", x, r, [-2, -1], r)
    blocks = movedim(unflatten(unflatten(x, -2, [-1, r]), -1, [-1, r]), (-3, -1), (-4, -3))
    return contiguous(flatten(blocks, -5, -3))


@lowers("channel_shuffle native_channel_shuffle")
def channel_shuffle(x: Value, groups: IndexLike) -> Value:
    _require_blocks("channel_shuffle", x, groups, [1], index(groups))
    return flatten(transpose(unflatten(x, 1, [groups, -1]), 1, 2), 1, 2)
