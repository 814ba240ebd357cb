"""Views of a part of a tensor."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from opwright.ir import index as ix
from opwright.ir.index import ZERO, Index, IndexLike, ceil_div, index
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.shapes.views import VIEW, unsqueeze
from opwright.trace.table import lowers
from opwright.trace.value import Value, normalise_dim, replaced

_MOST_PIECES = 50_000

Range = tuple[int, Index, Index]  # a dimension, a start and a length


def strided_range(x: Value, dim: int, start: IndexLike, count: IndexLike, step: int = 1) -> Value:
    shape = replaced(x.shape, dim, x.context.extent(count))
    return x.view(shape, lambda i: replaced(i, dim, i[dim] * step + start))


def _indexed_dim(x: Value, dim: int, error: type[Exception] = IndexError) -> int:
    if not x.ndim:
        raise error("a 0-d tensor has no dimension to take a part of")
    return normalise_dim(dim, x.ndim)


def _pieces(count: int) -> int:
    if count > _MOST_PIECES:
        raise Unsupported(
            f"this cuts a tensor into {count:,} pieces, and the limit is {_MOST_PIECES:,}. "
            "Reshape it, and work on the whole."
        )
    return count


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
    context, dim = x.context, _indexed_dim(x, dim, RuntimeError)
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
    cuts = unbound(x, dim)
    x.context.same(x.shape[dim], len(cuts))
    return tuple(select(x, *cut) for cut in cuts)


def unbound(x: Value, dim: int = 0) -> list[tuple[int, int]]:
    """The dimension and the position of each piece."""
    dim = _indexed_dim(x, dim)
    return [(dim, position) for position in range(_pieces(x.context.fix(x.shape[dim])))]


@lowers("split split_with_sizes unsafe_split", **VIEW)
def split(x: Value, split_size: Any = None, dim: int = 0, *, split_sizes: Any = None) -> tuple[Value, ...]:
    return tuple(narrow(x, *cut) for cut in split_ranges(x, split_size, dim, split_sizes=split_sizes))


def split_ranges(x: Value, split_size: Any = None, dim: int = 0, *, split_sizes: Any = None) -> list[Range]:
    context, dim = x.context, _indexed_dim(x, dim, RuntimeError)
    lengths = split_size = split_size if split_sizes is None else split_sizes
    if not isinstance(split_size, Sequence):
        if not context.at_least(split_size, 1) and x.shape[dim] is not ZERO:
            raise RuntimeError("split_size can only be 0 if dimension size is 0")
        count = 1 if x.shape[dim] is ZERO else _pieces(context.fix(ceil_div(x.shape[dim], split_size)))
        rest = x.shape[dim] - index(split_size) * (count - 1)
        if count > 1 and context.hint(rest) == context.hint(split_size):
            context.same(x.shape[dim], index(split_size) * count)
        lengths = [split_size] * (count - 1) + [rest]
    if not context.same(ix.total(map(index, lengths)), x.shape[dim]):
        raise RuntimeError(f"split sizes {context.hints(lengths)} must sum to {context.hint(x.shape[dim])}")
    starts = list(accumulate(map(index, lengths), initial=ZERO))[:-1]
    return [(dim, start, index(length)) for start, length in zip(starts, lengths, strict=True)]


@lowers("chunk unsafe_chunk", **VIEW)
def chunk(x: Value, chunks: IndexLike, dim: int = 0) -> tuple[Value, ...]:
    return tuple(narrow(x, *cut) for cut in chunk_ranges(x, chunks, dim))


def chunk_ranges(x: Value, chunks: IndexLike, dim: int = 0) -> list[Range]:
    context, dim = x.context, _indexed_dim(x, dim, RuntimeError)
    count = context.fix(chunks)
    if count <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {count}")
    if x.shape[dim] is ZERO:
        return [(dim, ZERO, ZERO)] * _pieces(count)
    context.floor_div(x.shape[dim], count)
    return split_ranges(x, ceil_div(x.shape[dim], count), dim)


@lowers("tensor_split", **VIEW)
def tensor_split(
    x: Value, indices_or_sections: Any = None, dim: int = 0, *, indices: Any = None, sections: Any = None
) -> tuple[Value, ...]:
    indices_or_sections = next(given for given in (indices_or_sections, indices, sections) if given is not None)
    context, dim = x.context, _indexed_dim(x, dim, RuntimeError)
    if isinstance(indices_or_sections, Sequence):
        bounds = [0, *indices_or_sections, None]
        return tuple(slice_of(x, dim, *bounds[n : n + 2]) for n in range(len(bounds) - 1))
    count = _pieces(context.fix(indices_or_sections))
    if count <= 0:
        raise RuntimeError(f"number of sections must be larger than 0, got {count}")
    short = context.floor_div(x.shape[dim], count)
    longer = context.fix(x.shape[dim] - short * count)
    return split(x, [short + int(n < longer) for n in range(count)], dim)


def _split_along(name: str, rank: int, dim: int) -> None:
    @lowers(name, **VIEW)
    def lowering(x: Value, sections: Any) -> tuple[Value, ...]:
        if x.ndim < rank:
            raise RuntimeError(f"{name} requires a tensor with at least {rank} dimensions, but got {x.ndim}")
        own = min(dim, x.ndim - 1)
        is_count = not isinstance(sections, Sequence)
        if is_count and not (x.context.at_least(sections, 1) and x.context.equal(x.shape[own] % sections, 0)):
            raise RuntimeError(f"{name}: the size of dimension {own} is not divisible by {x.context.hint(sections)}")
        return tensor_split(x, sections, own)


_split_along("hsplit", rank=1, dim=1)
_split_along("vsplit", rank=2, dim=0)
_split_along("dsplit", rank=3, dim=2)


@lowers("unfold", **VIEW)
def unfold(x: Value, dimension: int, size: IndexLike, step: IndexLike) -> Value:
    context, dim = x.context, normalise_dim(dimension, x.ndim)
    if not x.ndim:
        return narrow(unsqueeze(x, 0), 0, 0, size)
    if not (context.at_least(x.shape[dim], size) and context.at_least(step, 1)):
        raise RuntimeError(
            f"cannot take windows of {context.hint(size)} every {context.hint(step)} "
            f"from a dimension of size {context.hint(x.shape[dim])}"
        )
    context.floor_div(x.shape[dim], step)
    shape = context.shape((*replaced(x.shape, dim, (x.shape[dim] - size) // step + 1), size))
    return x.view(shape, lambda i: replaced(i[:-1], dim, i[dim] * step + i[-1]))


@lowers("diagonal", **VIEW)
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


lowers("linalg_diagonal", **VIEW)(lambda x, *, offset=0, dim1=-2, dim2=-1: diagonal(x, offset, dim1, dim2))
