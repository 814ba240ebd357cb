"""Views: each only substitutes indices."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from opwright.ir import index as ix
from opwright.ir.index import ONE, ZERO, Index, IndexLike, Shape, ceil_div, index, product
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.casts import reinterpret
from opwright.trace.table import Aliasing, lowers
from opwright.trace.value import (
    Dims,
    Value,
    broadcast_shape,
    from_torch,
    listed,
    normalise_dim,
    normalise_dims,
    replaced,
)

VIEW, MAYBE = {"aliasing": Aliasing.VIEW}, {"aliasing": Aliasing.MAYBE}


@lowers("reshape", **MAYBE)
def reshape(x: Value, *sizes: Any, shape: Any = None) -> Value:
    context = x.context
    wanted = [index(size) for size in (listed(sizes) if shape is None else shape)]
    hints, total = context.hints(wanted), context.hint(x.numel)
    known = prod(hint for hint in hints if hint != -1)
    fits = (known and total % known == 0) if -1 in hints else known == total
    if hints.count(-1) > 1 or min(hints, default=0) < -1 or not fits:
        raise RuntimeError(f"shape '{hints}' is invalid for input of size {total}")
    inferred = hints.index(-1) if -1 in hints else None
    if inferred is not None:
        hints[inferred] = total // known
    if total == 0:
        return x.view(context.shape(0 if dim == inferred else size for dim, size in enumerate(wanted)), _nowhere(x))

    # Runs of dimensions with equal products are reshaped on their own, which keeps their indices apart.
    groups = _matching_runs(context.hints(x.shape), hints)
    for old, new in groups:
        if inferred is not None and inferred in new:
            others = product(wanted[dim] for dim in new if dim != inferred)
            wanted[inferred] = context.floor_div(product(x.shape[dim] for dim in old), others, inferred == new[0])
        context.same(product(x.shape[dim] for dim in old), product(wanted[dim] for dim in new))
    result, before = context.shape(wanted), x.shape
    result = tuple(map(context.canonical, result))

    def place(i: Shape) -> list[Index]:
        positions = [ix.flatten([i[dim] for dim in new], [result[dim] for dim in new]) for _, new in groups]
        pairs = zip(positions, groups, strict=True)
        return [part for position, (old, _) in pairs for part in ix.unflatten(position, tuple(before[d] for d in old))]

    return x.view(result, place)


def _nowhere(x: Value) -> Any:
    return lambda _: [ZERO] * x.ndim


def _matching_runs(old: list[int], new: list[int]) -> list[tuple[range, range]]:
    runs, a, b = [], 0, 0
    while a < len(old) or b < len(new):
        end_a, end_b = a + (a < len(old)), b + (b < len(new))
        if old[a:end_a] == [1] or new[b:end_b] == [1]:
            end_a, end_b = a + (old[a:end_a] == [1]), b + (new[b:end_b] == [1])
        while (left := prod(old[a:end_a])) != (right := prod(new[b:end_b])):
            end_a, end_b = end_a + (left < right), end_b + (right < left)
        runs.append((range(a, end_a), range(b, end_b)))
        a, b = end_a, end_b
    return runs


@lowers("view", **VIEW)
def view(x: Value, *sizes: Any, size: Any = None, dtype: Any = None) -> Value:
    dtype = sizes[0] if sizes and isinstance(sizes[0], torch.dtype) else dtype
    if dtype is None:
        return reshape(x, *sizes, shape=size)
    if from_torch(dtype).size != x.dtype.size or (torch.bool in (dtype, getattr(torch, x.dtype.name))):
        raise Unsupported(f"cannot view {x.dtype} as {dtype}. Use a numeric type of the same width, and shifts.")
    return reinterpret(x, from_torch(dtype))


lowers("view_as", **VIEW)(lambda x, other: reshape(x, other.shape))
lowers("reshape_as", **MAYBE)(lambda x, other: reshape(x, other.shape))
lowers("ravel", **MAYBE)(lambda x: reshape(x, [x.numel]))


@lowers("flatten", **MAYBE)
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, stop = normalise_dim(start_dim, x.ndim), normalise_dim(end_dim, x.ndim) + 1
    if start >= stop:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    return reshape(x, [*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]])


@lowers("unflatten", **VIEW)
def unflatten(x: Value, dim: int, sizes: Sequence[IndexLike]) -> Value:
    dim = normalise_dim(dim, x.ndim)
    known = product(index(size) for size in sizes if size != -1)
    if x.numel is ZERO and known is not ZERO:
        sizes = [x.context.floor_div(x.shape[dim], known) if size == -1 else size for size in sizes]
    return reshape(x, replaced(x.shape, dim, *sizes))


@lowers("permute", **VIEW)
def permute(x: Value, *order: Any, dims: Any = None) -> Value:
    dims = [normalise_dim(dim, x.ndim) for dim in (listed(order) if dims is None else dims)]
    if sorted(dims) != list(range(x.ndim)):
        raise RuntimeError(f"permute(): {dims} is not an ordering of the {x.ndim} dimensions of the tensor")
    return x.view([x.shape[dim] for dim in dims], lambda i: [i[dims.index(dim)] for dim in range(x.ndim)])


@lowers("transpose swapaxes swapdims", **VIEW)
def transpose(x: Value, dim0: int, dim1: int) -> Value:
    a, b = normalise_dim(dim0, x.ndim), normalise_dim(dim1, x.ndim)
    return permute(x, [b if dim == a else a if dim == b else dim for dim in range(x.ndim)])


@lowers("t", **VIEW)
def t(x: Value) -> Value:
    if x.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {x.ndim}D")
    return transpose(x, 0, -1)


lowers("T H", **VIEW)(lambda x: permute(x, list(reversed(range(x.ndim)))))
lowers("mT mH adjoint", **VIEW)(lambda x: transpose(x, -2, -1))


@lowers("movedim moveaxis", **VIEW)
def movedim(x: Value, source: Any, destination: Any) -> Value:
    sources, targets = ([normalise_dim(dim, x.ndim) for dim in listed([dims])] for dims in (source, destination))
    if len(sources) != len(targets):
        raise RuntimeError("movedim: source and destination must have the same number of dims")
    moved, rest = dict(zip(targets, sources, strict=True)), (dim for dim in range(x.ndim) if dim not in sources)
    return permute(x, [moved[dim] if dim in moved else next(rest, 0) for dim in range(x.ndim)])


@lowers("unsqueeze", **VIEW)
def unsqueeze(x: Value, dim: int) -> Value:
    dim = normalise_dim(dim, x.ndim + 1)
    return x.view((*x.shape[:dim], ONE, *x.shape[dim:]), lambda i: replaced(i, dim))


@lowers("squeeze", **VIEW)
def squeeze(x: Value, *dims: Any, dim: Dims = None) -> Value:
    chosen = normalise_dims(listed(dims) if dims else dim, x.ndim)
    kept = [d for d in range(x.ndim) if d not in chosen or x.shape[d] is not ONE]
    return x.view([x.shape[d] for d in kept], lambda i: [i[kept.index(d)] if d in kept else 0 for d in range(x.ndim)])


@lowers("expand broadcast_to", **VIEW)
def expand(x: Value, *sizes: Any, size: Any = None) -> Value:
    context, wanted = x.context, listed(sizes) if size is None else list(size)
    new = len(wanted) - x.ndim
    shape = [x.shape[dim - new] if size == -1 and dim >= new >= 0 else size for dim, size in enumerate(wanted)]
    if new < 0 or not all(own is ONE or context.same(own, s) for own, s in zip(x.shape, shape[new:], strict=True)):
        raise RuntimeError(f"a tensor of shape {context.hints(x.shape)} cannot be expanded to {context.hints(wanted)}")
    before = x.shape
    return x.view(context.shape(shape), lambda i: [0 if n is ONE else k for k, n in zip(i[new:], before, strict=True)])


lowers("expand_as", **VIEW)(lambda x, other: expand(x, other.shape))


@lowers("broadcast_tensors")
def broadcast_tensors(*tensors: Any) -> tuple[Value, ...]:
    values = listed(tensors)
    shape = broadcast_shape(values[0].context, (value.shape for value in values))
    return tuple(expand(value, shape) for value in values)


@lowers("meshgrid")
def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Value, ...]:
    lines = listed(tensors)
    dims = [1, 0, *range(2, len(lines))] if indexing == "xy" and len(lines) > 1 else range(len(lines))
    shapes = [replaced([ONE] * len(lines), dim, line.numel) for dim, line in zip(dims, lines, strict=True)]
    return broadcast_tensors(*map(reshape, lines, shapes))


def strided_range(x: Value, dim: int, start: IndexLike, count: IndexLike, step: int = 1) -> Value:
    shape = replaced(x.shape, dim, x.context.extent(count))
    return x.view(shape, lambda i: replaced(i, dim, i[dim] * step + start))


def _indexed_dim(x: Value, dim: int) -> int:
    if not x.ndim:
        raise IndexError("a 0-d tensor has no dimension to take a part of")
    return normalise_dim(dim, x.ndim)


@lowers("slice", **VIEW)
def slice_of(x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    context, dim = x.context, _indexed_dim(x, dim)
    step = 1 if step is None else context.static(step)
    if step <= 0:
        raise ValueError("step must be greater than zero")

    def clamped(bound: IndexLike | None, default: Index) -> Index:
        if bound is None:
            return default
        position = index(bound) if context.at_least(bound, 0) else x.shape[dim] + bound
        if not context.at_least(position, 0):
            return ZERO
        return position if context.at_least(x.shape[dim], position) else x.shape[dim]

    if step > 1:
        context.floor_div(x.shape[dim], step)
    first, last = clamped(start, ZERO), clamped(end, x.shape[dim])
    count = ceil_div(context.canonical(last - first), step) if context.at_least(last, first) else ZERO
    return strided_range(x, dim, first, count, step)


@lowers("narrow", **VIEW)
def narrow(x: Value, dim: int, start: IndexLike, length: IndexLike) -> Value:
    context, dim = x.context, _indexed_dim(x, dim)
    first = index(start) if context.at_least(start, 0) else x.shape[dim] + start
    if not (context.at_least(first, 0) and context.at_least(x.shape[dim], first)):
        raise IndexError(f"start {context.hint(start)} is out of range for size {context.hint(x.shape[dim])}")
    if not (context.at_least(length, 0) and context.at_least(x.shape[dim], first + length)):
        raise RuntimeError(f"start + length exceeds dimension size ({context.hint(x.shape[dim])})")
    return strided_range(x, dim, first, length)


@lowers("select", **VIEW)
def select(x: Value, dim: int, index: IndexLike) -> Value:
    context, dim = x.context, _indexed_dim(x, dim)
    position = ix.index(index) if context.at_least(index, 0) else x.shape[dim] + index
    if not (context.at_least(position, 0) and context.at_least(x.shape[dim] - 1, position)):
        size = context.hint(x.shape[dim])
        raise IndexError(f"index {context.hint(index)} is out of bounds for dimension {dim} with size {size}")
    return x.view(replaced(x.shape, dim), lambda i: (*i[:dim], position, *i[dim:]))


@lowers("unbind", **VIEW)
def unbind(x: Value, dim: int = 0) -> tuple[Value, ...]:
    dim = _indexed_dim(x, dim)
    count = x.context.hint(x.shape[dim])
    x.context.same(x.shape[dim], count)
    return tuple(select(x, dim, position) for position in range(count))


@lowers("split split_with_sizes", **VIEW)
def split(x: Value, split_size: Any, dim: int = 0) -> tuple[Value, ...]:
    context, dim = x.context, _indexed_dim(x, dim)
    lengths = split_size
    if not isinstance(split_size, Sequence):
        if not context.at_least(split_size, 1) and x.shape[dim] is not ZERO:
            raise RuntimeError("split_size can only be 0 if dimension size is 0")
        count = 1 if x.shape[dim] is ZERO else context.fix(ceil_div(x.shape[dim], split_size))
        rest = x.shape[dim] - index(split_size) * (count - 1)
        if count > 1 and context.hint(rest) == context.hint(split_size):
            context.same(x.shape[dim], index(split_size) * count)
        lengths = [split_size] * (count - 1) + [rest]
    if not context.same(ix.total(map(index, lengths)), x.shape[dim]):
        raise RuntimeError(f"split sizes {context.hints(lengths)} must sum to {context.hint(x.shape[dim])}")
    starts = [ix.total(map(index, lengths[:position])) for position in range(len(lengths))]
    return tuple(narrow(x, dim, start, length) for start, length in zip(starts, lengths, strict=True))


@lowers("chunk", **VIEW)
def chunk(x: Value, chunks: IndexLike, dim: int = 0) -> tuple[Value, ...]:
    context, dim = x.context, _indexed_dim(x, dim)
    count = context.fix(chunks)
    if count <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {count}")
    if x.shape[dim] is ZERO:
        return (x,) * count
    context.floor_div(x.shape[dim], count)
    return split(x, ceil_div(x.shape[dim], count), dim)


@lowers("tensor_split", **VIEW)
def tensor_split(x: Value, indices_or_sections: Any, dim: int = 0) -> tuple[Value, ...]:
    context, dim = x.context, _indexed_dim(x, dim)
    if isinstance(indices_or_sections, Sequence):
        bounds = [0, *indices_or_sections, None]
        return tuple(slice_of(x, dim, *bounds[n : n + 2]) for n in range(len(bounds) - 1))
    count = context.fix(indices_or_sections)
    short = context.floor_div(x.shape[dim], count)
    longer = context.fix(x.shape[dim] - short * count)
    return split(x, [short + int(n < longer) for n in range(count)], dim)


@lowers("unfold", **VIEW)
def unfold(x: Value, dimension: int, size: IndexLike, step: IndexLike) -> Value:
    context, dim = x.context, normalise_dim(dimension, x.ndim)
    if not x.ndim:
        return slice_of(unsqueeze(x, 0), 0, 0, size)
    if not (context.at_least(x.shape[dim], size) and context.at_least(step, 1)):
        raise RuntimeError(
            f"cannot take windows of {context.hint(size)} every {context.hint(step)} "
            f"from a dimension of size {context.hint(x.shape[dim])}"
        )
    context.floor_div(x.shape[dim], step)
    shape = context.shape((*replaced(x.shape, dim, (x.shape[dim] - size) // step + 1), size))
    return x.view(shape, lambda i: replaced(i[:-1], dim, i[dim] * step + i[-1]))


@lowers("diagonal linalg_diagonal", **VIEW)
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    context, a, b = x.context, normalise_dim(dim1, x.ndim), normalise_dim(dim2, x.ndim)
    if a == b:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    skips = {a: max(-offset, 0), b: max(offset, 0)}
    rows, columns = x.shape[a] - skips[a], x.shape[b] - skips[b]
    length = rows if context.at_least(columns, rows) else columns
    rest = [dim for dim in range(x.ndim) if dim not in skips]
    shape = context.shape([*(x.shape[dim] for dim in rest), length if context.at_least(length, 0) else 0])
    return x.view(shape, lambda i: [i[-1] + skips[d] if d in skips else i[rest.index(d)] for d in range(x.ndim)])
