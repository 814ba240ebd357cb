"""Launching a kernel whose arguments are more than the device takes. `codegen/c/abi.py` gives their layout."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from opwright.backends.numbers import c_kernel
from opwright.backends.opencl import drivers
from opwright.backends.opencl.devices import Device
from opwright.backends.opencl.memory import BUFFERS, HANDLE_SHIFT, OFFSET_MASK, allocate
from opwright.ir.sizes import SizeValues
from opwright.runtime.launch_plan import KernelLaunch

# Takes a flat tuple of positions and buffers, and the structure of numbers if that comes by value.
Enqueue = Callable[[tuple[Any, ...], bytes | None], None]

_ALIGNMENT = 64


def with_packed_arguments(
    enqueue: Enqueue, device: Device, kernel: KernelLaunch, values: SizeValues, position: int
) -> tuple[Callable[..., None], list[int]]:
    """A launch that also takes the addresses of the packed buffers, and where each lies among them.

    The parameters that it adds start at `position`.
    """
    cl, uses = drivers.bindings(), [kernel.buffers[slot] for slot in c_kernel(kernel).packed]
    sizes = [use.span.evaluate(values) * use.dtype.size for use in uses]
    *places, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    copy = partial(cl.enqueue_copy, device.queue)

    def launch(numbered: tuple[Any, ...], numbers: bytes, addresses: Sequence[int]) -> None:
        structure = cl.Buffer(device.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=numbers)
        if not addresses:
            enqueue((*numbered, position, structure), None)
            return
        block = allocate(device, total)
        own = [(BUFFERS[address >> HANDLE_SHIFT], address & OFFSET_MASK) for address in addresses]
        for (buffer, offset), size, place in zip(own, sizes, places, strict=True):
            copy(block.buffer, buffer, byte_count=size, src_offset=offset, dst_offset=place)
        enqueue((*numbered, position, block.buffer, position + 1, structure), None)
        for (buffer, offset), size, place, use in zip(own, sizes, places, uses, strict=True):
            if use.is_written:
                copy(buffer, block.buffer, byte_count=size, src_offset=place, dst_offset=offset)

    return launch, places
