"""Work that is left to one of PyTorch's libraries, in place of a kernel."""

from typing import NamedTuple

from opwright.ir.index import Index, Shape


class Matrices(NamedTuple):
    slot: int
    shape: Shape  # batch, rows, columns
    strides: Shape
    start: Index


class Gemm(NamedTuple):
    left: Matrices
    right: Matrices
    result: Matrices

    @property
    def slots(self) -> list[int]:
        return list(dict.fromkeys(matrices.slot for matrices in self))
