"""The device that a call runs on."""

from collections.abc import Sequence

import torch


def device_of(tensors: Sequence[torch.Tensor], targets: Sequence[torch.Tensor] = ()) -> torch.device:
    """As on CUDA, a 0-d CPU tensor may be read beside the device's, and any other mixture is an error."""
    own = next((tensor.device for tensor in tensors if tensor.device.type == "ocl"), torch.device("ocl", 0))
    for tensor in (*targets, *(tensor for tensor in tensors if tensor.ndim or not tensor.is_cpu)):
        if tensor.device != own:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {own} and "
                f'{tensor.device}! Move one with .to("{own}").'
            )
    return own
