"""Matching a call of one of ATen's overloads with its entry in the operator table."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opwright.trace.table import OPERATORS, Lowering
from opwright.trace.torch_internals import Overload, schema_of


def own_lowering(overload: Overload) -> Lowering | None:
    """The entry under `name.overload`, for an overload whose signature is not that of the others of its name."""
    name, _, variant = overload.__name__.partition(".")
    return OPERATORS.get(f"{name}.{variant}") or OPERATORS.get(f"{name.removesuffix('_')}.{variant}")


def in_schema_order(
    overload: Overload, lowering: Lowering, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Every positional argument by position, defaults included, and the others by name unless they are defaults."""
    parameters = lowering.signature.parameters
    positional, named = [], {}
    for position, argument in enumerate(schema_of(overload).arguments):
        if position >= len(args) and argument.name not in kwargs:
            if argument.kwarg_only:
                continue
            if not argument.has_default_value():
                break  # the in-place form of an overload may have a default where this one has none
        value = args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
        is_keyword = argument.name in parameters and parameters[argument.name].kind is inspect.Parameter.KEYWORD_ONLY
        if not argument.kwarg_only and not is_keyword:
            positional.append(value)
        elif is_keyword or value is not argument.default_value:
            named[argument.name] = value
    return positional, named


def with_tensors_for_numbers(overload: Overload, args: Sequence[Any]) -> list[Any]:
    """The dispatcher hands over a Python number where a schema says Tensor, but few overloads take one back."""
    return [
        torch.tensor(_within_int64(value), device="cpu")
        if isinstance(value, int | float) and str(slot.type) == "Tensor"
        else value
        for value, slot in zip(args, schema_of(overload).arguments, strict=False)
    ]


def _within_int64(number: float) -> float:
    """An operand may be any uint64, such as a hash's multiplier, but `torch.tensor` takes none beyond int64."""
    return number - 2**64 if isinstance(number, int) and 2**63 <= number < 2**64 else number
