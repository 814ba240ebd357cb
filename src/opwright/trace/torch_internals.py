"""The private PyTorch names that reading ATen's schemas needs."""

from typing import Any

import torch

Overload = torch._ops.OpOverload


def schema_of(overload: Overload) -> Any:
    return overload._schema


def is_dispatched(overload: Overload) -> bool:
    """TorchScript's operators on numbers and lists share ATen's names, but the dispatcher does not know them."""
    return torch._C._dispatch_has_kernel(overload.name())


def is_decomposed(overload: Overload) -> bool:
    """Whether PyTorch itself writes the overload in terms of others, before autograd sees it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(overload.name(), "CompositeImplicitAutograd") and not has_kernel(overload.name(), "CPU")
