"""Showing a kernel any tensor as a buffer that holds its elements in order, from the start."""

from collections.abc import Sequence
from typing import Any

import torch

from opwright.backends.opencl import drivers
from opwright.backends.opencl.devices import Device, device
from opwright.backends.opencl.memory import BUFFERS, HANDLE_SHIFT, OFFSET_MASK, allocate
from opwright.backends.opencl.tensors import span
from opwright.errors import FREED_STORAGE, OpwrightError
from opwright.handwritten.parameters import Parameter
from opwright.ops.kernel_pair import memory_of
from opwright.ops.tensor_kinds import is_plain
from opwright.torch_internals import private


def device_for(tensors: Sequence[torch.Tensor]) -> Device:
    """The device of the `ocl` tensors, or the first if all are on the CPU."""
    index = None
    for tensor in tensors:
        where = tensor.device
        if where.type not in ("ocl", "cpu"):
            raise RuntimeError(f"an OpenCL kernel takes ocl and CPU tensors, but got one on {where}. Move it.")
        if not is_plain(tensor) or tensor.layout is not torch.strided or private("is_transformed")(tensor):
            raise OpwrightError(
                "an OpenCL kernel needs dense tensors that hold values. It cannot be part of an op's body, a trace or "
                "a torch.func transform: write an @op, and give it the kernel with register_kernel."
            )
        if where.type == "ocl":
            if index not in (None, where.index):
                raise RuntimeError(f"Expected all tensors to be on the same device, but found ocl:{index} and {where}")
            index = where.index
    return device(index or 0)


def own_buffer(tensor: torch.Tensor) -> Any:
    """None unless the tensor's own buffer will do."""
    address = tensor.data_ptr()
    if tensor.is_cpu or address & OFFSET_MASK or not address or not tensor.is_contiguous():
        return None
    is_whole = tensor.nbytes <= tensor.untyped_storage().nbytes()
    return BUFFERS[address >> HANDLE_SHIFT] if is_whole and not (tensor.is_neg() or tensor.is_conj()) else None


class Staged:
    """A copy of a view, or of a CPU tensor, on the device."""

    def __init__(self, opened: Device, tensor: torch.Tensor) -> None:
        reach = (tensor.storage_offset() + span(tensor.shape, tensor.stride())) * tensor.element_size()
        if tensor.numel() and reach > tensor.untyped_storage().nbytes():
            raise RuntimeError(FREED_STORAGE)
        self.tensor = tensor.data  # so that a write is no event for autograd
        self._before: torch.Tensor | None = None
        self._opened = opened
        if tensor.is_cpu or not tensor.numel():
            self._block = allocate(opened, tensor.nbytes)
            self.buffer = self._block.buffer
            if tensor.numel():
                drivers.bindings().enqueue_copy(opened.queue, self.buffer, _bytes(_dense(self.tensor)).numpy())
        else:
            self._copy = _empty_like(tensor).copy_(self.tensor)
            self.buffer = own_buffer(self._copy)

    def watch(self) -> None:
        """Write back only the elements that change, so that what is written through an overlapping view survives."""
        self._before = _empty_like(self.tensor).copy_(self.tensor)

    def write_back(self) -> None:
        tensor = self.tensor
        if not tensor.numel():
            return
        after = _empty_like(tensor) if tensor.is_cpu else self._copy
        if tensor.is_cpu:
            drivers.bindings().enqueue_copy(self._opened.queue, _bytes(after).numpy(), self.buffer)
        is_expanded = any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        # An input need not be marked const, and one on the CPU may lie in memory that is mapped read-only.
        if (is_expanded or tensor.is_cpu) and torch.equal(_bytes(after), _bytes(_dense(tensor))):
            return
        if is_expanded:
            raise RuntimeError("a kernel wrote to an expanded tensor, whose elements share memory. Clone it first.")
        if self._before is not None:
            after = torch.where((_bytes(after) != _bytes(self._before)).view(*tensor.shape, -1).any(-1), after, tensor)
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(after)


def with_buffers(device: Device, parameters: Sequence[Parameter], values: list[Any]) -> list[tuple[Staged, bool]]:
    """Put buffers in place of the tensors. Returns the copies that were made, and whether each may be written."""
    copies: dict[Any, Staged] = {}
    writable: dict[Any, torch.Tensor] = {}
    for n, parameter in enumerate(parameters):
        if parameter.takes_tensor:
            key = tensor = values[n]
            values[n] = own_buffer(tensor)
            if values[n] is None:  # a tensor that is given twice is still one buffer
                key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj()
                values[n] = (copies.get(key) or copies.setdefault(key, Staged(device, tensor))).buffer
            if not parameter.is_const:
                writable[n if key is tensor else key] = tensor
    for key, copy in copies.items():
        if key in writable and sum(memory_of(other) == memory_of(copy.tensor) for other in writable.values()) > 1:
            copy.watch()
    return [(copy, key in writable) for key, copy in copies.items()]


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


def _bytes(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
