"""Ops on each element. They broadcast and promote as PyTorch's do, and a name that ends in `_` updates in place."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from opwright.graph import dtypes
from opwright.graph.building.recording import assign, compute, value_of
from opwright.graph.core.graphs import Tensor
from opwright.graph.core.tensors import constant
from opwright.graph.errors import mistake
from opwright.graph.ops.unsigned import is_float, ordered, quotient, remainder, widened


def operands(*items: Any) -> list[Any]:
    """Host data becomes a constant, of the tensors' dtype if that is a float. Numbers stay as they are."""
    like = next((item.dtype for item in items if isinstance(item, Tensor) and item.dtype.is_floating_point), None)
    if any(isinstance(item, tuple) and item and isinstance(item[0], Tensor) for item in items):
        raise mistake("an operand is a tuple of tensors, such as a call gives. Unpack it: `y, = graph.call(x)`.")
    plain = (item.item() if isinstance(item, np.generic) else item for item in items)
    return [item if isinstance(item, Tensor | int | float) else constant(item, like) for item in plain]


def factor(value: Any, like: Tensor) -> Any:
    """A whole number is an int beside an integer tensor, which arithmetic in floats would round."""
    return int(value) if like.dtype.is_int and isinstance(value, float) and value.is_integer() else value


def _unary(name: str, function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda t: compute(name, function, value_of(t))


def _binary(name: str, function: Callable[..., torch.Tensor]) -> Callable[[Any, Any], Tensor]:
    def op(lhs: Any, rhs: Any) -> Tensor:
        if name in ("add", "sub", "mul", "div") and (isinstance(lhs, bool) or isinstance(rhs, bool)):
            raise mistake(f"{name} got a bool. `==` is identity: compare values with ops.equal, or write 0 or 1.")
        has_tensor = isinstance(lhs, Tensor) or isinstance(rhs, Tensor)
        return compute(name, function, *operands(lhs if has_tensor else constant(lhs), rhs))

    return op


def in_place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda t, *args, **kwargs: assign(t, op(t, *args, **kwargs))


def _on_tensors(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A number takes the dtype that it would have in `tensor + number`."""
    return lambda a, b: function(
        *(x if isinstance(x, torch.Tensor) else torch.full((), x, dtype=(a + b).dtype) for x in (a, b))
    )


def _divide(a: Any, b: Any) -> torch.Tensor:
    return a / b if is_float(a) or is_float(b) else torch.div(a, b, rounding_mode="trunc")


abs, negate = _unary("abs", widened(torch.abs, torch.clone)), _unary("negate", widened(torch.neg))
sign = _unary("sign", widened(torch.sign, lambda x: (x != 0).long()))
ceil, floor, sqrt = _unary("ceil", torch.ceil), _unary("floor", torch.floor), _unary("sqrt", torch.sqrt)
exp, log = _unary("exp", torch.exp), _unary("log", torch.log)
sin, cos, tanh = _unary("sin", torch.sin), _unary("cos", torch.cos), _unary("tanh", torch.tanh)
relu = _unary("relu", widened(torch.relu, torch.clone))
sigmoid, swish = _unary("sigmoid", torch.sigmoid), _unary("swish", F.silu)
gelu, geluerf = _unary("gelu", lambda x: F.gelu(x, approximate="tanh")), _unary("geluerf", F.gelu)
isnan, isinf, isfinite = _unary("isnan", torch.isnan), _unary("isinf", torch.isinf), _unary("isfinite", torch.isfinite)
logical_not, identity = _unary("logical_not", widened(torch.logical_not)), _unary("identity", torch.clone)

add, sub = _binary("add", widened(operator.add)), _binary("sub", widened(operator.sub))
mul, pow = _binary("mul", widened(operator.mul)), _binary("pow", widened(torch.pow))
div, fmod = _binary("div", widened(_divide, quotient)), _binary("fmod", widened(_on_tensors(torch.fmod), remainder))
equal, greater = _binary("equal", widened(operator.eq)), _binary("greater", ordered(operator.gt))
greater_equal = _binary("greater_equal", ordered(operator.ge))
logical_and = _binary("logical_and", widened(_on_tensors(torch.logical_and)))
logical_or = _binary("logical_or", widened(_on_tensors(torch.logical_or)))
_larger = _binary("maximum", ordered(_on_tensors(torch.maximum)))
_smaller = _binary("minimum", ordered(_on_tensors(torch.minimum)))


def maximum(*ts: Any) -> Tensor:
    return _larger(maximum(*ts[:-1]), ts[-1]) if len(ts) > 1 else ts[0]


def minimum(*ts: Any) -> Tensor:
    return _smaller(minimum(*ts[:-1]), ts[-1]) if len(ts) > 1 else ts[0]


def where(condition: Tensor, lhs: Any, rhs: Any) -> Tensor:
    def select(condition: torch.Tensor, *choices: Any) -> torch.Tensor:
        return widened(lambda a, b: torch.where(condition.bool(), a, b))(*choices)

    return compute("where", select, value_of(condition), *operands(lhs, rhs))


def clip(t: Tensor, min: float = -math.inf, max: float = math.inf) -> Tensor:
    low, high = None if min == -math.inf else min, None if max == math.inf else max
    return identity(t) if low is high is None else compute("clip", ordered(torch.clamp), value_of(t), low, high)


clamp = clip


def cast(t: Tensor, data_type: Any) -> Tensor:
    return compute("cast", lambda x: x.to(dtypes.dtype.as_dtype(data_type).as_pytorch()), value_of(t))


def scaled_add(X: Tensor, Y: Tensor, a: float | Tensor = 1.0, b: float | Tensor = 1.0) -> Tensor:
    """`a * X + b * Y`, in the dtype of `X`."""
    combine, tensors = widened(lambda x, y, a, b: a * x + b * y), (value_of(X), value_of(Y))
    return compute("scaled_add", lambda x, *rest: combine(x, *rest).to(x.dtype), *tensors, factor(a, X), factor(b, X))


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    """`(t + increment) % modulus`, in the dtype of `t`."""
    is_narrow = value_of(t).dtype.is_int and t.dtype != dtypes.uint64  # so the sum may not fit
    total = add(cast(t, dtypes.int64) if is_narrow else t, factor(increment, t))
    return cast(fmod(total, factor(modulus, t)), t.dtype)


add_, sub_, mul_, div_ = map(in_place, (add, sub, mul, div))
exp_, relu_, gelu_, geluerf_, swish_ = map(in_place, (exp, relu, gelu, geluerf, swish))
scaled_add_, increment_mod_ = in_place(scaled_add), in_place(increment_mod)
