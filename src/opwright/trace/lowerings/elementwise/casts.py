"""Changes of type, and operators that only copy."""

from typing import Any

import torch

from opwright.ir import primitives as p
from opwright.ir.dtypes import DTYPES, DType, Float8
from opwright.ir.expressions import Expr
from opwright.trace.table import Aliasing, lowers
from opwright.trace.value import Value, from_torch

_METHODS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool"}
_METHODS |= {"long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8"}
_CHANNELS_LAST = {torch.channels_last: 4, torch.channels_last_3d: 5}


def convert(x: Value, dtype: DType) -> Value:
    """A cast that the body asks for rounds at once, even to a 16-bit float."""
    return x if x.dtype is dtype else x.map(lambda a: p.cast(a, dtype), dtype)


def widened(x: Value) -> Value:
    """The same numbers under the name of the type that they are computed in."""
    return convert(x, x.dtype.compute)


def labelled(x: Value, dtype: DType) -> Value:
    """As `dtype`, but a 16-bit float is not rounded until it leaves the op."""
    return with_float8_rounded(Value(x.context, convert(x, dtype.compute).definition, dtype))


def rounded(x: Value) -> Value:
    """With no more digits than its dtype holds, as if it had been written to memory."""
    return x if x.definition.dtype is x.dtype else x.map(lambda a: p.cast(a, x.dtype))


def with_float8_rounded(x: Value) -> Value:
    """An 8-bit float never carries spare digits from one operator to the next: its rounding is what it is used for."""
    if not isinstance(x.dtype, Float8):
        return x
    result, patches = rounded(x), x.context.patches
    if x.definition in patches:
        patches[result.definition] = patches[x.definition]
    return result


def _cast_method(dtype: DType) -> Any:
    return lambda x, memory_format=None: convert(x, dtype)


for _method, _name in _METHODS.items():
    lowers(_method, aliasing=Aliasing.SELF)(_cast_method(DTYPES[_name]))
lowers("type_as", aliasing=Aliasing.SELF)(lambda x, other: convert(x, other.dtype))
lowers("cpu cuda ocl", aliasing=Aliasing.SELF)(lambda x, *placement, **named: x)


@lowers("to type", aliasing=Aliasing.SELF)
def to(x: Value, *args: Any, **kwargs: Any) -> Value:
    """The device is the op's own, whatever the body names."""
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, torch.dtype | type | Value):
            x = convert(x, argument.dtype if isinstance(argument, Value) else from_torch(argument))
        elif isinstance(argument, str) and argument.startswith("torch."):
            x = convert(x, from_torch(torch.empty(0).type(argument).dtype))
    return clone(x) if kwargs.get("copy") else x


@lowers("_to_copy")
def to_copy(x: Value, *, dtype: Any = None, memory_format: Any = None, **placement: Any) -> Value:
    return clone(x if dtype is None else convert(x, from_torch(dtype)), memory_format)


@lowers("clone")
def clone(x: Value, memory_format: Any = None) -> Value:
    is_kept = memory_format in (None, torch.preserve_format)
    return Value(x.context, x.definition, x.dtype) if is_kept else contiguous(x, memory_format)


@lowers("contiguous", aliasing=Aliasing.MAYBE)
def contiguous(x: Value, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    if memory_format not in _CHANNELS_LAST:
        return x.map(p.row_major) if memory_format is torch.contiguous_format else clone(x)
    if x.ndim != _CHANNELS_LAST[memory_format]:
        raise RuntimeError(f"required rank {_CHANNELS_LAST[memory_format]} tensor to use {memory_format}")
    laid = x.new([x.shape[0], *x.shape[2:], x.shape[1]], lambda i: p.row_major(x.at([i[0], i[-1], *i[1:-1]])))
    return laid.view(x.shape, lambda i: [i[0], *i[2:], i[1]])


@lowers("detach data", aliasing=Aliasing.VIEW)
def detach(x: Value) -> Value:
    return x.map(p.detach) if x.dtype.is_float else x


def as_step(value: Expr, x: Expr) -> Expr:
    """`value`, as a step function of `x`: it has a gradient, and that is zero."""
    return p.with_gradient_of(value, p.floor(x)) if x.dtype.is_float else value


lowers("convert_element_type")(lambda x, dtype: to_copy(x, dtype=dtype))
