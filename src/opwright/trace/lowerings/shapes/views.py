"""Views of a whole tensor: each only substitutes indices."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from opwright.ir import index as ix
from opwright.ir.index import ONE, ZERO, Index, IndexLike, Shape, index, product
from opwright.trace.lowerings.elementwise.bit_casts import reinterpret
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
    if not x.ndim or not sizes:
        raise RuntimeError("unflatten: the tensor must have a dimension, and sizes must be non-empty")
    known = product(index(size) for size in sizes if size != -1)
    if -1 not in sizes and not x.context.same(known, x.shape[dim]):
        raise RuntimeError(f"unflatten: sizes {x.context.hints(sizes)} don't multiply up to the size of dim {dim}")
    if x.numel is ZERO and -1 in sizes and x.context.at_least(known, 1):
        if not x.context.equal(x.shape[dim] % known, 0):
            raise RuntimeError(f"unflatten: sizes {x.context.hints(sizes)} don't divide the size of dim {dim}")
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


@lowers("mT mH adjoint", **VIEW)
def matrix_transpose(x: Value) -> Value:
    if x.ndim == 1:
        raise RuntimeError("tensor.mT is only supported on matrices or batches of matrices. Got 1-D tensor.")
    return transpose(x, 0 if not x.ndim else -2, -1)


@lowers("movedim moveaxis", **VIEW)
def movedim(x: Value, source: Any, destination: Any) -> Value:
    sources, targets = ([normalise_dim(dim, x.ndim) for dim in listed([dims])] for dims in (source, destination))
    if not len(sources) == len(targets) == len(set(sources)) == len(set(targets)):
        raise RuntimeError("movedim: source and destination must have the same number of dims, and none repeated")
    moved, rest = dict(zip(targets, sources, strict=True)), (dim for dim in range(x.ndim) if dim not in sources)
    return permute(x, [moved[dim] if dim in moved else next(rest, 0) for dim in range(x.ndim)])


@lowers("unsqueeze", **VIEW)
def unsqueeze(x: Value, dim: int) -> Value:
    dim = normalise_dim(dim, x.ndim + 1)
    return x.view((*x.shape[:dim], ONE, *x.shape[dim:]), lambda i: replaced(i, dim))


@lowers("squeeze", **VIEW)
def squeeze(x: Value, *dims: Any, dim: Dims = None) -> Value:
    dim = listed(dims) if dims else dim
    chosen = () if dim in ((), []) else normalise_dims(dim, x.ndim)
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


@lowers("broadcast_tensors", aliasing=Aliasing.EACH)
def broadcast_tensors(*tensors: Any) -> tuple[Value, ...]:
    values = listed(tensors)
    shape = broadcast_shape(values[0].context, (value.shape for value in values))
    return tuple(expand(value, shape) for value in values)


@lowers("meshgrid", aliasing=Aliasing.EACH)
def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Value, ...]:
    lines = listed(tensors)
    if indexing not in ("ij", "xy") or any(line.ndim > 1 or line.dtype is not lines[0].dtype for line in lines):
        raise RuntimeError("meshgrid expects 0-d or 1-d tensors of one dtype, and indexing 'ij' or 'xy'")
    dims = [1, 0, *range(2, len(lines))] if indexing == "xy" and len(lines) > 1 else range(len(lines))
    shapes = [replaced([ONE] * len(lines), dim, line.numel) for dim, line in zip(dims, lines, strict=True)]
    return broadcast_tensors(*map(reshape, lines, shapes))


def at_least(x: Value, ndim: int) -> Value:
    """With leading dimensions of 1, if it has fewer than `ndim`."""
    return x if x.ndim >= ndim else reshape(x, [1] * (ndim - x.ndim) + list(x.shape))


def at_least_3d(x: Value) -> Value:
    return x if x.ndim >= 3 else unsqueeze(at_least(x, 2), 2)


def _on_each(function: Callable[[Value], Value]) -> Callable[[Any], Any]:
    return lambda tensors: function(tensors) if isinstance(tensors, Value) else tuple(map(function, tensors))


lowers("atleast_1d", aliasing=Aliasing.EACH)(_on_each(lambda x: at_least(x, 1)))
lowers("atleast_2d", aliasing=Aliasing.EACH)(_on_each(lambda x: at_least(x, 2)))
lowers("atleast_3d", aliasing=Aliasing.EACH)(_on_each(at_least_3d))
