"""Writing elements at indices that are themselves data. Updates apply in order, so results are repeatable."""

from collections.abc import Callable, Iterable
from typing import Any

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.definitions import Scatter, defined
from opwright.ir.dtypes import BOOL, INT64
from opwright.ir.expressions import FALSE, TRUE, Expr, IndexValue, Lookup
from opwright.ir.index import ZERO, Index, Shape, axes_of, flatten, indices_of, unflatten, volume
from opwright.ir.inversion import invert
from opwright.ir.patches import LAST
from opwright.ir.primitives import cast, eq, select, where
from opwright.ir.reductions import MAX, MIN, PRODUCT, SUM, Reduce, Reducer
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.casts import detach
from opwright.trace.lowerings.elementwise.divisions import floor_divide
from opwright.trace.lowerings.indexing.gathers import checked, looked_up, require_within
from opwright.trace.lowerings.shapes.views import at_least, reshape
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, elementwise, normalise_dim, replaced

Place = Callable[[Shape], Iterable[Index]]  # where each element of the source goes
_FEW_CANDIDATES = 4
_REDUCERS = {"sum": SUM, "mean": SUM, "prod": PRODUCT, "amax": MAX, "amin": MIN}


def noted_as_patch(result: Value, reducer: Reducer, x: Value, place: Place, source: Value) -> Value:
    """`result`, which is `x` with `source` combined into it, so that an update in place need touch nothing else."""
    if source.numel is not ZERO and x.numel is not ZERO:
        i = indices_of(source.shape)
        patch = Scatter(x.definition, reducer, source.shape, tuple(place(i)), source.at(i), TRUE)
        x.context.patches[result.definition] = patch
    return result


def patch_of(new: Value, old: Value) -> Scatter | None:
    """What turns `old` into `new`, if that is known. Where they are the same, its mask is false."""
    if new.definition is old.definition:
        return Scatter(old.definition, LAST, (), (ZERO,) * old.ndim, FALSE, FALSE)
    patch = new.context.patches.get(new.definition)
    return patch if patch and patch.initial is old.definition else None


def combined(reducer: Reducer, x: Value, place: Place, source: Value) -> Value:
    """Only a sum has a gradient of its own."""
    if source.numel is ZERO or x.numel is ZERO:
        return x
    i, initial = indices_of(source.shape), x.map(lambda a: a).definition
    # If only a few elements can name each place, each place looks for its own. That fuses, and stores nothing.
    inverse = invert(tuple(place(i)), x.shape, axes_of(source.shape), searches=True)
    assert inverse is not None
    if x.context.at_least(_FEW_CANDIDATES, volume(inverse.over)):
        term = select(inverse.mask, inverse.of(source.at(i)), reducer.identity(initial.dtype))
        found = Value(x.context, defined(x.shape, Reduce.build(reducer, inverse.over, term)), x.dtype)
        result = elementwise(reducer.combine, x, found)
        return result if reducer is SUM else detach(result)
    return Value(x.context, Scatter(initial, reducer, source.shape, tuple(place(i)), source.at(i), TRUE), x.dtype)


def overwritten(x: Value, place: Place, source: Value) -> Value:
    """The last element to name a place wins it."""
    numbers = source.new(source.shape, lambda i: IndexValue.build(flatten(i, source.shape)), INT64)
    winners = combined(MAX, filled(x.context, x.shape, -1, INT64), place, numbers)

    def element(i: Shape) -> Expr:
        is_set = winners.at(i) >= 0
        return select(is_set, source.at(unflatten(Lookup.build(p.maximum(winners.at(i), 0)), source.shape)), x.at(i))

    return x if source.numel is ZERO else noted_as_patch(x.new(x.shape, element), LAST, x, place, source)


def reduced(x: Value, place: Place, source: Value, reduce: str, include_self: bool) -> Value:
    if reduce not in _REDUCERS:
        raise RuntimeError(f"reduce argument must be either sum, prod, mean, amax or amin, got {reduce}")
    if reduce == "mean" and x.dtype is BOOL:
        raise NotImplementedError("a scattered mean is not implemented for bool")
    reducer, context = _REDUCERS[reduce], x.context
    counts = combined(SUM, filled(context, x.shape, 0, INT64), place, filled(context, source.shape, 1, INT64))
    counts_self = counts.map(lambda count: TRUE if include_self else eq(count, 0), BOOL)
    x = elementwise(lambda own, a: select(own, a, reducer.identity(a.dtype)), counts_self, x, conditions=1)

    def summed(term: Callable[[Expr], Expr]) -> Value:
        return combined(SUM, x.map(term), place, source.map(term))

    result = combined(reducer, x, place, source)
    if reduce == "mean":
        terms = counts.map(lambda n: cast(n + 1 if include_self else p.maximum(n, 1), x.dtype.compute), x.dtype)
        return result / terms if x.dtype.is_float else floor_divide(result, terms)
    if reducer is SUM or not x.dtype.is_float:
        return result
    if reducer is PRODUCT:
        # A product's gradient is that of the exponential of a sum of logarithms, with zeros set aside.
        nonzero = combined(PRODUCT, x.map(_one_for_zero), place, source.map(_one_for_zero))
        logs = summed(lambda a: el.log(abs(_one_for_zero(a))))
        zeros, zero = summed(lambda a: cast(eq(a, 0), a.dtype)), summed(lambda a: where(eq(a, 0), a, 0))
        pair = (zero * zero - summed(lambda a: where(eq(a, 0), a * a, 0))) / 2  # the product of two zeros
        factor = elementwise(
            lambda n, one, two: where(eq(n, 0), 1, where(eq(n, 1), one, where(eq(n, 2), two, 0))), zeros, zero, pair
        )
        proxy = nonzero * (logs - detach(logs)).map(el.exp) * factor
    else:  # ties share the gradient
        own_hits = elementwise(lambda a, best: cast(eq(a, best), a.dtype), x, result)
        hits = source.new(source.shape, lambda i: cast(eq(source.at(i), result.at(place(i))), x.dtype.compute))
        proxy = combined(SUM, x * own_hits, place, source * hits) / combined(SUM, own_hits, place, hits)
    return elementwise(p.with_gradient_of, result, proxy)


def _one_for_zero(a: Expr) -> Expr:
    return where(eq(a, 0), 1, a)


def _apply(x: Value, place: Place, source: Value, reduce: str | None, include_self: bool) -> Value:
    if source.dtype is not x.dtype:
        raise RuntimeError(f"expected a source of dtype {x.dtype}, but got {source.dtype}")
    flat = at_least(x, 1)
    result = overwritten(flat, place, source) if reduce is None else reduced(flat, place, source, reduce, include_self)
    if include_self and reduce in _REDUCERS and reduce != "mean":
        noted_as_patch(result, _REDUCERS[reduce], flat, place, source)
    return reshape(result, x.shape)


@lowers("scatter_reduce")
def scatter_reduce(
    x: Value, dim: int, index: Value, src: Value | Number, reduce: str | None, *, include_self: bool = True
) -> Value:
    dim, flat, indices = normalise_dim(dim, x.ndim), at_least(x, 1), at_least(index, 1)
    source = at_least(src, 1) if isinstance(src, Value) else filled(x.context, indices.shape, src, x.dtype)
    if indices.numel is ZERO:
        return x
    require_within("scatter", indices, flat, dim)
    require_within("scatter", indices, source, None)
    positions = checked(indices, flat.shape[dim])
    used = source.view(positions.shape, lambda i: i)
    return _apply(x, lambda i: replaced(i, dim, looked_up(positions, i)), used, reduce, include_self)


lowers("scatter_add")(lambda x, dim, index, src: scatter_reduce(x, dim, index, src, "sum"))


@lowers("scatter")
def scatter(x: Value, dim: int, index: Value, src: Any = None, *, value: Any = None, reduce: Any = None) -> Value:
    reduce = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    return scatter_reduce(x, dim, index, value if src is None else src, reduce)


@lowers("index_reduce")
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str | None, *, include_self: bool = True
) -> Value:
    if index.ndim > 1:
        raise IndexError("Index is supposed to be a vector")
    context, dim, flat, source = x.context, normalise_dim(dim, x.ndim), at_least(x, 1), at_least(source, 1)
    if not context.same_shape(source.shape, expected := replaced(flat.shape, dim, index.numel)):
        raise RuntimeError(
            f"expected a source of shape {context.hints(expected)}, but got {context.hints(source.shape)}"
        )
    if x.numel is ZERO and (source.numel is ZERO or (reduce == "sum" and x.ndim > 1)):
        return x  # PyTorch does not look at these indices
    positions = checked(at_least(index, 1), flat.shape[dim])
    return _apply(x, lambda i: replaced(i, dim, looked_up(positions, [i[dim]])), source, reduce, include_self)


lowers("index_add")(lambda x, dim, index, source, *, alpha=1: index_reduce(x, dim, index, _times(source, alpha), "sum"))
lowers("index_copy")(lambda x, dim, index, source: index_reduce(x, dim, index, source, None))


def _times(source: Value, alpha: Number) -> Value:
    return source if alpha == 1 else source * alpha


@lowers("index_fill")
def index_fill(x: Value, dim: int, index: Value, value: Value | Number) -> Value:
    dim, flat = normalise_dim(dim, x.ndim), at_least(x, 1)
    source = filled(x.context, replaced(flat.shape, dim, index.numel), value, x.dtype)
    positions = index if source.numel is ZERO else checked(index, flat.shape[dim], wraps=True)
    return index_reduce(x, dim, positions, source, None)


@lowers("put")
def put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    if not x.context.same(index.numel, source.numel):
        raise IndexError("put_(): Expected source and index to have the same number of elements")
    flat, positions, values = (reshape(value, [value.numel]) for value in (x, checked(index, x.numel, True), source))
    return reshape(index_reduce(flat, 0, positions, values, "sum" if accumulate else None), x.shape)
