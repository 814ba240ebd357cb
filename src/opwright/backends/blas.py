"""Matrix products by PyTorch's BLAS."""

from collections.abc import Collection

import torch

from opwright.backends.interface import Invoke, TensorIn
from opwright.ir.kernel.library_calls import Gemm, Matrices
from opwright.ir.sizes import SizeValues


def bind_gemm(gemm: Gemm, values: SizeValues, widens: Collection[torch.dtype]) -> Invoke:
    def geometry(matrices: Matrices) -> tuple[list[int], list[int], int]:
        shape, strides = ([n.evaluate(values) for n in part] for part in (matrices.shape, matrices.strides))
        return shape, strides, matrices.start.evaluate(values)

    geometries = list(map(geometry, gemm))

    def multiply(*tensors: torch.Tensor) -> None:
        left, right, result = (
            tensor.detach().as_strided(shape, strides, tensor.storage_offset() + start)
            for tensor, (shape, strides, start) in zip(tensors, geometries, strict=True)
        )
        _multiply(left, right, result, widens)

    return Invoke(multiply, *(TensorIn(matrices.slot) for matrices in gemm))


def _multiply(left: torch.Tensor, right: torch.Tensor, result: torch.Tensor, widens: Collection[torch.dtype]) -> None:
    """16-bit operands are summed in float32."""
    kinds = {left.dtype, right.dtype}
    if len(kinds) == 1 and left.dtype in widens:
        torch.bmm(left, right, result.dtype, out=result)
    elif kinds == {torch.bfloat16, torch.float32} and torch.bfloat16 in widens:
        # A float32 is very nearly the sum of two bfloat16s, and two products of those are several times faster.
        wide = left if left.dtype is torch.float32 else right
        high = wide.bfloat16()
        low = (wide - high).nan_to_num_(0, 0, 0).bfloat16()
        first, second = ((part, right) if wide is left else (left, part) for part in (high, low))
        torch.bmm(*first, result.dtype, out=result)
        result += torch.bmm(*second, result.dtype, out=torch.empty_like(result)).nan_to_num_(0, 0, 0)
    else:
        torch.bmm(left.to(result.dtype), right.to(result.dtype), out=result)
