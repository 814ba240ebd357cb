"""The sums of products that a matrix instruction can take, and their operands as words of 32 bits.

An operand is rounded only to TF32, and only where PyTorch's setting allows. Otherwise a float32 operand of a 16-bit one
is cut into two pieces, which keep about 16 of its bits or more.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from opwright.ir.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, UINT8, UINT32, DType
from opwright.ir.expressions import Expr, const, is_constant, operands_of
from opwright.ir.index import Axis
from opwright.ir.primitives import CAST, bitcast, cast, is_infinite, is_nan, mul, select, shift_left
from opwright.matrix_instructions import MatrixInstruction, Operand

# The wider types that hold every value of a type.
_HOLDERS = {
    INT8: {INT16, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32},
    UINT8: {INT16, INT32, INT64, FLOAT16, BFLOAT16, FLOAT32},
    INT16: {INT32, INT64, FLOAT32},
    INT32: {INT64},
    FLOAT16: {FLOAT32},
    BFLOAT16: {FLOAT32},
}
_HIGH_BITS = {Operand.TF32: 0xFFFFE000, Operand.BFLOAT16: 0xFFFF0000}  # float16 has too little range for pieces


@dataclass(frozen=True)
class Product:
    """Each side is the sum of its pieces."""

    instruction: MatrixInstruction
    left: tuple[Expr, ...]
    right: tuple[Expr, ...]


def factors_along(
    term: Expr, rows: Collection[Axis], columns: Collection[Axis], reduced: Collection[Axis]
) -> tuple[Expr, Expr] | None:
    """If the term is a product, the factor that is the same for all the columns, and the one that is for all rows."""
    factors = [factor for factor in operands_of(term, mul) if not factor.axes.isdisjoint(reduced)]
    for left, right in (factors, factors[::-1]) if len(factors) == 2 else ():
        if left is not right and left.axes.isdisjoint(columns) and right.axes.isdisjoint(rows):
            return left, right
    return None


def product_by(instruction: MatrixInstruction, left: Expr, right: Expr, allows_tf32: bool = False) -> Product | None:
    """None if the instruction would lose more than the rule above allows."""
    kinds = instruction.left, instruction.right
    if left.dtype is not FLOAT32 and (type_of(kinds[0]).is_float or left.dtype not in (INT32, INT64)):
        return None
    fits = fits_in(left, kinds[0]), fits_in(right, kinds[1])
    if all(fits):
        return Product(instruction, (left,), (right,))
    if allows_tf32 and kinds[0] is Operand.TF32:
        return Product(instruction, (left if fits[0] else _in_tf32(left),), (right if fits[1] else _in_tf32(right),))
    if not any(fits) or kinds[0] not in _HIGH_BITS:
        return None

    def pieces(x: Expr) -> tuple[Expr, ...]:
        high = bitcast(bitcast(x, UINT32) & _HIGH_BITS[kinds[0]], FLOAT32)
        return high, select(is_infinite(x), 0, x - high)

    return Product(instruction, (left,) if fits[0] else pieces(left), (right,) if fits[1] else pieces(right))


def _in_tf32(x: Expr) -> Expr:
    """The instruction would drop the low bits, and adding to a NaN's may carry into its sign."""
    rounded = (bitcast(x, UINT32) + 0x1000) & _HIGH_BITS[Operand.TF32]
    return bitcast(select(is_nan(x), const(0x7FC00000, UINT32), rounded), FLOAT32)


def type_of(kind: Operand) -> DType:
    return DTYPES[kind]


def terms_in_word(instruction: MatrixInstruction) -> int:
    return UINT32.size // type_of(instruction.left).size


def fits_in(x: Expr, kind: Operand) -> bool:
    """Whether all its values do, because it was widened from a narrow type."""
    own, wanted = narrowest(unmasked(x)[1]).dtype, type_of(kind)
    if kind is Operand.TF32:
        return own in (INT8, UINT8, FLOAT16, BFLOAT16)
    return own is wanted or wanted in _HOLDERS.get(own, ())


def narrowest(x: Expr) -> Expr:
    """The same number, before the casts that cannot change it."""
    if not (source := operands_of(x, CAST)):
        return x
    inner = narrowest(source[0])
    return inner if inner.dtype is x.dtype or x.dtype in _HOLDERS.get(inner.dtype, ()) else x


def unmasked(x: Expr) -> tuple[list[Expr], Expr]:
    """The conditions without which it is zero, and its value where they hold."""
    masks: list[Expr] = []
    while (choice := operands_of(x, select)) and is_constant(choice[2], 0):
        masks, x = [*masks, choice[0]], choice[1]
    return masks, x


def packed(terms: Sequence[Expr], kind: Operand) -> Expr:
    """One word, with the first term in its lowest bits."""
    if kind is Operand.TF32:
        return bitcast(terms[0], UINT32)
    dtype = type_of(kind)
    first, *others = (_bits(x, dtype) for x in terms)
    return reduce(or_, (shift_left(x, 8 * dtype.size * n) for n, x in enumerate(others, 1)), first)


def _bits(x: Expr, dtype: DType) -> Expr:
    """A value that was widened is moved as it was read."""
    masks, x = unmasked(x)
    bits = cast(bitcast(cast(narrowest(x), dtype), DTYPES[f"uint{8 * dtype.size}"]), UINT32)
    for mask in masks:
        bits = select(mask, bits, 0)
    return bits
