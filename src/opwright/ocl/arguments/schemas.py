"""What an operator's schema says: which arguments it writes, and which overload computes the same without writing."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from opwright.backends.opencl.torch_internals import kernel_at
from opwright.ocl.torch_internals import private, schema_of

Operator = Any  # one overload of an operator
Place = int | str  # of an argument: its position, or its name if it is keyword-only

_COMPOSITE = "CompositeImplicitAutograd"
_PLACEMENT = ("dtype", "layout", "device", "pin_memory")


def overload(name: str) -> Operator:
    """From a name such as "add.Tensor", or one with a namespace."""
    namespace, _, rest = name.rpartition("::")
    packet, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), packet), variant or "default")


def name_of(operator: Operator) -> str:
    """Such as "aten::add", for every overload."""
    return schema_of(operator).name


@cache
def parameters(operator: Operator) -> dict[Place, torch.Argument]:
    return {a.name if a.kwarg_only else n: a for n, a in enumerate(schema_of(operator).arguments)}


@cache
def written(operator: Operator) -> tuple[Place, ...]:
    return tuple(place for place, a in parameters(operator).items() if a.alias_info and a.alias_info.is_write)


def argument_at(place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if isinstance(place, str):
        return kwargs.get(place)
    return args[place] if place < len(args) else None


def place_of(operator: Operator, name: str) -> Place | None:
    return next((place for place, a in parameters(operator).items() if a.name == name), None)


def is_view(operator: Operator) -> bool:
    returns = schema_of(operator).returns
    return torch.Tag.inplace_view in operator.tags or any(r.alias_info and not r.alias_info.is_write for r in returns)


def is_composite(operator: Operator) -> bool:
    """Whether PyTorch writes it with other operators, and differentiates those."""
    return private("has_kernel")(operator.name(), _COMPOSITE)


def decomposition_of(composite: Operator) -> Callable[..., Any]:
    return kernel_at(composite, _COMPOSITE)


def is_factory(operator: Operator) -> bool:
    return place_of(operator, "pin_memory") is not None


@cache
def functional_form(operator: Operator) -> Operator | None:
    """For an in-place or `out=` overload, the one that returns its results instead."""
    places, name = written(operator), name_of(operator).removeprefix("aten::")
    if places == (0,) and name.endswith("_"):
        name = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
    elif not places or not all(isinstance(place, str) for place in places):
        return None
    wanted = [(a.name, str(a.type)) for place, a in parameters(operator).items() if place == 0 or place not in places]
    for packet in filter(None, (getattr(torch.ops.aten, base, None) for base in (name, f"{name}_functional"))):
        for candidate in (getattr(packet, variant) for variant in packet.overloads()):
            own = [(a.name, str(a.type)) for a in parameters(candidate).values()]
            if is_factory(candidate):
                own = [pair for pair in own if pair[0] not in _PLACEMENT]
            if own == wanted and not written(candidate) and private("is_dispatched")(candidate.name()):
                return candidate
    return None


def in_place_forms(functional: Operator) -> list[Operator]:
    """Those that reach a device, and are not broken into other operators before."""
    name = name_of(functional).removeprefix("aten::").removesuffix("_functional")
    packet = getattr(torch.ops.aten, f"__i{name[2:]}" if name.startswith("__") else f"{name}_", None)
    forms = (
        [getattr(packet, variant) for variant in packet.overloads()]
        if packet is not None and hasattr(packet, "overloads")
        else []
    )
    reaching = [form for form in forms if _reaches_device(form) and written(form) == (0,)]
    return [form for form in reaching if functional_form(form) is functional]


def _reaches_device(operator: Operator) -> bool:
    return private("is_dispatched")(operator.name()) and not is_composite(operator)
