"""Reading elements at indices that are themselves data."""

from collections.abc import Callable, Iterable
from typing import Any

from opwright.ir.definitions import (
    Cotangent,
    Define,
    Definition,
    Input,
    Load,
    defined,
    definitions_under,
    is_local,
    reads_data,
)
from opwright.ir.dtypes import INT32, INT64, UINT64
from opwright.ir.expressions import Expr, IndexValue, Lookup
from opwright.ir.index import (
    ONE,
    ZERO,
    Index,
    IndexLike,
    Shape,
    axes_of,
    index,
    indices_of,
    never_negative,
    product,
    substitute,
    total,
)
from opwright.ir.inlining import open_load
from opwright.ir.node import Node, Steps, run_steps
from opwright.ir.primitives import cast, check_index, eq, select, with_gradient_of
from opwright.ir.reductions import Reduce
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.shapes.views import at_least, expand, flatten, reshape
from opwright.trace.table import lowers
from opwright.trace.value import Value, broadcast_shape, normalise_dim, replaced

_SLOWER_AT_PLACES = 4  # than whole, for each element
_PAIRWISE = 32  # times the size of its inputs; a wide layer's result is smaller, and may as well be stored


def checked(indices: Value, extent: Index, wraps: bool = False) -> Value:
    """int64 positions that are safe to read at. One out of range makes the call raise `IndexError`."""
    if indices.dtype not in (INT32, INT64):
        raise RuntimeError(f"expected indices of dtype int32 or int64, but got {indices.dtype}")
    if indices.numel is ZERO:
        return indices.map(lambda position: cast(position, INT64), INT64)
    if extent is ZERO:
        raise IndexError("an index is out of range for a dimension of size 0")
    known = _arithmetic(indices, indices_of(indices.shape))
    known = known and indices.context.with_steps_as_axes(known)
    if known is not None and all(never_negative(known.stride(axis) or -ONE) for axis in known.axes):
        first, last = (substitute(known, {a: (a.extent - 1) * end for a in known.axes}) for end in (0, 1))
        if indices.context.at_least(first, 0) and indices.context.at_least(extent - 1, last):
            return indices
    limit = IndexValue.build(extent)

    def safe(position: Expr) -> Expr:
        position = cast(position, INT64)
        position = select(position < 0, position + limit, position) if wraps else position
        inside = cast(position, UINT64) < cast(limit, UINT64)  # a negative one is huge
        return check_index(inside, select(inside, position, 0))

    return indices.map(safe, INT64)


def looked_up(indices: Value, place: Iterable[Index]) -> Index:
    place = tuple(place)
    return _arithmetic(indices, place) or Lookup.build(indices.at(place))


def _arithmetic(indices: Value, place: Shape) -> Index | None:
    """The index itself, if it comes straight from `arange` and not from data."""
    value = indices.at(place)
    while isinstance(value, Load) and isinstance(value.source, Define) and not value.source.is_reduction:
        value = open_load(value)
    return value.index if isinstance(value, IndexValue) else None


def gathered(x: Value, shape: Iterable[Index], place: Callable[[Shape], Iterable[IndexLike]]) -> Value:
    """Like `view`, for places that are read from data.

    The gradient of a pairwise tensor is taken at those places alone. It then costs as much as the result, where a
    scatter into the pairwise tensor would cost as much as that.
    """
    shape = tuple(shape)
    inputs = total(
        tensor.numel for tensor in definitions_under([x.definition]) if isinstance(tensor, Input | Cotangent)
    )

    def is_worth_avoiding(tensor: Definition, domain: Shape) -> bool:
        at_least = x.context.at_least
        if at_least(inputs, tensor.numel):
            return False
        return at_least(tensor.numel, product(domain) * _SLOWER_AT_PLACES) or at_least(tensor.numel, inputs * _PAIRWISE)

    pusher = _Pusher(is_worth_avoiding)

    def element(i: Shape) -> Expr:
        value = x.definition.at(map(index, place(i)))
        pushed = run_steps(pusher.push(value, shape))
        # The moved sums may add in another order, so the value is not theirs: it must be an element of `x` exactly.
        return (
            value
            if pushed is value or not value.dtype.is_float
            else with_gradient_of(x.at(place(i)), cast(pushed, x.dtype.compute))
        )

    return x.new(shape, element)


class _Pusher:
    def __init__(self, is_worth_avoiding: Callable[[Definition, Shape], bool]) -> None:
        self._is_worth_avoiding = is_worth_avoiding
        self._done: dict[tuple[Node, Shape], Any] = {}

    def push(self, node: Node, domain: Shape) -> Steps[Expr]:
        if (node, domain) not in self._done:
            if not isinstance(node, Load):
                changed = {}
                for child in filter(is_local, node.children):
                    changed[child] = yield self.push(child, domain)
                self._done[node, domain] = node.rebuilt(changed)
            elif not (
                isinstance(node.source, Define)
                and any(map(reads_data, node.indices))
                and self._is_worth_avoiding(node.source, domain)
            ):
                self._done[node, domain] = node
            elif isinstance(node.source.body, Reduce):
                extents = tuple(axis.extent for axis in node.source.body.over)
                opened = open_load(node, axes_of(extents, len(domain)))
                assert isinstance(opened, Reduce)
                body = yield self.push(opened.body, domain + extents)
                self._done[node, domain] = defined(domain, Reduce.build(opened.reducer, opened.over, body)).element
            else:  # it stays named, so that its cotangents are added up before they are passed on
                self._done[node, domain] = defined(domain, (yield self.push(open_load(node), domain))).element
        return self._done[node, domain]


def gather_unchecked(x: Value, dim: int, positions: Value) -> Value:
    """`positions` has the shape of `x` without `dim`, and is known to be in range."""
    return gathered(x, positions.shape, lambda i: (*i[:dim], looked_up(positions, i), *i[dim:]))


def require_within(name: str, indices: Value, x: Value, skipped_dim: int | None) -> None:
    context = x.context
    pairs = [pair for dim, pair in enumerate(zip(x.shape, indices.shape, strict=False)) if dim != skipped_dim]
    if indices.ndim != x.ndim or not all(context.same(*pair) or context.at_least(*pair) for pair in pairs):
        shapes = f"{context.hints(indices.shape)} must have as many dimensions as {context.hints(x.shape)}"
        raise RuntimeError(f"{name}(): an index of shape {shapes}, and be no larger apart from the indexed one")


@lowers("gather")
def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False, wraps: bool = False) -> Value:
    dim, source, indices = normalise_dim(dim, x.ndim), at_least(x, 1), at_least(index, 1)
    if index.numel is ZERO:
        return x.view(index.shape, lambda i: [ZERO] * x.ndim)
    require_within("gather", indices, source, dim)
    positions = checked(indices, source.shape[dim], wraps)
    return reshape(gathered(source, positions.shape, lambda i: replaced(i, dim, looked_up(positions, i))), index.shape)


@lowers("take_along_dim")
def take_along_dim(x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return gather(flatten(x), 0, flatten(indices))
    dim = normalise_dim(dim, x.ndim)
    if indices.ndim != x.ndim or indices.dtype is not INT64:
        raise RuntimeError("take_along_dim(): indices should be int64, with as many dimensions as the input")
    common = broadcast_shape(x.context, [replaced(value.shape, dim, ONE) for value in (x, indices)])
    x, indices = (expand(value, replaced(common, dim, value.shape[dim])) for value in (x, indices))
    return gather(x, dim, indices, wraps=True)


@lowers("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    if index.ndim > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    dim, source = normalise_dim(dim, x.ndim), at_least(x, 1)
    result = select_along(source, dim, checked(at_least(index, 1), source.shape[dim]))
    return result if x.ndim else reshape(result, [])


def select_along(x: Value, dim: int, positions: Value) -> Value:
    """The dimensions of `positions` take the place of `dim`."""
    stop = dim + positions.ndim
    shape = replaced(x.shape, dim, *positions.shape)
    return gathered(x, shape, lambda i: (*i[:dim], looked_up(positions, i[dim:stop]), *i[stop:]))


lowers("take")(lambda x, index: select_along(flatten(x), 0, checked(index, x.numel, wraps=True)))


@lowers("one_hot")
def one_hot(x: Value, num_classes: IndexLike = -1) -> Value:
    if num_classes == -1:
        raise Unsupported("the shape of one_hot depends on data unless num_classes is given. Give it.")
    if x.dtype is not INT64:
        raise RuntimeError("one_hot is only applicable to index tensor of type LongTensor.")
    shape = x.context.shape([*x.shape, num_classes])
    positions = checked(x, shape[-1])
    return x.new(shape, lambda i: cast(eq(positions.at(i[:-1]), IndexValue.build(i[-1])), INT64))
