"""The device that a session is asked for."""

import importlib
import warnings

import torch

from opwright.backends.selection import has_back_end, why_not
from opwright.graph.errors import mistake


def device_named(description: str | torch.device) -> torch.device:
    kind = str(description).partition(":")[0]
    if kind == "ipu_hw":
        warnings.warn(
            'there is no IPU back end, so this session runs on the CPU. Ask for "cpu" or "ocl".', stacklevel=3
        )
    if kind in ("cpu", "ipu_model", "ipu_hw"):
        return torch.device("cpu")
    if kind not in ("ocl", "cuda"):
        raise mistake(f'{description!r} is not a device. Use "cpu", "ocl" or "cuda", or a numbered one as in "ocl:1".')
    if kind == "cuda" and not torch.cuda.is_available():
        raise mistake('"cuda" needs an NVIDIA GPU and a CUDA build of PyTorch, and found none. Use "cpu" or "ocl".')
    if kind == "cuda" and not has_back_end(torch.device(description)):
        raise mistake(f'"cuda" is not available{why_not(torch.device(description))}.')
    if kind == "ocl":
        importlib.import_module("opwright.ocl")
    return torch.empty(0, device=description).device
