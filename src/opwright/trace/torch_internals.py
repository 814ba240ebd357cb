"""The private PyTorch names that reading ATen's schemas needs, and those that catch calls outside the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

Overload = torch._ops.OpOverload

_FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction  # `Function.apply` ends in its inherited `apply`
_CHECKPOINT: Any = getattr(torch.utils.checkpoint.checkpoint, "__wrapped__", lambda: None)
_CALLED_BY_WRAPPER = "__dynamo_disable"  # on `_CHECKPOINT`, where its wrapper keeps what it calls


def schema_of(overload: Overload) -> Any:
    return overload._schema


def is_dispatched(overload: Overload) -> bool:
    """TorchScript's operators on numbers and lists share ATen's names, but the dispatcher does not know them."""
    return torch._C._dispatch_has_kernel(overload.name())


def is_decomposed(overload: Overload) -> bool:
    """Whether PyTorch itself writes the overload in terms of others, before autograd sees it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(overload.name(), "CompositeImplicitAutograd") and not has_kernel(overload.name(), "CPU")


def divert_apply(handler: Callable[[Any, Callable[..., Any], Any, Any], Any]) -> None:
    """Have every `Function.apply` call `handler(function, original, args, kwargs)`."""

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(function, super(_FUNCTION_BASE, function).apply, args, kwargs)

    _FUNCTION_BASE.apply = classmethod(apply)


def divert_checkpoint(choose: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Have `checkpoint` call `choose(original)`. That also keeps it from importing Dynamo in the middle of a trace."""

    def original(*args: Any, **kwargs: Any) -> Any:
        return torch.compiler.disable(_CHECKPOINT)(*args, **kwargs)

    def diverted(function: Any, *args: Any, **kwargs: Any) -> Any:
        return choose(original)(function, *args, **kwargs)

    vars(_CHECKPOINT)[_CALLED_BY_WRAPPER] = diverted


def undivert() -> None:
    if "apply" in vars(_FUNCTION_BASE):
        del _FUNCTION_BASE.apply
    vars(_CHECKPOINT).pop(_CALLED_BY_WRAPPER, None)  # the wrapper makes its own again
