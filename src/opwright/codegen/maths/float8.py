"""Converting the 8-bit floats to and from float32, in integer arithmetic."""

from opwright.codegen.maths.arithmetic import BIAS, FRACTION_BITS, from_bits, to_bits
from opwright.ir.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, Float8
from opwright.ir.expressions import Expr, const
from opwright.ir.primitives import bitcast, cast, eq, is_nan, minimum, select

_HALF_FRACTION_BITS, _HALF_BIAS = 10, 15


def widened(x: Expr, dtype: Float8) -> Expr:
    """By way of float16, which has the same subnormals once the exponent's bits are aligned."""
    shift = _HALF_FRACTION_BITS - dtype.fraction_bits
    bits = cast(bitcast(x, INT8), INT16) << shift
    if dtype.bias == _HALF_BIAS:
        return cast(bitcast(bits, FLOAT16), FLOAT32)
    spare = 1 << 14  # float16's top exponent bit, which now holds a copy of the sign
    bits = select(eq(bits & (Float8.NAN << shift), Float8.NAN << shift), bits | spare, bits & ~spare)
    return cast(bitcast(bits, FLOAT16), FLOAT32) * 2.0 ** (_HALF_BIAS - dtype.bias)


def rounded(x: Expr, dtype: Float8) -> Expr:
    """To nearest, with ties to even."""
    width = FRACTION_BITS[FLOAT32]
    dropped, size = width - dtype.fraction_bits, to_bits(abs(x))
    rebiased = size - ((BIAS[FLOAT32] - dtype.bias) << width)
    normal = (rebiased + ((1 << (dropped - 1)) - 1) + ((size >> dropped) & 1)) >> dropped
    shifter = (BIAS[FLOAT32] + 1 - dtype.bias + dropped) << width  # a float whose last place is the least subnormal
    subnormal = to_bits(abs(x) + from_bits(const(shifter, INT32))) - shifter
    code = select(rebiased < (1 << width), subnormal, minimum(normal, dtype.overflow))
    return bitcast(cast(select(is_nan(x), Float8.NAN, code) | ((to_bits(x) >> 24) & 0x80), UINT8), dtype)
