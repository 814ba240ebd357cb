"""Which function runs each of PyTorch's operators on the device."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opwright.ocl.arguments.schemas import Operator, overload
from opwright.ocl.torch_internals import entry_point

F = TypeVar("F", bound=Callable[..., Any])

DEVICE_KEY, AUTOGRAD_KEY = "PrivateUse1", "AutogradPrivateUse1"
ATEN = torch.library.Library("aten", "IMPL")
EVERY_OPERATOR = torch.library.Library("_", "IMPL")
BY_HAND: set[Operator] = set()  # the table's kernels are not used for these


def implements(names: str) -> Callable[[F], F]:
    """Register a function under space-separated overload names, such as "sort.stable".

    PyTorch leaves out arguments that have their default values, and may pass a Python number for a tensor.
    """

    def register(function: F) -> F:
        for name in names.split():
            implement(overload(name), function)
        return function

    return register


def implement(operator: Operator, function: Callable[..., Any]) -> None:
    assert operator not in BY_HAND, f"{operator} is implemented twice"
    BY_HAND.add(operator)
    ATEN.impl(operator, entry_point(function), DEVICE_KEY)


def implement_composite(operator: Operator, function: Callable[..., Any]) -> None:
    """The function also runs above autograd, which then differentiates the operators that it calls."""
    for key in DEVICE_KEY, AUTOGRAD_KEY:
        ATEN.impl(operator, entry_point(function), key)
