"""The operators that take or give complex tensors. They are kept apart from the real ones, which the device runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import torch

from opwright.trace.complex import Complex, Form
from opwright.trace.lowerings.complex_numbers.scalars import Pair
from opwright.trace.table import OPERATORS, Autocast, Lowering

F = TypeVar("F", bound=Callable[..., Any])

COMPLEX_OPERATORS: dict[str, Lowering] = {}


def lowers(names: str, **traits: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in names.split():
            assert name not in COMPLEX_OPERATORS, f"{name} is lowered twice"
            COMPLEX_OPERATORS[name] = Lowering(function, **traits)
        return function

    return register


def extends(names: str) -> Callable[[F], F]:
    """Register `function(real_lowering, *args, **kwargs)`, with the signature and the traits of each real operator."""

    def register(function: F) -> F:
        for name in names.split():
            assert name not in COMPLEX_OPERATORS, f"{name} is lowered twice"
            real = OPERATORS[name]
            COMPLEX_OPERATORS[name] = replace(real, function=_given(function, real), autocast=Autocast.KEEP)
        return function

    return register


def _given(function: Callable[..., Any], real: Lowering) -> Callable[..., Any]:
    return wraps(real.function)(lambda *args, **kwargs: function(real, *args, **kwargs))


def is_complex(item: Any) -> bool:
    """Of an argument: a tensor, a number, an array or a dtype."""
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.kind == "c"
    if isinstance(item, torch.Tensor):
        return getattr(item, "form", Form.REAL) is not Form.REAL
    return (
        item.is_complex
        if isinstance(item, torch.dtype)
        else item is complex or isinstance(item, Complex | complex | Pair)
    )


def part_dtype(dtype: Any) -> Any:
    """A dtype argument, for a real lowering."""
    return torch.float64 if dtype is complex else dtype.to_real() if is_complex(dtype) else dtype
