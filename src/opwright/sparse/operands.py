"""Checks a dense operand of any rank, and brings it to the two dimensions and one dtype that the products take."""

import torch
from torch import Tensor

from opwright.sparse.pattern import Pattern
from opwright.sparse.products import linear, sparse_times_dense


def matrix_times(values: Tensor, pattern: Pattern, shape: tuple[int, int], dense: Tensor) -> Tensor:
    """`matrix @ dense`, for `dense` of (K,) or (..., K, N)."""
    rank = dense.ndim
    if rank == 0 or dense.shape[-2 if rank > 1 else 0] != shape[1]:
        raise _wrong_inner_dimension(dense, shape[1], "second last" if rank > 1 else "only", shape)
    values, dense, _ = _in_one_dtype(values, dense, None)
    if rank == 2:
        return sparse_times_dense(values, dense, pattern)
    if rank == 1:
        return sparse_times_dense(values, dense.unsqueeze(1), pattern).squeeze(1)
    columns = dense.movedim(-2, 0)
    result = sparse_times_dense(values, columns.flatten(1), pattern)
    return result.unflatten(1, columns.shape[1:]).movedim(0, -2).contiguous()


def times_transpose(values: Tensor, pattern: Pattern, shape: tuple[int, int], x: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ matrix.T + bias`, for `x` of (..., K)."""
    rank = x.ndim
    if rank == 0 or x.shape[-1] != shape[1]:
        raise _wrong_inner_dimension(x, shape[1], "last", shape)
    values, x, bias = _in_one_dtype(values, x, bias)
    if rank == 2:
        return linear(values, x, bias, pattern)
    rows = x.unsqueeze(0) if rank == 1 else x.flatten(0, -2)
    return linear(values, rows, bias, pattern).view(*x.shape[:-1], shape[0])


def _wrong_inner_dimension(dense: Tensor, inner: int, which: str, shape: tuple[int, int]) -> RuntimeError:
    return RuntimeError(
        f"The sparse matrix takes {inner} features to {shape[0]}, so the {which} dimension of the dense operand "
        f"must be {inner}, but its shape is {tuple(dense.shape)}."
    )


def _in_one_dtype(values: Tensor, dense: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """As in a dense product, autocast lowers every float but float64, and nothing else is converted."""
    if dense.layout is not torch.strided:
        raise TypeError(f"The other operand of a sparse matrix must be dense, but it is {dense.layout}.")
    device = "cpu" if dense.is_cpu else dense.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        values, dense = _lowered(values, dtype), _lowered(dense, dtype)
        bias = None if bias is None else _lowered(bias, dtype)
    if dense.dtype != values.dtype:
        raise RuntimeError(
            f"The sparse matrix is {values.dtype}, but the dense operand is {dense.dtype}. Convert one with .to()."
        )
    if bias is not None and bias.dtype != values.dtype:
        raise RuntimeError(f"The sparse matrix is {values.dtype}, but the bias is {bias.dtype}.")
    return values, dense, bias


def _lowered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor
