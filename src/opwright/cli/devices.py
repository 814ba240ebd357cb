"""`opwright devices`."""

from argparse import ArgumentTypeError, Namespace

import torch

from opwright.runtime import cpu, disk_cache


def command(options: Namespace) -> str:
    """List the devices that ops are compiled for."""
    target, threads = cpu.host_target(), torch.get_num_threads()
    return (
        f"cpu  {target.cpu} ({target.triple}), {target.registers} vector registers of {8 * target.vector_bytes} bits, "
        f"{threads} thread{'s' * (threads != 1)}\n\n"
        f"Compiled kernels are kept in {disk_cache.directory()}"
    )


def parse_device(text: str) -> torch.device:
    if text.lower() not in ("cpu", "cpu:0"):
        raise ArgumentTypeError(f"there is no back end for the device {text!r}. The only device is cpu")
    return torch.device("cpu")
