"""Ops on each element. They broadcast and promote as PyTorch's do, and a name that ends in `_` updates in place."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from opwright.graph import dtypes
from opwright.graph.errors import mistake
from opwright.graph.recording import assign, compute, value_of
from opwright.graph.tensor import Tensor, constant

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # PyTorch has no arithmetic for these
_MODULAR = ("add", "sub", "mul", "equal")  # which give the same bits in int64 as in uint64


def operands(*items: Any) -> list[Any]:
    """Host data becomes a constant, of the tensors' dtype if that is a float. Numbers stay as they are."""
    like = next((item.dtype for item in items if isinstance(item, Tensor) and item.dtype.is_floating_point), None)
    if any(isinstance(item, tuple) and item and isinstance(item[0], Tensor) for item in items):
        raise mistake("an operand is a tuple of tensors, such as a call gives. Unpack it: `y, = graph.call(x)`.")
    plain = (item.item() if isinstance(item, np.generic) else item for item in items)
    return [item if isinstance(item, Tensor | int | float) else constant(item, like) for item in plain]


def _unary(name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda t: compute(name, function, value_of(t))


def _binary(name: str, function: Callable[..., torch.Tensor]) -> Callable[[Any, Any], Tensor]:
    def traced(*pair: Any) -> torch.Tensor:
        kinds = [x.dtype for x in pair if isinstance(x, torch.Tensor)]
        if not any(kind in _UNSIGNED for kind in kinds):
            return function(*pair)
        if torch.uint64 in kinds and (name not in _MODULAR or any(map(_is_float, pair))):
            raise ValueError(f"uint64 has only {', '.join(_MODULAR)}, with integers. Use ops.cast.")
        result = function(*(x.long() if getattr(x, "dtype", None) in _UNSIGNED else x for x in pair))
        is_unsigned = result.dtype is torch.int64 and not any(kind.is_signed for kind in kinds)
        return result.to(max(kinds, key=lambda kind: kind.itemsize)) if is_unsigned else result

    def op(lhs: Any, rhs: Any) -> Tensor:
        if name in ("add", "sub", "mul", "div") and (isinstance(lhs, bool) or isinstance(rhs, bool)):
            raise mistake(f"{name} got a bool. `==` is identity: compare values with ops.equal, or write 0 or 1.")
        has_tensor = isinstance(lhs, Tensor) or isinstance(rhs, Tensor)
        return compute(name, traced, *operands(lhs if has_tensor else constant(lhs), rhs))

    return op


def in_place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda t, *args, **kwargs: assign(t, op(t, *args, **kwargs))


def _on_tensors(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A number takes the dtype that it would have in `tensor + number`."""
    return lambda a, b: function(
        *(x if isinstance(x, torch.Tensor) else torch.full((), x, dtype=(a + b).dtype) for x in (a, b))
    )


def _is_float(x: Any) -> bool:
    return x.is_floating_point() if isinstance(x, torch.Tensor) else isinstance(x, float)


def _divide(a: Any, b: Any) -> torch.Tensor:
    return a / b if _is_float(a) or _is_float(b) else torch.div(a, b, rounding_mode="trunc")


abs, negate, sign = _unary("abs", torch.abs), _unary("negate", torch.neg), _unary("sign", torch.sign)
ceil, floor, sqrt = _unary("ceil", torch.ceil), _unary("floor", torch.floor), _unary("sqrt", torch.sqrt)
exp, log = _unary("exp", torch.exp), _unary("log", torch.log)
sin, cos, tanh = _unary("sin", torch.sin), _unary("cos", torch.cos), _unary("tanh", torch.tanh)
relu, sigmoid, swish = _unary("relu", torch.relu), _unary("sigmoid", torch.sigmoid), _unary("swish", F.silu)
gelu, geluerf = _unary("gelu", lambda x: F.gelu(x, approximate="tanh")), _unary("geluerf", F.gelu)
isnan, isinf, isfinite = _unary("isnan", torch.isnan), _unary("isinf", torch.isinf), _unary("isfinite", torch.isfinite)
logical_not, identity = _unary("logical_not", torch.logical_not), _unary("identity", torch.clone)

add, sub, mul = _binary("add", operator.add), _binary("sub", operator.sub), _binary("mul", operator.mul)
div, pow, fmod = _binary("div", _divide), _binary("pow", torch.pow), _binary("fmod", _on_tensors(torch.fmod))
equal, greater = _binary("equal", operator.eq), _binary("greater", operator.gt)
greater_equal = _binary("greater_equal", operator.ge)
logical_and = _binary("logical_and", _on_tensors(torch.logical_and))
logical_or = _binary("logical_or", _on_tensors(torch.logical_or))
_larger, _smaller = _binary("maximum", _on_tensors(torch.maximum)), _binary("minimum", _on_tensors(torch.minimum))


def maximum(*ts: Any) -> Tensor:
    return _larger(maximum(*ts[:-1]), ts[-1]) if len(ts) > 1 else ts[0]


def minimum(*ts: Any) -> Tensor:
    return _smaller(minimum(*ts[:-1]), ts[-1]) if len(ts) > 1 else ts[0]


def where(condition: Tensor, lhs: Any, rhs: Any) -> Tensor:
    return compute("where", torch.where, value_of(condition), *operands(lhs, rhs))


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    low, high = None if min == -math.inf else min, None if max == math.inf else max
    return identity(t) if low is high is None else compute("clip", torch.clamp, value_of(t), low, high)


def cast(t: Tensor, data_type: Any) -> Tensor:
    return compute("cast", lambda x: x.to(dtypes.dtype.as_dtype(data_type).as_pytorch()), value_of(t))


def scaled_add(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    """`a * X + b * Y`, in the dtype of `X`."""
    return compute("scaled_add", lambda x, y, a, b: (a * x + b * y).to(x.dtype), value_of(X), value_of(Y), a, b)


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """`(t + increment) % modulus`, in the dtype of `t`."""
    wide = cast(t, dtypes.int64) if value_of(t).dtype.is_int else t  # the sum may not fit
    return cast(fmod(add(wide, increment), modulus), t.dtype)


add_, sub_, mul_, div_ = map(in_place, (add, sub, mul, div))
exp_, relu_, gelu_, geluerf_, swish_ = map(in_place, (exp, relu, gelu, geluerf, swish))
scaled_add_, increment_mod_ = in_place(scaled_add), in_place(increment_mod)
