"""`element_wise_op`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from opwright.handwritten.element_wise_kernels import ElementWiseOpKernel, apply, pair_for

__all__ = ["ElementWiseOpKernel", "element_wise_op"]


def element_wise_op(cls: type[ElementWiseOpKernel], args: Sequence[Any], x: torch.Tensor) -> torch.Tensor:
    """Apply the operator that `cls(*args)` describes to each element of `x`. The result is differentiable once."""
    if is_dynamo_compiling():
        from opwright.handwritten.under_compile import element_wise_in_graph

        return element_wise_in_graph(cls, args, x)
    return apply(pair_for(cls, args), x)
