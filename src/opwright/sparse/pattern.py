"""Where a matrix's blocks are, arranged once for products from either side."""

from typing import NamedTuple

import torch
from torch import Tensor


class Segments(NamedTuple):
    """The blocks of each block row in turn, or of each block column."""

    starts: Tensor  # where each one's blocks begin in the lists below
    counts: Tensor
    others: Tensor  # each block's other coordinate
    slots: Tensor | None  # each block's place among the values, unless they are in this order already


class Pattern(NamedTuple):
    """All int64. It is a plain tuple of tensors, so it passes to an op as it is."""

    rows: Tensor  # of each block, in the order of the values
    columns: Tensor
    by_row: Segments
    by_column: Segments


def pattern_of(rows: Tensor, columns: Tensor, block_rows: int, block_columns: int) -> Pattern:
    """The blocks must be in range, distinct, and sorted by row and then by column."""

    def segments(keys: Tensor, length: int, others: Tensor, slots: Tensor | None) -> Segments:
        counts = torch.bincount(keys, minlength=length)
        return Segments(counts.cumsum(0) - counts, counts, others, slots)

    order = columns.argsort(stable=True)
    by_row, by_column = segments(rows, block_rows, columns, None), segments(columns, block_columns, rows[order], order)
    return Pattern(rows, columns, by_row, by_column)


def transposed(pattern: Pattern) -> Pattern:
    """The pattern of the transposed matrix, whose values are `values.mT`."""
    return Pattern(pattern.columns, pattern.rows, pattern.by_column, pattern.by_row)
