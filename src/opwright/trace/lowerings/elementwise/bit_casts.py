"""The same bytes as another type, the low ones first."""

from functools import reduce

from opwright.ir.dtypes import BOOL, DTYPES, DType
from opwright.ir.expressions import Expr
from opwright.ir.index import Shape
from opwright.ir.primitives import bit_or, bitcast, cast
from opwright.trace.value import Value, scalar


def _unsigned(dtype: DType) -> DType:
    return DTYPES[f"uint{8 * dtype.size}"]


def _bits(value: Expr, dtype: DType) -> Expr:
    return cast(value, _unsigned(dtype)) if dtype is BOOL else bitcast(cast(value, dtype), _unsigned(dtype))


def _from_bits(bits: Expr, dtype: DType) -> Expr:
    return cast(bits, BOOL) if dtype is BOOL else bitcast(cast(bits, _unsigned(dtype)), dtype)


def reinterpret(x: Value, dtype: DType) -> Value:
    """A change of width changes the last dimension."""
    context, old, new = x.context, x.dtype.size, dtype.size
    if dtype is x.dtype:
        return x
    if old == new:
        return x.map(lambda a: _from_bits(_bits(a, x.dtype), dtype), dtype)
    if not x.ndim or not context.equal(x.shape[-1] % max(new // old, 1), 0):
        raise RuntimeError(f"a {x.dtype} tensor of shape {context.hints(x.shape)} cannot be viewed as {dtype}")

    def split(i: Shape) -> Expr:
        whole = _bits(x.at([*i[:-1], i[-1] // (old // new)]), x.dtype)
        shifted = whole >> scalar(i[-1] % (old // new) * (8 * new), whole.dtype)
        return _from_bits(cast(shifted, _unsigned(dtype)), dtype)

    def joined(i: Shape) -> Expr:
        parts = (_bits(x.at([*i[:-1], i[-1] * (new // old) + n]), x.dtype) for n in range(new // old))
        shifted = (cast(part, _unsigned(dtype)) << (8 * old * n) for n, part in enumerate(parts))
        return _from_bits(reduce(bit_or, shifted), dtype)

    count = context.floor_div(x.shape[-1], new // old) if old < new else x.shape[-1] * (old // new)
    return x.new(context.shape([*x.shape[:-1], count]), split if old > new else joined, dtype)
