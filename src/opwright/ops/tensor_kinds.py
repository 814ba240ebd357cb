"""Which tensors a kernel can take."""

from collections.abc import Sequence

import torch

from opwright.errors import OpwrightError
from opwright.torch_internals import private

_BASE_FUNCTION = torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


class NoBackEnd(OpwrightError):
    """The tensors are of a kind that no kernel can read."""

    def __init__(self, kind: str) -> None:
        super().__init__(f"Opwright has no back end for {kind}")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read the tensor's memory."""
    has_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and tensor.is_cpu
    return has_memory and not any(private(test)(tensor) for test in ("is_functional", "is_legacy_batched"))


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a warm call may pass it to a kernel just as it is."""
    if tensor.layout is not torch.strided or tensor.is_nested or not is_plain(tensor) or result_class([tensor]):
        return False
    return not (tensor.is_neg() or private("is_zero_tensor")(tensor) or private("is_transformed")(tensor))


def result_class(tensors: Sequence[torch.Tensor]) -> type[torch.Tensor] | None:
    """The subclass that PyTorch would give results, if it would give one."""
    kinds = (type(tensor) for tensor in tensors if type(tensor) is not torch.Tensor)
    return next((kind for kind in kinds if getattr(kind.__torch_function__, "__func__", None) is _BASE_FUNCTION), None)


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    if torch.jit.is_tracing():
        raise NoBackEnd("torch.jit.trace")
    for tensor in tensors:
        if tensor.device.type not in ("cpu", "meta"):
            raise NoBackEnd(f"the device {tensor.device.type}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise NoBackEnd("sparse or nested tensors")
        if _overrides_operators(type(tensor)):
            raise NoBackEnd(f"the tensor subclass {type(tensor).__name__}")
    devices = {tensor.device.type for tensor in tensors if tensor.ndim or tensor.is_meta}
    if len(devices) > 1:
        raise RuntimeError("Expected all tensors to be on the same device, but found at least two: cpu and meta")
    return torch.device(devices.pop() if devices else "cpu")


def _overrides_operators(kind: type[torch.Tensor]) -> bool:
    if kind.__module__.startswith(("torch._subclasses", "opwright")):  # these only stand for plain tensors
        return False
    function = getattr(kind.__torch_function__, "__func__", _BASE_FUNCTION)
    return function is not _BASE_FUNCTION or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
