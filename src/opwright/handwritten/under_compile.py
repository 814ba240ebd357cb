"""`element_wise_op` inside `torch.compile`. Dynamo itself imports this module, and traces `element_wise_in_graph`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from opwright.handwritten.element_wise_kernels import ElementWiseOpKernel, apply, pair_for
from opwright.ops.kernel_pair import KernelPair
from opwright.torch_internals import as_constant, from_constant

_PAIRS: list[KernelPair] = []


def element_wise_in_graph(cls: type[ElementWiseOpKernel], args: Sequence[Any], x: torch.Tensor) -> torch.Tensor:
    constants = [guard_scalar(arg) if type(arg) in (int, float) else as_constant(arg) for arg in args]
    return _run(_number_of(cls, *constants), x)


@torch.compiler.assume_constant_result
def _number_of(cls: type[ElementWiseOpKernel], *constants: Any) -> int:
    if (pair := pair_for(cls, tuple(map(from_constant, constants)))) not in _PAIRS:
        _PAIRS.append(pair)
    return _PAIRS.index(pair)


@torch.compiler.allow_in_graph
def _run(number: int, x: torch.Tensor) -> torch.Tensor:
    return apply(_PAIRS[number], x)
