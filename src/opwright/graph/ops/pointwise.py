"""Ops on each element. They broadcast and promote as PyTorch's do, and a name that ends in `_` updates in place."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from opwright.graph import dtypes
from opwright.graph.errors import mistake
from opwright.graph.recording import assign, compute, value_of
from opwright.graph.tensor import Tensor, constant

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # PyTorch has no arithmetic for these


def operands(*items: Any) -> list[Any]:
    """Host data becomes a constant, of the tensors' dtype if that is a float. Numbers stay as they are."""
    like = next((item.dtype for item in items if isinstance(item, Tensor) and item.dtype.is_floating_point), None)
    if any(isinstance(item, tuple) and item and isinstance(item[0], Tensor) for item in items):
        raise mistake("an operand is a tuple of tensors, such as a call gives. Unpack it: `y, = graph.call(x)`.")
    return [item if isinstance(item, Tensor | int | float) else constant(item, like) for item in items]


def _unary(name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda t: compute(name, function, value_of(t))


def _binary(name: str, function: Callable[..., torch.Tensor]) -> Callable[[Any, Any], Tensor]:
    def traced(*pair: Any) -> torch.Tensor:
        unsigned = [x.dtype for x in pair if getattr(x, "dtype", None) in _UNSIGNED]
        a, b = (x.long() if getattr(x, "dtype", None) in _UNSIGNED else x for x in pair)
        result = function(a, b)
        return result.to(unsigned[0]) if unsigned and result.dtype is torch.int64 else result

    def op(lhs: Any, rhs: Any) -> Tensor:
        has_tensor = isinstance(lhs, Tensor) or isinstance(rhs, Tensor)
        return compute(name, traced, *operands(lhs if has_tensor else constant(lhs), rhs))

    return op


def in_place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda t, *args, **kwargs: assign(t, op(t, *args, **kwargs))


def _on_tensors(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *pair: function(*(x if isinstance(x, torch.Tensor) else torch.full((), x) for x in pair))


def _divide(a: Any, b: Any) -> torch.Tensor:
    is_float = any(x.is_floating_point() if isinstance(x, torch.Tensor) else isinstance(x, float) for x in (a, b))
    return a / b if is_float else torch.div(a, b, rounding_mode="trunc")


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
    return cast(fmod(add(t, increment), modulus), t.dtype)


add_, sub_, mul_, div_ = map(in_place, (add, sub, mul, div))
exp_, relu_, gelu_, geluerf_, swish_ = map(in_place, (exp, relu, gelu, geluerf, swish))
scaled_add_, increment_mod_ = in_place(scaled_add), in_place(increment_mod)
