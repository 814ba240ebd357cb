"""Operators that lay pieces of tensors side by side."""

from collections.abc import Sequence
from typing import Any

from opwright.ir.dtypes import BOOL
from opwright.ir.expressions import TRUE, Expr, NotNegative
from opwright.ir.index import ONE, ZERO, Index, IndexLike, Shape, index, total
from opwright.ir.primitives import row_major, select
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.casts import convert
from opwright.trace.lowerings.views import expand, flatten, reshape, slice_of, strided_range, unsqueeze
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, elementwise, listed, normalise_dim, promote, replaced, scalar


@lowers("cat concat concatenate")
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    context = tensors[0].context
    if any(not tensor.ndim for tensor in tensors):
        raise RuntimeError("a zero-dimensional tensor cannot be concatenated")
    dtype = promote(context, tensors)
    parts = [convert(tensor, dtype) for tensor in tensors if tensor.shape != (ZERO,)] or [convert(tensors[0], dtype)]
    dim = normalise_dim(dim, parts[0].ndim)
    for part in parts:
        if part.ndim != parts[0].ndim or not context.same_shape(
            replaced(part.shape, dim), replaced(parts[0].shape, dim)
        ):
            shapes = [context.hints(part.shape) for part in parts]
            raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}, but they are {shapes}")
    shape = replaced(parts[0].shape, dim, total(part.shape[dim] for part in parts))
    filled = [part for part in parts if part.shape[dim] is not ZERO] or parts[:1]
    return parts[0].new(shape, lambda i: row_major(_joined(filled, dim, i, TRUE)))


def _joined(parts: Sequence[Value], dim: int, i: Shape, mask: Expr) -> Expr:
    if len(parts) == 1:
        return parts[0].at(i, mask)
    half = len(parts) // 2
    position = i[dim] - total(part.shape[dim] for part in parts[:half])
    is_later = NotNegative.build(position)
    later = _joined(parts[half:], dim, replaced(i, dim, position), mask & is_later)
    return select(is_later, later, _joined(parts[:half], dim, i, mask & ~is_later))


@lowers("stack")
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    context = tensors[0].context
    if not all(context.same_shape(tensor.shape, tensors[0].shape) for tensor in tensors):
        raise RuntimeError(
            f"stack expects each tensor to be equal size, but got {[context.hints(t.shape) for t in tensors]}"
        )
    return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


def _at_least(x: Value, ndim: int) -> Value:
    return reshape(x, [1] * (ndim - x.ndim) + list(x.shape))


lowers("vstack row_stack")(lambda tensors: cat([_at_least(tensor, 2) for tensor in tensors]))
lowers("hstack")(lambda tensors: cat([_at_least(tensor, 1) for tensor in tensors], int(tensors[0].ndim > 1)))
lowers("column_stack")(lambda tensors: cat([t if t.ndim > 1 else reshape(t, [t.numel, 1]) for t in tensors], 1))


@lowers("flip")
def flip(x: Value, *order: Any, dims: Any = None) -> Value:
    flipped = [normalise_dim(dim, x.ndim) for dim in listed(order if dims is None else [dims])]
    if len(set(flipped)) < len(flipped):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {flipped}")
    return x.view(x.shape, lambda i: [n - 1 - i[dim] if dim in flipped else i[dim] for dim, n in enumerate(x.shape)])


lowers("flipud")(lambda x: flip(x, 0))
lowers("fliplr")(lambda x: flip(x, 1))


@lowers("roll")
def roll(x: Value, shifts: Any, dims: Any = ()) -> Value:
    context, shifts, dims = x.context, listed([shifts]), listed([() if dims is None else dims])
    if not dims and len(shifts) == 1:
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    if len(shifts) != len(dims):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {len(shifts)}, dims: {len(dims)}")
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
    x = _at_least(x, len(repeats))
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
    x, dim = (flatten(x), 0) if dim is None else (x, normalise_dim(dim, x.ndim))
    return _repeated(x, dim, dim + 1, repeats)


def _repeated(x: Value, dim: int, new_dim: int, count: IndexLike) -> Value:
    spread = unsqueeze(x, new_dim)
    return reshape(expand(spread, replaced(spread.shape, new_dim, count)), replaced(x.shape, dim, x.shape[dim] * count))


@lowers("pad")
def pad(x: Value, pad: Sequence[IndexLike], mode: str = "constant", value: Number | None = None) -> Value:
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise RuntimeError(f"Padding length must be even and at most twice the {x.ndim} dimensions, but is {len(pad)}")
    if mode == "constant":
        return constant_pad(x, pad, 0 if value is None else value)
    if mode not in ("reflect", "replicate", "circular") or x.ndim - len(pad) // 2 not in (1, 2):
        raise NotImplementedError(f"padding mode {mode!r} with {len(pad)} widths is not defined for a {x.ndim}-D input")
    for n in range(len(pad) // 2):
        x = _pad_from_itself(x, x.ndim - 1 - n, index(pad[2 * n]), index(pad[2 * n + 1]), mode)
    return x


@lowers("constant_pad_nd")
def constant_pad(x: Value, pad: Sequence[IndexLike], value: Number = 0) -> Value:
    before = {x.ndim - 1 - n: index(width) for n, width in enumerate(pad[0::2])}
    after = {x.ndim - 1 - n: index(width) for n, width in enumerate(pad[1::2])}
    shape = x.context.shape(n + before.get(dim, 0) + after.get(dim, 0) for dim, n in enumerate(x.shape))

    def element(i: Shape) -> Expr:
        place = [position - before.get(dim, 0) for dim, position in enumerate(i)]
        inside: Expr = TRUE
        for dim in before:
            inside = inside & NotNegative.build(place[dim]) & NotNegative.build(x.shape[dim] - 1 - place[dim])
        return select(inside, x.at(place, inside), scalar(value, x.dtype))

    return x.new(shape, element)


def _pad_from_itself(x: Value, dim: int, before: Index, after: Index, mode: str) -> Value:
    context, extent = x.context, x.shape[dim]
    grown = [width if context.at_least(width, 0) else ZERO for width in (before, after)]
    if mode != "replicate" and not all(context.at_least(extent - int(mode == "reflect"), width) for width in grown):
        raise RuntimeError(f"{mode} padding of {context.hints(grown)} is too wide for size {context.hint(extent)}")
    if mode == "circular":
        x = strided_range(x, dim, grown[0] - before, extent + before - grown[0] + after - grown[1])
        (before, after), extent = grown, x.shape[dim]
        edges = [strided_range(x, dim, extent - before, before), strided_range(x, dim, 0, after)]
    else:
        step = -1 if mode == "reflect" else 0
        starts = (grown[0], extent - 2) if mode == "reflect" else (ZERO, extent - ONE)
        edges = [strided_range(x, dim, start, width, step) for start, width in zip(starts, grown, strict=True)]
    return strided_range(cat([edges[0], x, edges[1]], dim), dim, grown[0] - before, extent + before + after)


@lowers("diff")
def diff(x: Value, n: int = 1, dim: int = -1, prepend: Value | None = None, append: Value | None = None) -> Value:
    x = cat([part for part in (prepend, x, append) if part is not None], dim) if n else x
    for _ in range(n):
        x = elementwise(lambda a, b: a ^ b if a.dtype is BOOL else a - b, slice_of(x, dim, 1), slice_of(x, dim, 0, -1))
    return x


def _triangle(x: Value, sign: int, diagonal: IndexLike) -> Value:
    if x.ndim < 2:
        raise RuntimeError("tril and triu: the input must have at least 2 dimensions")
    return x.new(x.shape, lambda i: select(NotNegative.build((i[-1] - i[-2] - diagonal) * sign), x.at(i), 0))


triu = lowers("triu")(lambda x, diagonal=0: _triangle(x, 1, diagonal))
tril = lowers("tril")(lambda x, diagonal=0: _triangle(x, -1, diagonal))
