"""Moving runs of bytes, which needs no kernel. Device addresses are those that `data_ptr()` gives."""

import ctypes
from typing import Any

from opwright.backends.opencl.devices import Device
from opwright.backends.opencl.drivers import bindings
from opwright.backends.opencl.memory import BUFFERS, HANDLE_SHIFT, OFFSET_MASK

_MOST_STAGED = 1 << 20  # bytes


def upload(device: Device, target: int, host: int, nbytes: int) -> None:
    """The host's memory may be changed as soon as this returns."""
    cl, buffer, data = bindings(), BUFFERS[target >> HANDLE_SHIFT], _host_bytes(host, nbytes)
    if nbytes > _MOST_STAGED:
        cl.enqueue_copy(device.queue, buffer, data, dst_offset=target & OFFSET_MASK)
        return
    # A blocking write waits for everything queued before it. Filling a new buffer does not.
    staged = cl.Buffer(device.context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
    cl.enqueue_copy(device.queue, buffer, staged, byte_count=nbytes, dst_offset=target & OFFSET_MASK)


def download(device: Device, host: int, source: int, nbytes: int) -> None:
    """Waits for the device, and raises the error of any check that failed on it."""
    buffer = BUFFERS[source >> HANDLE_SHIFT]
    bindings().enqueue_copy(device.queue, _host_bytes(host, nbytes), buffer, src_offset=source & OFFSET_MASK)
    device.raise_failed_check()


def copy(device: Device, target: int, source: int, nbytes: int) -> None:
    bindings().enqueue_copy(
        device.queue,
        BUFFERS[target >> HANDLE_SHIFT],
        BUFFERS[source >> HANDLE_SHIFT],
        byte_count=nbytes,
        src_offset=source & OFFSET_MASK,
        dst_offset=target & OFFSET_MASK,
    )


def fill(device: Device, target: int, pattern: bytes, nbytes: int) -> None:
    bindings().enqueue_fill_buffer(device.queue, BUFFERS[target >> HANDLE_SHIFT], pattern, target & OFFSET_MASK, nbytes)


def _host_bytes(address: int, nbytes: int) -> Any:
    return (ctypes.c_char * nbytes).from_address(address)
