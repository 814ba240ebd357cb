"""Every private PyTorch name that the device uses or replaces, so that a new release can break only this file."""

import sys
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import torch
import torch.utils.backend_registration

from opwright.errors import OpwrightError
from opwright.torch_internals import hide_from_dynamo

NAMES = {
    "set_up_backend": "utils.backend_registration._setup_privateuseone_for_python_backend",
    "backend_name": "_C._get_privateuse1_backend_name",
    "hooks_base": "_C._acc.PrivateUse1Hooks",
    "guard_base": "_C._acc.DeviceGuard",
    "device_types": "_C._autograd.DeviceType",
    "run_backward": "autograd._engine_run_backward",
    "run_backward_in_graph": "autograd.graph._engine_run_backward",
    "is_dispatched": "_C._dispatch_has_kernel",
    "operator_names": "_C._dispatch_get_all_op_names",
    "destroy_library": "library.Library._destroy",
    "has_kernel": "_C._dispatch_has_kernel_for_dispatch_key",
    "takes_numbers_as_tensors": "_C._should_allow_numbers_as_tensors",
    "without_keys": "_C._ExcludeDispatchKeyGuard",
    "swap_bytes": "UntypedStorage._byteswap",
    "set_conjugate": "_C._set_conj",
    "set_negative": "_C._set_neg",
    "format_values": "_tensor_str._tensor_str",
    "compile_with_inductor": "_TorchCompileInductorWrapper.__call__",
    "foreach_adam": "optim.adam._multi_tensor_adam",
    "foreach_sgd": "optim.sgd._multi_tensor_sgd",
    "foreach_add": "_foreach_add_",
    "accelerator_synchronize": "_C._accelerator_synchronizeDevice",
    "accelerator_has_allocator": "_C._accelerator_isAllocatorInitialized",
    "accelerator_empty_cache": "_C._accelerator_emptyCache",
    "accelerator_statistics": "_C._accelerator_getDeviceStats",
    "accelerator_reset_peaks": "_C._accelerator_resetPeakStats",
    "accelerator_reset_totals": "_C._accelerator_resetAccumulatedStats",
    "accelerator_memory": "_C._accelerator_getMemoryInfo",
}


@cache
def private(key: str) -> Any:
    """The name's first value, even after `replace`."""
    try:
        return getattr(*_owner_and_name(key))
    except AttributeError:
        message = f"PyTorch {torch.__version__} has no torch.{NAMES[key]}. Use a release that Opwright supports."
        raise OpwrightError(message) from None


def replace(key: str, new: Callable[..., Any]) -> None:
    private(key)
    setattr(*_owner_and_name(key), entry_point(new))


def entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """For each function that PyTorch or a user calls. At a graph break, Dynamo would compile it as the user's own."""
    if code := getattr(function.func if isinstance(function, partial) else function, "__code__", None):
        hide_from_dynamo(code)
    return function


def _owner_and_name(key: str) -> tuple[Any, str]:
    *path, name = NAMES[key].split(".")
    # `torch.optim` hides its modules.
    return sys.modules.get(".".join(["torch", *path])) or reduce(getattr, path, torch), name


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def forget_dispatch(operator: Any) -> None:
    """While it traces, PyTorch remembers which key an operator's kernel came from."""
    operator._dispatch_cache.clear()
