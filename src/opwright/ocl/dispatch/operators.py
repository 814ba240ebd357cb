"""Every operator that the compiler's table has, in its functional, in-place and `out=` forms."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from opwright.ocl.arguments.integers import marker_for
from opwright.ocl.arguments.placement import device_of
from opwright.ocl.arguments.schemas import (
    Operator,
    argument_at,
    functional_form,
    in_place_forms,
    is_factory,
    is_view,
    name_of,
    place_of,
    written,
)
from opwright.ocl.compiled import Compiled, ResultOrder
from opwright.ocl.dispatch.fallback import on_host, on_host_because
from opwright.ocl.dispatch.registry import ATEN, BY_HAND, DEVICE_KEY, EVERY_OPERATOR
from opwright.ocl.generators import with_generator
from opwright.ocl.plans import Args, Kwargs, Plan, planned
from opwright.ocl.torch_internals import entry_point
from opwright.ocl.writes import check_cast, resize_output
from opwright.trace.aten import is_lowered, lowered_overloads
from opwright.trace.table import OPERATORS
from opwright.trace.trees import tensors_of

# PyTorch writes these as an allocation and a fill or a copy, which need no new kernel.
_LEFT_TO_PYTORCH = ("empty", "zero", "ones", "full", "new_", "rand_", "randn", "scalar_tensor", "_to_copy", "clone")
_LEFT_WHOLE = frozenset("rand randint randint_like copy fill _unsafe_view lift lift_fresh_copy".split())
_ELEMENTWISE = frozenset(
    "native_dropout native_dropout_backward uniform normal_functional bernoulli exponential random "
    "hardswish hardswish_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward elu_backward "
    "softplus_backward mish_backward".split()
)
_IMAGE_WORDS = ("convolution", "pool", "upsample", "batch_norm", "group_norm", "_pad", "shuffle", "cat", "flip", "roll")
_MULTIPLIED_OUT = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0)


def register_table() -> None:
    for operator in lowered_overloads():
        name = _bare_name(operator)
        if is_view(operator) or name.startswith(_LEFT_TO_PYTORCH) or name in _LEFT_WHOLE:
            continue
        for form in (operator, *in_place_forms(operator)):
            if form not in BY_HAND and operator not in BY_HAND:
                ATEN.impl(form, entry_point(kernel_for(form, operator)), DEVICE_KEY)
    EVERY_OPERATOR.fallback(entry_point(_call_unregistered), DEVICE_KEY)


@cache
def kernel_for(operator: Operator, functional: Operator | None = None) -> Callable[..., Any]:
    """The table's kernel for an overload, or the fall-back for a call that it cannot do."""

    @cache  # a program uses few of the operators that are registered
    def compiled() -> Compiled:
        places = written(operator)
        return Compiled(
            partial(_compute, functional or operator, [place for place in places if isinstance(place, str)]),
            _layout_of(functional or operator),
            places,
            resizes=places != (0,),
            mark_integers=marker_for(operator),
            otherwise=partial(on_host_because, operator),
        )

    def plan(args: Args, kwargs: Kwargs) -> Plan:
        return compiled().plan(args, kwargs)

    place = place_of(operator, "generator") if torch.Tag.nondeterministic_seeded in operator.tags else None
    return planned(plan) if place is None else with_generator(planned(plan), place)


def _compute(functional: Operator, outputs: list[str], /, *args: Any, **kwargs: Any) -> Any:
    targets = [kwargs.pop(name) for name in outputs]
    if targets and place_of(functional, "dtype") == "dtype" and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    if functional is torch.ops.aten.pow.Tensor_Scalar and isinstance(args[1], float) and args[1] in _MULTIPLIED_OUT:
        args = (args[0], float(args[1]))
    return functional(*args, **kwargs)


def _layout_of(operator: Operator) -> ResultOrder:
    name = _bare_name(operator)
    lowering = OPERATORS.get(name.removeprefix("special_"))
    is_pointwise = torch.Tag.pointwise in operator.tags or (lowering is not None and lowering.is_pointwise)
    if (is_pointwise or name in _ELEMENTWISE) and not is_factory(operator):
        return ResultOrder.ELEMENTWISE
    if "flash_attention" in name:
        return ResultOrder.OWN
    return (
        ResultOrder.IMAGE
        if any(word in name for word in _IMAGE_WORDS) and "scat" not in name
        else ResultOrder.CONTIGUOUS
    )


def _bare_name(operator: Operator) -> str:
    return name_of(operator).partition("::")[2]


def _call_unregistered(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return _unregistered(operator)(*args, **kwargs)


@cache
def _unregistered(operator: Operator) -> Callable[..., Any]:
    """Most `out=` overloads are never called, so they are worked out when one is."""
    functional = functional_form(operator) if operator.namespace == "aten" else None
    if functional in BY_HAND:
        return partial(_through_temporaries, operator, functional)
    if functional is not None and is_lowered(functional):
        return kernel_for(operator, functional)
    return partial(on_host, operator)


def _through_temporaries(operator: Operator, functional: Operator, /, *args: Any, **kwargs: Any) -> Any:
    targets = [argument_at(place, args, kwargs) for place in written(operator)]
    device = device_of(targets, targets)
    kwargs = {name: value for name, value in kwargs.items() if name not in written(operator)}
    if is_factory(functional):
        kwargs |= {"dtype": targets[0].dtype, "device": device}
    for target, result in zip(targets, tensors_of(functional(*args, **kwargs)), strict=True):
        device_of([result], [target])
        check_cast(result.dtype, target.dtype)
        resize_output(target, result.shape).copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)
