"""`clamp`, `fmax` and `fmin`, whose gradients at a tie and at a NaN depend on the release of PyTorch."""

import torch

from opwright.ir import primitives as p
from opwright.ir.expressions import Expr
from opwright.ir.primitives import eq, is_nan, select
from opwright.trace.table import lowers, pointwise
from opwright.trace.value import Number, Value

# Before, a tie's gradient was all the first operand's. Since, two tensors share it, and a tie with a number has none.
_SHARES_TIES = bool(torch.__version__ >= "2.14")


@pointwise("fmax")
def fmax(x: Expr, other: Expr) -> Expr:
    value = select((x >= other) | is_nan(other), x, other)
    return p.with_gradient_of(value, p.maximum(x, other)) if _SHARES_TIES and x.dtype.is_float else value


@pointwise("fmin")
def fmin(x: Expr, other: Expr) -> Expr:
    value = select((x <= other) | is_nan(other), x, other)
    return p.with_gradient_of(value, p.minimum(x, other)) if _SHARES_TIES and x.dtype.is_float else value


@lowers("clamp clip", is_pointwise=True)
def clamp(x: Value, min: Value | Number | None = None, max: Value | Number | None = None) -> Value:
    if min is None and max is None:
        raise RuntimeError("torch.clamp: at least one of 'min' or 'max' must not be None")
    return _clamp(x, min, max, by_tensors=isinstance(min, Value) or isinstance(max, Value))


lowers("clamp_min", is_pointwise=True)(lambda x, min: clamp(x, min, None))
lowers("clamp_max", is_pointwise=True)(lambda x, max: clamp(x, None, max))


@pointwise(operands=3)
def _clamp(x: Expr, min: Expr | None = None, max: Expr | None = None, *, by_tensors: bool) -> Expr:
    value = x if min is None else p.maximum(x, min)
    value = value if max is None else p.minimum(value, max)
    if not x.dtype.is_float:
        return value
    if not _SHARES_TIES:
        return p.with_gradient_of(value, _keeping_ties(x, min, max))
    if not by_tensors:
        above = x if min is None else select(x > min, x, 0)
        return p.with_gradient_of(value, above if max is None else select(x < max, above, 0))
    return value if min is None or max is None else p.with_gradient_of(value, _sharing_ties(x, min, max))


def _keeping_ties(x: Expr, min: Expr | None, max: Expr | None) -> Expr:
    """At a bound the gradient is all `x`'s, and at a NaN it is nobody's."""
    if min is not None and max is not None:
        bound = select((x > max) | (max < min), max, select((x < min) & (min < max), min, 0))
        return select((x >= min) & (x <= max), x, bound)
    if min is not None:
        return select(x >= min, x, select(x < min, min, 0))
    assert max is not None
    return select(x <= max, x, select(x > max, max, 0))


def _sharing_ties(x: Expr, min: Expr, max: Expr) -> Expr:
    """At a bound the gradient is half `x`'s, unless the bounds are equal."""
    tied = select(eq(x, min), min, select(eq(x, max), max, x))
    inside = select(min < max, (x + tied) * 0.5, x)
    outside = select(min <= max, select(x < min, min, max), 0)
    return select(max < min, max, select((x < min) | (x > max), outside, inside))
