"""A block-sparse matrix that is prepared once and multiplied many times."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opwright.sparse.blocks import Blocks, blocks_of, check_dtype, sorted_blocks
from opwright.sparse.operands import matrix_times, times_transpose
from opwright.sparse.pattern import Pattern, Segments, transposed


class StaticSparseMatrix:
    """A sparse matrix with a fixed pattern, for either side of `@`.

    `matrix` is a block COO, 2-D COO, BSR, CSR, BSC or CSC tensor. Its blocks are copied to `.values`, a dense tensor
    of (blocks, block height, block width).
    """

    def __init__(self, matrix: Tensor) -> None:
        blocks = blocks_of(matrix)
        check_dtype(matrix.dtype)
        self.values, self._pattern, self._shape = blocks.values, blocks.pattern(), blocks.shape

    @property
    def shape(self) -> torch.Size:
        """In elements."""
        return torch.Size(self._shape)

    @property
    def indices(self) -> Tensor:
        """The block row and block column of each of `values`, as (2, blocks)."""
        return torch.stack([self._pattern.rows, self._pattern.columns])

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def T(self) -> "StaticSparseMatrix":
        """The transpose, which shares these values."""
        return matrix_over(self.values.mT, transposed(self._pattern), (self._shape[1], self._shape[0]))

    @property
    def matrix(self) -> Tensor:
        """A copy as a block COO tensor."""
        return self._blocks().to_block_coo()

    def to_dense(self) -> Tensor:
        return self._blocks().to_dense()

    def to(self, *args: Any, **kwargs: Any) -> "StaticSparseMatrix":
        """The matrix in another dtype or on another device, with the arguments of `Tensor.to`."""
        values = self.values.to(*args, **kwargs)
        check_dtype(values.dtype)
        return matrix_over(values, _moved(self._pattern, values.device), self._shape)

    def __matmul__(self, rhs: Tensor) -> Tensor:
        if not isinstance(rhs, Tensor):
            return NotImplemented
        matrix = self._beside(rhs)
        return matrix_times(matrix.values, matrix._pattern, self._shape, rhs)

    def __rmatmul__(self, lhs: Tensor) -> Tensor:
        return _linear(lhs, self.T) if isinstance(lhs, Tensor) else NotImplemented

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """For modules that read a layer's `.weight`. It also turns PyTorch's transformers from their dense kernel."""
        # Never matmul: torch.compile sends both `a @ b` and `b @ a` here with the tensor first.
        return _linear(*args, **(kwargs or {})) if func is torch.nn.functional.linear else NotImplemented

    def __repr__(self) -> str:
        count, height, width = self.values.shape
        return f"StaticSparseMatrix(shape={self._shape}, block_size={height, width}, blocks={count}, {self.dtype})"

    def _beside(self, dense: Tensor) -> "StaticSparseMatrix":
        return self if self.values.device == dense.device else self.to(dense.device)

    def _blocks(self) -> Blocks:
        grid = len(self._pattern.by_row.counts), len(self._pattern.by_column.counts)
        return sorted_blocks(self.indices, self.values, grid)


def matrix_over(values: Tensor, pattern: Pattern, shape: tuple[int, int]) -> StaticSparseMatrix:
    """A matrix that shares these tensors."""
    matrix = object.__new__(StaticSparseMatrix)
    matrix.values, matrix._pattern, matrix._shape = values, pattern, shape
    return matrix


def _linear(input: Tensor, weight: StaticSparseMatrix, bias: Tensor | None = None) -> Tensor:
    if not isinstance(input, Tensor) or not isinstance(weight, StaticSparseMatrix):
        return NotImplemented
    weight = weight._beside(input)
    return times_transpose(weight.values, weight._pattern, weight._shape, input, bias)


def _moved(pattern: Pattern, device: torch.device) -> Pattern:
    def moved(segments: Segments) -> Segments:
        return Segments._make(None if part is None else part.to(device) for part in segments)

    return Pattern(pattern.rows.to(device), pattern.columns.to(device), moved(pattern.by_row), moved(pattern.by_column))
