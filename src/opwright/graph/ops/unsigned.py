"""Arithmetic on uint16, uint32 and uint64, which PyTorch can store and convert but hardly compute with.

It is done in int64, which holds every uint16 and uint32. For uint64 that gives the right bits of a sum or a product,
and whatever depends on order has a form of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Function = Callable[..., torch.Tensor]

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGN_BIT = -(2**63)


def is_float(x: Any) -> bool:
    return x.is_floating_point() if isinstance(x, torch.Tensor) else isinstance(x, float)


def widened(function: Function, for_uint64: Function | None = None) -> Function:
    """`function`, for unsigned operands too. Integers come back unsigned unless an operand was signed.

    `for_uint64` takes and gives the bits of uint64 values as int64. It is needed where the sign bit matters.
    """

    def traced(*operands: Any) -> torch.Tensor:
        kinds = [x.dtype for x in operands if isinstance(x, torch.Tensor)]
        if not any(kind in _UNSIGNED for kind in kinds):
            return function(*operands)
        if any(map(is_float, operands)):
            floats = [kind for kind in kinds if kind.is_floating_point]
            return function(*(_cast(x, _widest(floats or [torch.float32])) for x in operands))
        is_signed, chosen = any(kind.is_signed for kind in kinds), function
        if torch.uint64 in kinds and for_uint64:
            if is_signed or any(isinstance(x, int) and x < 0 for x in operands):
                raise ValueError("no dtype holds both uint64 and signed integers. Use ops.cast on one of them.")
            chosen = for_uint64
        result = chosen(*(_bits(x) if isinstance(x, int) else _cast(x, torch.int64) for x in operands))
        return result.to(_widest(kinds)) if result.dtype is torch.int64 and not is_signed else result

    return traced


def ordered(function: Function) -> Function:
    """`widened`, for a function that compares its operands or picks among them."""
    return widened(function, partial(_in_order, function))


def quotient(a: Any, b: Any) -> torch.Tensor:
    """Of two uint64. Half of `a` fits in int64, and twice that half's quotient is at most 1 too small."""
    a, b = (x.long() if isinstance(x, torch.Tensor) else torch.full((), x) for x in (a, b))
    half = (a >> 1) & ~_SIGN_BIT
    estimate = torch.where(b < 0, 0, torch.div(half, b, rounding_mode="trunc") << 1)
    return estimate + _in_order(torch.ge, a - estimate * b, b)


def remainder(a: Any, b: Any) -> torch.Tensor:
    """Of two uint64."""
    return a - quotient(a, b) * b


def _in_order(function: Function, *operands: Any) -> torch.Tensor:
    """Flipping the sign bit maps the order of uint64 onto that of int64."""
    wide = (x.long() if isinstance(x, torch.Tensor) else x for x in operands)
    result = function(*(x if x is None else x ^ _SIGN_BIT for x in wide))
    return result ^ _SIGN_BIT if result.dtype is torch.int64 else result


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in _UNSIGNED else x


def _bits(number: int) -> int:
    return number - 2**64 if 2**63 <= number < 2**64 else number


def _widest(kinds: list[torch.dtype]) -> torch.dtype:
    return max(kinds, key=lambda kind: kind.itemsize)
