"""Every private PyTorch name that the `torch.compile` back end uses."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from opwright.errors import OpwrightError

NAMES = {
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "fma": "torch._inductor.inductor_prims:fma",
    "min_cut": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "overload": "torch._ops:OpOverload",
}


@cache
def private(key: str) -> Any:
    module, name = NAMES[key].split(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise OpwrightError(
            f"PyTorch {torch.__version__} has no {module}.{name}, which the torch.compile back end needs. "
            "Use a release that Opwright supports."
        ) from None


def schema_of(target: Any) -> torch.FunctionSchema | None:
    """None for anything but an operator's overload."""
    return target._schema if isinstance(target, private("overload")) else None


def taking_a_list(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """AOTAutograd then hands over its only references to the arguments, so each is freed after its last use."""

    def boxed(arguments: list[Any]) -> Any:
        return function(arguments)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def formula_of(number: Any) -> Any:
    """A symbolic number as a SymPy expression, or as an int if it is known. This adds no guard."""
    if not isinstance(number, torch.SymInt):
        return number
    return int(number.node.expr) if number.node.expr.is_number else number.node.expr


def example_of(number: Any) -> Any:
    """A number's value in the call that is being compiled, or None if it depends on data. This adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number
