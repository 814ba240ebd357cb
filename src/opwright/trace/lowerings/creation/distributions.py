"""Random integers, and the distributions that are a function of one uniform or normal draw."""

import math
from collections.abc import Sequence
from typing import Any

from opwright.ir import elementary as el
from opwright.ir.dtypes import FLOAT64, INT64, UINT64, DType
from opwright.ir.expressions import Expr, const
from opwright.ir.index import IndexLike, Shape, index
from opwright.ir.primitives import cast, floor, maximum, remainder
from opwright.trace.context import TraceContext
from opwright.trace.lowerings.creation.constructors import chosen_dtype
from opwright.trace.lowerings.creation.random import DIGITS, fine_uniform, normal_in_place, random_words
from opwright.trace.table import lowers
from opwright.trace.value import Number, Value, make, scalar, to_torch


def _integers(
    context: TraceContext, size: Sequence[IndexLike], low: IndexLike, high: IndexLike, dtype: DType, generator: Any
) -> Value:
    span, shape = index(high) - low, context.shape(size)
    if not context.at_least(span, 1):
        raise RuntimeError("a random integer needs `low` to be less than `high`")
    least, most = dtype.limits
    if not dtype.is_float and not (context.at_least(low, int(least)) and context.at_least(int(most) + 1, high)):
        raise RuntimeError(f"the range from {context.hint(low)} to {context.hint(high)} is out of bounds for {dtype}")
    words = random_words(context, shape, generator)

    def element(i: Shape) -> Expr:
        a, b = (cast(word, UINT64) for word in words(i))
        if span.constant == 2**64:
            return cast(a << 32 | b, dtype)
        count = cast(scalar(span, INT64), UINT64) if span.constant is None else const(span.constant, UINT64)
        # A short range takes the top of a 96-bit product, which needs no division.
        is_short = context.at_least(2**32, span)
        offset = (a * count + (b * count >> 32)) >> 32 if is_short else remainder(a << 32 | b, count)
        return cast(cast(offset, INT64) + scalar(index(low), INT64), dtype)

    return make(context, shape, element, dtype)


@lowers("randint")
def randint(context: TraceContext, *given: Any, dtype: Any = None, generator: Any = None, **named: Any) -> Value:
    unnamed = [name for name in ("low", "high", "size") if name not in named]
    named = {"low": 0, **dict(zip(reversed(unnamed), reversed(given), strict=False)), **named}
    return _integers(context, named["size"], named["low"], named["high"], chosen_dtype(dtype, INT64), generator)


@lowers("randint_like")
def randint_like(x: Value, *bounds: Any, dtype: Any = None, **named: Any) -> Value:
    return randint(x.context, *bounds, size=x.shape, dtype=dtype or to_torch(x.dtype), **named)


@lowers("random")
def random(x: Value, *bounds: Any, generator: Any = None, **named: Any) -> Value:
    """Without an upper bound, up to the last of the consecutive integers that the dtype holds."""
    names = ["to"] if len(bounds) == 1 and "to" not in named else ["from", "to"]
    named = {"from": 0, "to": None, **dict(zip(names, bounds, strict=False)), **named}
    most = 2 ** DIGITS[x.dtype] if x.dtype.is_float else int(x.dtype.limits[1])
    high = most + 1 if named["to"] is None else named["to"]
    return _integers(x.context, x.shape, named["from"], high, x.dtype, generator)


def _require_positive(x: Value, name: str, number: Number) -> Expr:
    if not x.context.holds(scalar(number, FLOAT64) > 0):
        raise RuntimeError(f"expected {name} > 0")
    return scalar(number, x.dtype)


def _unit_exponential(u: Expr) -> Expr:
    half_step = 2.0 ** -(DIGITS[u.dtype] + 1)  # in place of zero, whose logarithm Gumbel noise takes
    return -el.log1p(-maximum(u, half_step))


@lowers("exponential", kinds="f")
def exponential(x: Value, lambd: Number = 1.0, *, generator: Any = None) -> Value:
    rate = _require_positive(x, "lambda", lambd)
    return fine_uniform(x, generator).map(lambda u: _unit_exponential(u) / rate, x.dtype)


@lowers("cauchy", kinds="f")
def cauchy(x: Value, median: Number = 0.0, sigma: Number = 1.0, *, generator: Any = None) -> Value:
    centre, width = scalar(median, x.dtype), _require_positive(x, "sigma", sigma)
    return fine_uniform(x, generator).map(lambda u: centre + width * el.tan((u - 0.5) * math.pi), x.dtype)


@lowers("log_normal", kinds="f")
def log_normal(x: Value, mean: Number = 1.0, std: Number = 2.0, *, generator: Any = None) -> Value:
    _require_positive(x, "std", std)
    return normal_in_place(x, mean, std, generator=generator).map(el.exp)


@lowers("geometric", kinds="iuf")
def geometric(x: Value, p: Number, *, generator: Any = None) -> Value:
    chance = scalar(p, FLOAT64)
    if not x.context.holds((chance > 0) & (chance < 1)):
        raise RuntimeError("geometric_ expects p to be in (0, 1)")

    def trials(u: Expr) -> Expr:
        return cast(floor(_unit_exponential(u) / -el.log1p(-scalar(p, u.dtype))) + 1, x.dtype.compute)

    return fine_uniform(x, generator).map(trials, x.dtype)
