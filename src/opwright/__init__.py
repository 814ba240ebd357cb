"""Write a PyTorch operator once, as PyTorch code, and get fused forward and backward kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from opwright.errors import CheckError, OpwrightError, TraceError
from opwright.library.activations import cube, leaky_relu, swiglu
from opwright.library.losses import cross_entropy
from opwright.library.normalisation import rms_norm
from opwright.library.pairwise import chamfer_distance, distance_matrix, gaussian_kernel_product, knn, nearest_neighbour
from opwright.library.proxy import autograd_proxy
from opwright.library.quantisation import quantise_fpx, quantise_fpx_grad, quantise_fpx_ste
from opwright.library.recurrences import gated_delta_rule, selective_scan
from opwright.ops.check import check
from opwright.ops.kernel_pair import Saved
from opwright.ops.op import op
from opwright.ops.scan import scan
from opwright.runtime.counters import cache_info

if TYPE_CHECKING:
    from opwright.handwritten import CLKernel, ElementWiseOpKernel, element_wise_op

__all__ = [
    "CLKernel",
    "CheckError",
    "ElementWiseOpKernel",
    "OpwrightError",
    "Saved",
    "TraceError",
    "autograd_proxy",
    "cache_info",
    "chamfer_distance",
    "check",
    "cross_entropy",
    "cube",
    "distance_matrix",
    "element_wise_op",
    "gated_delta_rule",
    "gaussian_kernel_product",
    "knn",
    "leaky_relu",
    "nearest_neighbour",
    "op",
    "quantise_fpx",
    "quantise_fpx_grad",
    "quantise_fpx_ste",
    "rms_norm",
    "scan",
    "selective_scan",
    "swiglu",
]


def __getattr__(name: str) -> Any:
    if name in ("CLKernel", "ElementWiseOpKernel", "element_wise_op"):
        return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.handwritten"), name))
    if name in ("collectives", "graph", "sharded", "sparse"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
