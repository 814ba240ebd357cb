"""Reductions over any dimensions."""

import math
from typing import Any

from opwright.ir import elementary as el
from opwright.ir import primitives as p
from opwright.ir.definitions import define_reduction
from opwright.ir.dtypes import BOOL, INT64, UINT8
from opwright.ir.expressions import Expr, Operand
from opwright.ir.index import ONE, ZERO, Index, Shape, product
from opwright.ir.primitives import cast, eq, is_nan, ne, select, where, zero_if_infinite
from opwright.ir.reductions import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, Reducer
from opwright.trace.context import Unsupported
from opwright.trace.lowerings.creation.constructors import chosen_dtype, filled
from opwright.trace.lowerings.elementwise.casts import as_step, convert, detach, labelled
from opwright.trace.lowerings.elementwise.pointwise import absolute, maximum, minimum
from opwright.trace.lowerings.elementwise.powers import float_power, log_of_exponentials, root_of_norm, sqrt_of_squares
from opwright.trace.lowerings.indexing.gathers import gather_unchecked
from opwright.trace.lowerings.shapes.views import expand, flatten, reshape, squeeze, unsqueeze
from opwright.trace.table import Aliasing, Autocast, lowers
from opwright.trace.value import Dims, Value, elementwise, listed, normalise_dim, normalise_dims, scalar


def reduce(reducer: Reducer, x: Value, dim: Dims, keepdim: bool) -> Value:
    dims, shape = normalise_dims(dim, x.ndim), x.shape
    kept = [d for d in range(x.ndim) if d not in dims]

    def term(free: Shape, bound: Shape) -> Expr:
        return x.at(bound[dims.index(d)] if d in dims else free[kept.index(d)] for d in range(x.ndim))

    definition = define_reduction(reducer, tuple(shape[d] for d in kept), tuple(shape[d] for d in dims), term)
    result = Value(x.context, definition, INT64 if reducer.finds_position else x.dtype)
    if not keepdim:
        return result
    return result.view([ONE if d in dims else n for d, n in enumerate(shape)], lambda i: [i[d] for d in kept])


def count_of(x: Value, dim: Dims) -> Index:
    return product(x.shape[d] for d in normalise_dims(dim, x.ndim))


def require_float(name: str, x: Value, error: type[Exception] = RuntimeError) -> None:
    if not x.dtype.is_float:
        raise error(f"{name}() needs a floating-point tensor, but got {x.dtype}")


def _summable(x: Value, dtype: Any) -> Value:
    return convert(x, chosen_dtype(dtype, x.dtype if x.dtype.is_float else INT64))


@lowers("sum")
def sum_over(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return reduce(SUM, _summable(x, dtype), dim, keepdim)


@lowers("sum_to_size", aliasing=Aliasing.MAYBE)
def sum_to_size(x: Value, *sizes: Any, size: Any = None) -> Value:
    shape = x.context.shape(listed(sizes) if size is None else size)
    expand(filled(x.context, shape, 0, x.dtype), x.shape)  # raises unless the shape broadcasts to that of `x`
    extra = x.ndim - len(shape)
    dims = [dim for dim in range(x.ndim) if dim < extra or (shape[dim - extra] is ONE and x.shape[dim] is not ONE)]
    return reshape(sum_over(x, dims, True), shape) if dims else x


@lowers("prod", autocast=Autocast.FLOAT32)
def prod(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return reduce(PRODUCT, _summable(x, dtype), dim, keepdim)


@lowers("mean")
def mean(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    x = convert(x, chosen_dtype(dtype, x.dtype))
    require_float("mean", x)
    return reduce(SUM, x, dim, keepdim) / count_of(x, dim)


@lowers("nansum")
def nansum(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return sum_over(x.map(lambda a: select(is_nan(a), 0, a)), dim, keepdim, dtype=dtype)


@lowers("nanmean")
def nanmean(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    require_float("nanmean", x, NotImplementedError)
    return nansum(x, dim, keepdim, dtype=dtype) / sum_over(x.map(lambda a: ~is_nan(a), BOOL), dim, keepdim)


@lowers("count_nonzero")
def count_nonzero(x: Value, dim: Dims = None) -> Value:
    return sum_over(convert(x, BOOL), dim)


def _logical(reducer: Reducer) -> Any:
    def lowering(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        truth = convert(x, BOOL)
        result = truth if dim in ((), []) else reduce(reducer, truth, dim, keepdim)
        return convert(result, UINT8 if x.dtype is UINT8 else BOOL)

    return lowering


any_over = lowers("any")(_logical(MAX))
lowers("all")(_logical(MIN))


def extreme(reducer: Reducer, x: Value, dim: Dims, keepdim: bool) -> Value:
    if count_of(x, dim) is ZERO:
        raise (RuntimeError if dim in (None, (), []) else IndexError)(f"{reducer}(): cannot reduce an empty dimension")
    return reduce(reducer, x, dim, keepdim)


amax = lowers("amax")(lambda x, dim=None, keepdim=False: extreme(MAX, x, dim, keepdim))
amin = lowers("amin")(lambda x, dim=None, keepdim=False: extreme(MIN, x, dim, keepdim))
lowers("aminmax")(lambda x, *, dim=None, keepdim=False: {"min": amin(x, dim, keepdim), "max": amax(x, dim, keepdim)})


def _position(reducer: Reducer, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is not None:
        return extreme(reducer, x, normalise_dim(dim, x.ndim), keepdim)
    return reshape(extreme(reducer, flatten(x), 0, False), [1] * x.ndim * keepdim)


lowers("argmax", kinds="iuf")(lambda x, dim=None, keepdim=False: _position(ARGMAX, x, dim, keepdim))
lowers("argmin", kinds="iuf")(lambda x, dim=None, keepdim=False: _position(ARGMIN, x, dim, keepdim))


def shared_by_ties(best: Value, x: Value, dim: Dims, keepdim: bool) -> Value:
    """Unlike in amax, NaNs share the gradient, and the other elements get zero even if that is not finite."""
    kept = best
    for position in () if keepdim or not x.ndim else sorted(normalise_dims(dim, x.ndim)):
        kept = unsqueeze(kept, position)
    hits = elementwise(lambda a, top: eq(a, top) | is_nan(a), x, kept)
    chosen = elementwise(where, hits, x, 0, conditions=1)
    shared = reduce(SUM, chosen, dim, keepdim) / reduce(SUM, labelled(hits, x.dtype), dim, keepdim)
    return elementwise(p.with_gradient_of, best, shared)


def _max_or_min(reducer: Reducer, search: Reducer, of_two: Any) -> Any:
    def lowering(x: Value, dim: Any = None, keepdim: bool = False, *, other: Value | None = None) -> Any:
        if isinstance(dim, Value) or other is not None:
            return of_two(x, other or dim)
        if dim is None:
            value = extreme(reducer, x, None, False)
            return shared_by_ties(value, x, None, False) if x.dtype.is_float else value
        if not x.ndim:
            return {"values": x, "indices": _position(search, x, dim, False)}
        indices = _position(search, x, dim, False)
        values = gather_unchecked(x, normalise_dim(dim, x.ndim), indices)
        results = {"values": values, "indices": indices}
        return {name: unsqueeze(result, dim) if keepdim else result for name, result in results.items()}

    return lowering


lowers("max")(_max_or_min(MAX, ARGMAX, maximum))
lowers("min")(_max_or_min(MIN, ARGMIN, minimum))


def variance_and_mean(
    x: Value, dim: Any = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Value, Value]:
    """In two passes, because the one-pass formula cancels under a large mean."""
    require_float("var", x)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased is not False) if correction is None else correction
    centre = mean(x, dim, True)
    centred = x - centre
    freedom = p.maximum(scalar(count_of(x, dim), x.dtype) - scalar(correction, x.dtype), 0)
    variance = reduce(SUM, centred * centred, dim, keepdim).map(lambda total: total / freedom)
    return variance, centre if keepdim else squeeze(centre, dim=normalise_dims(dim, x.ndim))


def _deviation_and_mean(*args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance, centre = variance_and_mean(*args, **kwargs)
    return variance.map(sqrt_of_squares), centre


lowers("var_mean")(variance_and_mean)
lowers("std_mean")(_deviation_and_mean)
lowers("var")(lambda x, *args, **kwargs: variance_and_mean(x, *args, **kwargs)[0])
lowers("std")(lambda x, *args, **kwargs: _deviation_and_mean(x, *args, **kwargs)[0])


@lowers("linalg_vector_norm")
def vector_norm(x: Value, ord: Operand = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    require_float("linalg.vector_norm", x)
    x = convert(x, chosen_dtype(dtype, x.dtype))
    order = scalar(ord, x.dtype)

    def is_order(value: float) -> bool:
        return x.context.holds(eq(order, value))

    if is_order(2):
        return reduce(SUM, x * x, dim, keepdim).map(sqrt_of_squares)
    if is_order(1):
        return reduce(SUM, absolute(x), dim, keepdim)
    if is_order(0):
        return reduce(SUM, x.map(lambda a: as_step(cast(ne(a, 0), a.dtype), a)), dim, keepdim)
    if is_order(math.inf) or is_order(-math.inf):
        if count_of(x, dim) is ZERO:
            raise RuntimeError("linalg.vector_norm cannot compute the infinity norm of an empty dimension")
        best = reduce(MAX if is_order(math.inf) else MIN, absolute(x), dim, keepdim)
        return shared_by_ties(best, absolute(x), dim, keepdim)
    total = reduce(SUM, x.map(lambda a: root_of_norm(a, float_power(abs(a), order))), dim, keepdim)
    return total.map(lambda a: root_of_norm(a, float_power(a, 1 / order)))


@lowers("linalg_matrix_norm")
def matrix_norm(x: Value, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None) -> Value:
    ord = x.context.static(ord)
    if x.ndim < 2 or len(normalise_dims(dim, x.ndim)) != 2:
        raise RuntimeError("linalg.matrix_norm needs two different dimensions of a tensor that has at least two")
    if ord == "fro":
        return vector_norm(x, 2, dim, keepdim, dtype=dtype)
    if ord not in (1, -1, math.inf, -math.inf):
        raise Unsupported(f"the matrix norm of order {ord!r} needs singular values. Compute it outside the op.")
    summed, searched = dim if abs(ord) == 1 else reversed(dim)
    sums = vector_norm(x, 1, summed, True, dtype=dtype)
    result = (
        sum_over(sums, searched, True)
        if ord > 0 and count_of(x, searched) is ZERO
        else extreme(MAX if ord > 0 else MIN, sums, searched, True)
    )
    return result if keepdim else squeeze(result, dim=dim)


@lowers("linalg_norm")
def linalg_norm(x: Value, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if ord is not None and len(normalise_dims(dim, x.ndim)) == 2:
        return matrix_norm(x, ord, dim or (0, 1), keepdim, dtype=dtype)
    if isinstance(ord, str) or (ord is not None and len(normalise_dims(dim, x.ndim)) != 1):
        raise RuntimeError(f"linalg.norm: the order {ord!r} is not defined for these dimensions")
    return vector_norm(x, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


lowers("frobenius_norm")(lambda x, dim=None, keepdim=False: vector_norm(x, 2, dim, keepdim))
lowers("dist", kinds="f")(lambda x, other, p=2: vector_norm(x - other, p))


@lowers("logsumexp")
def logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    x = x if x.dtype.is_float else labelled(x, x.context.default_dtype)
    shift = reduce(MAX, detach(x), dim, True).map(zero_if_infinite)
    result = reduce(SUM, (x - shift).map(el.exp), dim, True).map(log_of_exponentials) + shift
    return result if keepdim else squeeze(result, dim=normalise_dims(dim, x.ndim))


@lowers("norm", kinds="f")
def norm(x: Value, p: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return vector_norm(x, 2 if p is None else p, dim, keepdim, dtype=dtype)
