"""Write a PyTorch operator once, as PyTorch code, and get fused forward and backward kernels."""

import importlib
from types import ModuleType

from opwright.errors import CheckError, OpwrightError, TraceError
from opwright.library.activations import cube, leaky_relu
from opwright.ops.check import check
from opwright.ops.op import op
from opwright.runtime.counters import cache_info

__all__ = ["CheckError", "OpwrightError", "TraceError", "cache_info", "check", "cube", "leaky_relu", "op"]


def __getattr__(name: str) -> ModuleType:
    if name in ("collectives", "sharded"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
