"""What AOTAutograd writes in other operators, above all `torch._foreach_*`: optimizers fuse parameter by parameter."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from opwright.dynamo.torch_internals import private

_SAME_NAME = (
    "abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp lgamma log "
    "log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)
_FOR_ONE_TENSOR: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": torch.ops.aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}
_PACKED_SCALARS = {("addcdiv", "Tensor"), ("addcmul", "Tensor")}  # one tensor holds a scalar for each


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {private("fma"): lambda a, b, c: a * b + c}
    for name, function in _FOR_ONE_TENSOR.items():
        packet = getattr(torch.ops.aten, f"_foreach_{name}", None)
        for overload in packet.overloads() if packet else ():
            if not overload.endswith("out") and (name, overload) not in _PACKED_SCALARS:
                table[getattr(packet, overload)] = partial(_for_each, function)
    return table


def _for_each(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]
