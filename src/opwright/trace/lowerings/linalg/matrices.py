"""Triangles, diagonals and blocks."""

from collections.abc import Sequence

from opwright.ir import primitives as p
from opwright.ir.expressions import TRUE, Expr, NotNegative, same_index
from opwright.ir.index import ZERO, IndexLike, Shape, index, total
from opwright.ir.primitives import select
from opwright.trace.lowerings.creation.constructors import filled
from opwright.trace.lowerings.elementwise.casts import contiguous
from opwright.trace.lowerings.reductions.aggregates import sum_over
from opwright.trace.lowerings.shapes import slices
from opwright.trace.lowerings.shapes.joins import cat
from opwright.trace.lowerings.shapes.padding import constant_pad
from opwright.trace.lowerings.shapes.views import at_least, flatten, movedim, reshape
from opwright.trace.table import Autocast, lowers
from opwright.trace.value import Number, Value, normalise_dim


def _triangle(x: Value, sign: int, diagonal: IndexLike) -> Value:
    if x.ndim < 2:
        raise RuntimeError("tril and triu: the input must have at least 2 dimensions")
    for side in (1, -1):
        if x.context.at_least(index(diagonal) * side, 2**62):  # the difference below might overflow
            diagonal = (x.shape[-1] + x.shape[-2]) * side
    return x.new(x.shape, lambda i: select(NotNegative.build((i[-1] - i[-2] - diagonal) * sign), x.at(i), 0))


triu = lowers("triu")(lambda x, diagonal=0: _triangle(x, 1, diagonal))
tril = lowers("tril")(lambda x, diagonal=0: _triangle(x, -1, diagonal))


@lowers("trace", autocast=Autocast.FLOAT32)
def trace(x: Value) -> Value:
    if x.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {x.ndim}")
    return sum_over(slices.diagonal(x))


@lowers("diag_embed")
def diag_embed(x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    normalise_dim(-2, x.ndim + 1)
    side = x.context.extent(x.shape[-1] + abs(offset))

    def element(i: Shape) -> Expr:
        is_on = same_index(i[-2] + offset, i[-1])
        along = i[-2] if offset >= 0 else i[-1]
        return select(is_on, x.at([*i[:-2], along], NotNegative.build(x.shape[-1] - 1 - along)), 0)

    return movedim(x.new([*x.shape[:-1], side, side], element), (-2, -1), (dim1, dim2))


@lowers("diag")
def diag(x: Value, diagonal: int = 0) -> Value:
    if x.ndim not in (1, 2):
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {x.ndim}D")
    return diag_embed(x, diagonal) if x.ndim == 1 else slices.diagonal(x, diagonal)


lowers("diagflat")(lambda x, offset=0: diag_embed(flatten(x), offset))


@lowers("fill_diagonal")
def fill_diagonal(x: Value, fill_value: Number, wrap: bool = False) -> Value:
    if x.ndim < 2 or (x.ndim > 2 and not all(x.context.same(extent, x.shape[0]) for extent in x.shape)):
        raise RuntimeError("fill_diagonal_ needs a matrix, or more dimensions that are all of equal length")
    fill = filled(x.context, (), fill_value, x.dtype)

    def element(i: Shape) -> Expr:
        row = i[0] % (x.shape[1] + 1) if wrap else i[0]
        is_on = TRUE
        for position in i[1:]:
            is_on = is_on & same_index(row, position)
        return p.where(is_on, fill.at(()), x.at(i))

    return x if x.numel is ZERO else x.new(x.shape, element)


@lowers("block_diag")
def block_diag(tensors: Sequence[Value]) -> Value:
    if not tensors or any(tensor.ndim > 2 for tensor in tensors):
        raise RuntimeError("block_diag expects one or more tensors of 2 or fewer dimensions")
    blocks = [at_least(tensor, 2) for tensor in tensors]
    widths = [block.shape[1] for block in blocks]
    return cat([constant_pad(block, [total(widths[:n]), total(widths[n + 1 :])]) for n, block in enumerate(blocks)])


@lowers("kron")
def kron(x: Value, other: Value) -> Value:
    left, right = at_least(x, other.ndim), at_least(other, x.ndim)
    outer = reshape(left, [size for extent in left.shape for size in (extent, 1)])
    inner = reshape(right, [size for extent in right.shape for size in (1, extent)])
    return contiguous(reshape(outer * inner, [a * b for a, b in zip(left.shape, right.shape, strict=True)]))
