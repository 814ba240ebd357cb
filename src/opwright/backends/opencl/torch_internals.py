"""The private PyTorch names that make a tensor on a device that is written in Python."""

from functools import cache, partial, reduce
from typing import Any

import torch

from opwright.errors import OpwrightError

NAMES = {
    "bare_tensor": "_C._acc.create_empty_tensor",
    "storage_at": "_C._construct_storage_from_data_pointer",
    "swap_memory": "UntypedStorage._swap_data_ptr_",
    "reinterpret": "_C._dynamo.guards._reinterpret_tensor",
    "wrapper_subclass": "Tensor._make_wrapper_subclass",
    "make_subclass": "Tensor._make_subclass",
    "without_dispatch": "_C._DisableTorchDispatch",
    "backend_name": "_C._get_privateuse1_backend_name",
}
# PyTorch 2.11 cannot change a storage's memory, so tensors are slower to make and storages cannot be resized.
CAN_SWAP_MEMORY = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


@cache
def private(key: str) -> Any:
    try:
        return reduce(getattr, NAMES[key].split("."), torch)
    except AttributeError:
        message = f"PyTorch {torch.__version__} has no torch.{NAMES[key]}. Use a release that Opwright supports."
        raise OpwrightError(message) from None


def kernel_at(operator: Any, key: str) -> Any:
    """Calls the kernel that an operator has for one dispatch key, whatever its arguments' own keys are."""
    return partial(operator._op_dk, getattr(torch.DispatchKey, key))
