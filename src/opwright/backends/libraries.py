"""Calls of PyTorch's BLAS and of its convolutions."""

from collections.abc import Collection

import torch

from opwright.backends.interface import Invoke, TensorIn
from opwright.ir.convolutions import Side
from opwright.ir.kernel.steps import Convolve, Gemm, Strided
from opwright.ir.sizes import SizeValues


def bind_gemm(gemm: Gemm, values: SizeValues, widens: Collection[torch.dtype]) -> Invoke:
    return Invoke(_multiply, *(viewed(tensor, values) for tensor in (*gemm.operands, *gemm.results)), widens)


def bind_convolution(step: Convolve, values: SizeValues) -> Invoke:
    """The call gives a new tensor, laid out as the plan has it."""
    window, (shape, strides) = step.window, step.results[0].sizes(values)
    taps, stride, padding, dilation = ([n.evaluate(values) for n in setting] for setting in window.fields[:4])
    settings, aten = (stride, padding, dilation, False, [0] * len(taps), window.groups.evaluate(values)), torch.ops.aten

    def convolve(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        first, second, unread = first.float(), second.float(), first.new_empty(shape, dtype=torch.float32)
        with torch.autocast(first.device.type, enabled=False):
            if step.side is Side.IMAGE:
                result = aten.convolution_backward(second, unread, first, None, *settings, (True, False, False))[0]
            elif step.side is Side.WEIGHT:
                result = aten.convolution_backward(second, first, unread, None, *settings, (False, True, False))[1]
            else:
                result = aten.convolution(first, second, None, *settings)
        return result if result.stride() == strides else unread.as_strided(shape, strides).copy_(result)

    return Invoke(convolve, *(viewed(operand, values) for operand in step.operands))


def viewed(tensor: Strided, values: SizeValues) -> Invoke:
    """A launcher may be given any tensor that starts at the right address."""
    (shape, strides), start = tensor.sizes(values), tensor.start.evaluate(values)
    return Invoke(lambda t: t.detach().as_strided(shape, strides, t.storage_offset() + start), TensorIn(tensor.slot))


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
