"""Tensors made from numbers. They are on the op's device, whatever the body names."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.ir.dtypes import BOOL, INT64, DType
from opwright.ir.expressions import Expr, IndexValue, NotNegative, same_index
from opwright.ir.index import Index, IndexLike, Shape, ceil_div, flatten, index
from opwright.ir.primitives import cast, select, trunc
from opwright.trace.context import TraceContext, Unsupported
from opwright.trace.lowerings.elementwise.casts import as_step, clone, convert, detach
from opwright.trace.lowerings.elementwise.powers import float_power
from opwright.trace.lowerings.shapes.views import expand
from opwright.trace.table import Aliasing, lowers
from opwright.trace.value import Number, Value, from_torch, listed, make, promote, scalar, to_torch

_MOST_LISTED = 1024


def filled(context: TraceContext, size: Sequence[IndexLike], value: Value | Number, dtype: DType) -> Value:
    if isinstance(value, Value):
        if value.ndim:
            raise RuntimeError(
                f"a fill value must be a number or a 0-d tensor, not a tensor of {value.ndim} dimensions"
            )
        return expand(convert(value, dtype), size)
    if isinstance(value, Index) and dtype.is_integer:  # it changes from call to call, so its range is guarded
        least, most = map(int, dtype.limits)
        if not (context.at_least(value, least or -most) and context.at_least(most, value)):  # unsigned types wrap
            raise RuntimeError(f"value cannot be converted to type {dtype} without overflow")
    return make(context, context.shape(size), lambda _: cast(scalar(value, dtype), dtype), dtype)


def chosen_dtype(dtype: Any, default: DType) -> DType:
    return default if dtype is None else from_torch(dtype)


def _register_fills(name: str, value: int) -> None:
    def plain(context: TraceContext, *sizes: Any, size: Any = None, dtype: Any = None, **placement: Any) -> Value:
        return filled(
            context, listed(sizes) if size is None else size, value, chosen_dtype(dtype, context.default_dtype)
        )

    def like(x: Value, *, dtype: Any = None, **placement: Any) -> Value:
        return filled(x.context, x.shape, value, chosen_dtype(dtype, x.dtype))

    def new(x: Value, *sizes: Any, size: Any = None, dtype: Any = None, **placement: Any) -> Value:
        return filled(x.context, listed(sizes) if size is None else size, value, chosen_dtype(dtype, x.dtype))

    lowers(name)(plain)
    lowers(f"{name}_like")(like)
    lowers(f"new_{name}")(new)


_register_fills("zeros", 0)
_register_fills("ones", 1)
_register_fills("empty", 0)


@lowers("fill")
def fill(x: Value, value: Value | Number) -> Value:
    result = filled(x.context, x.shape, value, x.dtype)
    return result if isinstance(value, Value) else x.new(x.shape, lambda i: as_step(result.at(i), x.at(i)))


lowers("zero")(lambda x: fill(x, 0))


@lowers("copy")
def copy(x: Value, src: Value | Number, non_blocking: bool = False) -> Value:
    return (
        expand(convert(src, x.dtype), x.shape) if isinstance(src, Value) else filled(x.context, x.shape, src, x.dtype)
    )


@lowers("full")
def full(context: TraceContext, size: Any, fill_value: Value | Number, *, dtype: Any = None, **placement: Any) -> Value:
    # A 0-d tensor counts as a Python number of its kind.
    number = {"b": True, "f": 0.0}.get(fill_value.dtype.kind, 0) if isinstance(fill_value, Value) else fill_value
    return filled(context, size, fill_value, chosen_dtype(dtype, promote(context, [number])))


@lowers("full_like")
def full_like(x: Value, fill_value: Value | Number, *, dtype: Any = None, **placement: Any) -> Value:
    return filled(x.context, x.shape, fill_value, chosen_dtype(dtype, x.dtype))


@lowers("new_full")
def new_full(x: Value, size: Any, fill_value: Value | Number, *, dtype: Any = None, **placement: Any) -> Value:
    return filled(x.context, size, fill_value, chosen_dtype(dtype, x.dtype))


@lowers("scalar_tensor")
def scalar_tensor(context: TraceContext, s: Number, *, dtype: Any = None, **placement: Any) -> Value:
    return filled(context, (), s, chosen_dtype(dtype, context.default_dtype))


@lowers("as_tensor asarray", aliasing=Aliasing.SELF)
def as_tensor(context: TraceContext, data: Any, dtype: Any = None, device: Any = None, **placement: Any) -> Value:
    if isinstance(data, Value):
        data = clone(data) if placement.get("copy") else data
        return convert(data, chosen_dtype(dtype, data.dtype))
    if isinstance(data, np.ndarray | np.generic):
        dtype, data = dtype or f"torch.{data.dtype}", data.tolist()
    shape, items = [], [data]
    while items and isinstance(items[0], Sequence) and not isinstance(items[0], str):
        shape.append(len(items[0]))
        if any(not isinstance(item, Sequence) or len(item) != shape[-1] for item in items):
            raise ValueError(f"expected a sequence of length {shape[-1]} at dim {len(shape) - 1}")
        items = [inner for item in items for inner in item]
    if len(items) > _MOST_LISTED or any(isinstance(item, Value) for item in items):
        raise Unsupported(
            f"torch.tensor takes up to {_MOST_LISTED} plain numbers here. "
            "Use torch.stack for tensors, or make the tensor outside the op."
        )
    own = chosen_dtype(dtype, promote(context, items or [0.0]))
    numbers = [cast(cast(scalar(item, own), own), own.compute) for item in items] or [scalar(0, own)]
    extents = context.shape(shape)
    return make(context, extents, lambda i: pick(numbers, flatten(i, extents)), own)


def pick(numbers: Sequence[Expr], position: Index) -> Expr:
    if len(numbers) == 1:
        return numbers[0]
    half = len(numbers) // 2
    upper, lower = pick(numbers[half:], position - half), pick(numbers[:half], position)
    return select(NotNegative.build(position - half), upper, lower)


@lowers("tensor")
def tensor(context: TraceContext, data: Any, *, dtype: Any = None, **placement: Any) -> Value:
    return detach(as_tensor(context, data, dtype))


@lowers("new_tensor")
def new_tensor(x: Value, data: Any, *, dtype: Any = None, **placement: Any) -> Value:
    return tensor(x.context, data, dtype=dtype or f"torch.{x.dtype}")


@lowers("arange")
def arange(context: TraceContext, *bounds: Number, dtype: Any = None, **named: Any) -> Value:
    names = ["end"] if len(bounds) == 1 and "end" not in named else ["start", "end", "step"]
    given: dict[str, Any] = {"start": 0, "step": 1, **dict(zip(names, bounds, strict=False)), **named}
    start, end, step = given["start"], given["end"], context.static(given["step"])
    if any(isinstance(bound, Value) for bound in (start, end, step)):
        raise Unsupported("the length of this arange depends on data. Give its bounds as Python numbers or sizes.")
    own = chosen_dtype(dtype, promote(context, [start, end, step]))
    if own is BOOL:
        raise NotImplementedError("arange is not implemented for bool")
    if step == 0:
        raise RuntimeError("step must be nonzero")
    start, end, step = (
        int(n) if isinstance(n, float) and n.is_integer() and abs(n) < 2**53 else n for n in (start, end, step)
    )
    if all(isinstance(bound, int | Index) for bound in (start, end, step)):
        span = (index(end) - start) * (1 if step > 0 else -1)
        context.floor_div(span, abs(step))
        count, is_ordered = ceil_div(context.canonical(span), abs(step)), context.at_least(span, 0)
        wide = INT64
    else:
        steps = (context.static(end) - context.static(start)) / step
        if not math.isfinite(steps):
            raise RuntimeError("arange needs finite bounds")
        count, is_ordered, wide = index(math.ceil(steps)), steps >= 0, context.precise(own)
        if own is INT64:  # PyTorch counts in floats, and then steps in integers
            start, step, wide = int(context.static(start)), int(step), INT64
    if not is_ordered:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")

    def element(i: Shape) -> Expr:
        if wide is INT64:
            return cast(IndexValue.build(i[0] * step + start), own)
        return cast(scalar(i[0], wide) * step + scalar(start, wide), own)

    return make(context, context.shape([count]), element, own)


@lowers("linspace")
def linspace(
    context: TraceContext, start: Any, end: Any, steps: IndexLike, *, dtype: Any = None, **placement: Any
) -> Value:
    own, (count,) = chosen_dtype(dtype, context.default_dtype), context.shape([steps])
    wide = context.precise(own)
    first, last = (
        detach(filled(context, (), bound, wide)).at(()) if isinstance(bound, Value) else scalar(bound, wide)
        for bound in (start, end)
    )
    if own.is_integer:
        first, last = trunc(first), trunc(last)

    def element(i: Shape) -> Expr:
        if count.constant == 1:
            return cast(first, own)
        step = (last - first) / scalar(count - 1, wide)
        from_first, from_last = first + scalar(i[0], wide) * step, last - scalar(count - 1 - i[0], wide) * step
        return cast(select(NotNegative.build(i[0] - count // 2), from_last, from_first), own)

    return make(context, [count], element, own)


@lowers("logspace")
def logspace(
    context: TraceContext,
    start: Any,
    end: Any,
    steps: IndexLike,
    base: Number = 10.0,
    *,
    dtype: Any = None,
    **placement: Any,
) -> Value:
    own = chosen_dtype(dtype, context.default_dtype)
    exponents = linspace(context, start, end, steps, dtype=to_torch(context.precise(own)))
    return exponents.map(lambda exponent: cast(float_power(scalar(base, exponent.dtype), exponent), own), own)


@lowers("eye")
def eye(
    context: TraceContext, n: IndexLike, m: IndexLike | None = None, *, dtype: Any = None, **placement: Any
) -> Value:
    own = chosen_dtype(dtype, context.default_dtype)
    return make(context, context.shape([n, n if m is None else m]), lambda i: cast(same_index(*i), own), own)
