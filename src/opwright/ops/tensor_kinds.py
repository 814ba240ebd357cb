"""Which tensors a kernel can take."""

from collections.abc import Sequence

import torch

from opwright.backends.selection import has_back_end, why_not
from opwright.errors import OpwrightError
from opwright.torch_internals import private

_BASE_FUNCTION = torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
_CPU = torch.device("cpu")


class NoBackEnd(OpwrightError):
    """The tensors are of a kind that no kernel can read."""

    def __init__(self, kind: str) -> None:
        super().__init__(f"Opwright has no back end for {kind}")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a kernel may read the tensor's memory."""
    has_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and has_back_end(tensor.device)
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
        if not (tensor.is_meta or has_back_end(tensor.device)):
            raise NoBackEnd(f"the device {tensor.device.type}{why_not(tensor.device)}")
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise NoBackEnd("sparse or nested tensors")
        if _overrides_operators(type(tensor)):
            raise NoBackEnd(f"the tensor subclass {type(tensor).__name__}")
    return shared_device(tensors)


def shared_device(tensors: Sequence[torch.Tensor]) -> torch.device:
    """As in PyTorch, a 0-d tensor on the CPU goes with any device."""
    devices = list(dict.fromkeys(tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu))
    if len(devices) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two: {devices[0]} and {devices[1]}"
        )
    return devices[0] if devices else _CPU


def draw_seed(device: torch.device) -> torch.Tensor:
    """From the device's own generator. An OpenCL kernel takes it from the host, by value."""
    if device.type != "ocl":
        return torch.randint(-(2**63), 2**63 - 1, (), device=device)
    from opwright.backends.opencl import devices

    return torch.randint(-(2**63), 2**63 - 1, (), device="cpu", generator=devices.device(device.index or 0).generator)


def _overrides_operators(kind: type[torch.Tensor]) -> bool:
    if kind.__module__.startswith(("torch._subclasses", "opwright")):  # these only stand for plain tensors
        return False
    function = getattr(kind.__torch_function__, "__func__", _BASE_FUNCTION)
    return function is not _BASE_FUNCTION or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
