"""Running the CPU's tests on another back end's kernels: each launch copies its tensors there and back."""

import ctypes

import pytest
import torch

from opwright.compiler import launcher
from opwright.ir.node import postorder
from opwright.ir.primitives import CHECKS
from opwright.ops import fused
from opwright.ops.calls import instance


def _span(shape, strides):
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


def _bytes_of(tensor):
    size = _span(tensor.shape, tensor.stride()) * tensor.element_size()
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


class OnOpenCL:
    """Stands for a tensor, in a buffer of exactly its size, so that Oclgrind sees any stray access."""

    device = "ocl"

    def __init__(self, shape, strides, dtype):
        from opwright.backends.opencl import devices, memory

        self.layout, self.owner = (shape, strides, dtype), devices.device(0)
        self.pool = memory.Pool(memory.arena_of(self.owner), max(1, _span(shape, strides) * dtype.itemsize))
        self.block = memory.Block(self.pool)

    def __del__(self):
        self.__dict__.pop("block", None)
        self.pool.release_idle()

    def data_ptr(self):
        return self.block.address

    def upload(self, data):
        import pyopencl

        pyopencl.enqueue_copy(self.owner.queue, self.block.buffer, data)

    def download(self, data):
        import pyopencl

        pyopencl.enqueue_copy(self.owner.queue, data, self.block.buffer)

    @staticmethod
    def wait():
        from opwright.backends.opencl import devices

        devices.device(0).synchronize()


class _Named:
    """A device that PyTorch need not know."""

    type, index = "ocl", 0


def _through_opencl(program, values, tensors, device, into=(), allocator=None):
    stand_ins = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors]
    launch = _ORIGINAL(program, values, stand_ins, _Named, into, lambda *layout: lambda: OnOpenCL(*layout))

    def staged(floats, *given):
        moved = [OnOpenCL(t.shape, t.stride(), t.dtype) for t in stand_ins]
        for there, here, like in zip(moved, given, stand_ins, strict=True):
            if like.numel() and not here.is_meta:
                there.upload(_bytes_of(here.as_strided(like.shape, like.stride())))
        results = launch(floats, *moved)
        OnOpenCL.wait()
        outputs = []
        for result in results:
            shape, strides, dtype = result.layout
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
            if outputs[-1].numel():
                result.download(_bytes_of(outputs[-1]))
        return _written_back(outputs, given, stand_ins, into)

    return staged


def _through_cuda(program, values, tensors, device, into=(), allocator=None):
    stand_ins = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors]
    launch = _ORIGINAL(program, values, stand_ins, torch.device("cuda", 0), into)

    def move(tensor, like, device):
        """With its strides and its distance from a multiple of 16 bytes."""
        if tensor.is_meta:
            return tensor
        skipped = tensor.storage_offset() % 16
        flat = tensor.detach().as_strided([_span(like.shape, like.stride())], [1])
        moved = torch.empty(skipped + len(flat), dtype=flat.dtype, device=device)[skipped:].copy_(flat)
        return moved.as_strided(like.shape, like.stride())

    has_checks = any(getattr(node, "primitive", None) in CHECKS for node in postorder([program]))
    rehearsal = has_checks and _ORIGINAL(program, values, stand_ins, device)

    def staged(floats, *given):
        try:
            rehearsal and rehearsal(floats, *given)
        except (IndexError, RuntimeError):
            pytest.skip("a failed check would end this process's use of the GPU")
        results = launch(floats, *(move(t, like, "cuda") for t, like in zip(given, stand_ins, strict=True)))
        outputs = [torch.empty_strided(r.shape, r.stride(), dtype=r.dtype, device="cpu").copy_(r) for r in results]
        return _written_back(outputs, given, stand_ins, into)

    return staged


def _written_back(outputs, given, stand_ins, into):
    for position, slot in enumerate(into):
        if slot is not None:
            given[slot].detach().as_strided(stand_ins[slot].shape, stand_ins[slot].stride()).copy_(outputs[position])
            outputs[position] = given[slot]
    return tuple(outputs)


_ORIGINAL = launcher.launcher_for


def stage_through(kernels):
    if kernels == "emulated-cuda":
        from cuda_emulation import emulate_on_the_host

        emulate_on_the_host()
    else:
        instance.launcher_for = fused.launcher_for = {"opencl": _through_opencl, "cuda": _through_cuda}[kernels]
