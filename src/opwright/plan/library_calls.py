"""Recognising a large plain matrix product, for targets whose BLAS has hardware that our kernels do not use."""

from opwright.ir.definitions import Load
from opwright.ir.expressions import TRUE, Expr, operands_of
from opwright.ir.index import ONE, ZERO, Axis, Index, never_negative, substitute, volume
from opwright.ir.kernel.library_calls import Gemm, Matrices
from opwright.ir.kernel.nodes import Buffer, Kernel
from opwright.ir.primitives import CAST, mul
from opwright.ir.reductions import SUM, Reduce, Reducer
from opwright.ir.sizes import Sizes

_LEAST_SIDE = 32
_LEAST_WORK = 1 << 24


def factors_of(reducer: Reducer | None, over: tuple[Axis, ...], term: Expr, sizes: Sizes) -> tuple[Load, Load] | None:
    """The two loads, if this is a large sum of their products."""
    factors = [
        operands_of(f, CAST)[0] if operands_of(f, CAST) and operands_of(f, CAST)[0].dtype.compute is f.dtype else f
        for f in (operands_of(term, mul) if reducer is SUM and term.dtype.is_float else ())
    ]
    loads = [factor for factor in factors if isinstance(factor, Load) and factor.mask is TRUE]
    if len(loads) != 2 or not all(set(over) <= load.axes for load in loads):
        return None
    a, b = loads
    if not all(_is_plain(position) for load in loads for position in load.indices):
        return None
    sides = [volume(a.axes - b.axes), volume(b.axes - a.axes), volume(over)]
    is_large = all(sizes.at_least(side, _LEAST_SIDE) for side in sides) and sizes.at_least(
        volume(term.axes), _LEAST_WORK
    )
    return (a, b) if is_large else None


def _is_plain(position: Index) -> bool:
    """Not read from data, and not a sliding window."""
    strides = [position.stride(axis) for axis in position.axes]
    return None not in strides and len(set(strides)) == len(strides)


def as_gemm(kernel: Kernel, sizes: Sizes) -> Gemm | None:
    """If the whole of a normalised kernel is one."""
    write, total = kernel.writes[0], kernel.writes[0].value
    if len(kernel.writes) > 1 or write.reducer or not isinstance(total, Reduce):
        return None
    if (factors := factors_of(total.reducer, total.over, total.body, sizes)) is None:
        return None
    a, b = factors
    groups = [(a.axes & b.axes).difference(total.over), a.axes - b.axes, b.axes - a.axes, frozenset(total.over)]
    if any(len(group) > 1 for group in groups) or set(write.loops) != total.axes:
        return None
    batch, rows, columns, terms = (next(iter(group), Axis("none", ONE)) for group in groups)
    left = _matrices(a.source, a.indices[0], (batch, rows, terms))
    right = _matrices(b.source, b.indices[0], (batch, terms, columns))
    result = _matrices(write.buffer, write.offset, (batch, rows, columns))
    return Gemm(left, right, result) if left and right and result else None


def _matrices(buffer: object, offset: Index, axes: tuple[Axis, ...]) -> Matrices | None:
    assert isinstance(buffer, Buffer)
    strides, start = [offset.stride(axis) for axis in axes], substitute(offset, dict.fromkeys(axes, ZERO))
    if not all(stride is not None and never_negative(stride) for stride in (*strides, start)):
        return None
    return Matrices(
        buffer.slot, tuple(axis.extent for axis in axes), tuple(stride or ZERO for stride in strides), start
    )
