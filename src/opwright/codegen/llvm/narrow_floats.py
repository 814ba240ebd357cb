"""Converting float16 and bfloat16, which are held as their bits, to and from float32.

Without an instruction for it, LLVM would call a function of a C compiler's library, which the process may not have.
"""

from dataclasses import dataclass

from opwright.codegen.llvm.text import LlvmWriter, constant, type_of, vector_of
from opwright.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32, DType

DTYPES = (FLOAT16, BFLOAT16)

_REBIAS = (127 - 15) << 23  # between the exponents of float32 and float16
_INFINITY, _NAN = 0x7F800000, 0x7FC00000
_LEAST_NORMAL, _TOO_LARGE = (127 - 14) << 23, (127 + 16) << 23  # for float16, as the bits of float32s
_HALF = (127 - 1) << 23  # the last place of 0.5 is worth float16's least subnormal


@dataclass(frozen=True)
class _Words:
    """Arithmetic on lanes of 32 bits."""

    out: LlvmWriter
    lanes: int

    def __call__(self, instruction: str, a: str, b: str | int) -> str:
        return self.out.value(f"{instruction} {type_of(INT32, self.lanes)} {a}, {self._text(b)}")

    def where(self, condition: str, a: str | int, b: str | int) -> str:
        kind, mask = type_of(INT32, self.lanes), type_of(BOOL, self.lanes)
        return self.out.value(f"select {mask} {condition}, {kind} {self._text(a)}, {kind} {self._text(b)}")

    def cast(self, instruction: str, value: str, source: str, target: str) -> str:
        return self.out.value(
            f"{instruction} {vector_of(source, self.lanes)} {value} to {vector_of(target, self.lanes)}"
        )

    def float_sum(self, value: str, term: float) -> str:
        floats, terms = self.cast("bitcast", value, "i32", "float"), constant(FLOAT32, (term,) * self.lanes)
        total = self.out.value(f"fadd {type_of(FLOAT32, self.lanes)} {floats}, {terms}")
        return self.cast("bitcast", total, "float", "i32")

    def shortened(self, value: str, dropped: int) -> str:
        """Shifted right, and rounded to nearest with ties to even."""
        odd = self("and", self("lshr", value, dropped), 1)
        return self("lshr", self("add", self("add", value, (1 << dropped - 1) - 1), odd), dropped)

    def _text(self, value: str | int) -> str:
        return value if isinstance(value, str) else constant(INT32, (value,) * self.lanes)


def widened(out: LlvmWriter, value: str, dtype: DType, lanes: int) -> str:
    do = _Words(out, lanes)
    if dtype is FLOAT16 and out.target.converts_float16:
        return do.cast("fpext", do.cast("bitcast", value, "i16", "half"), "half", "float")
    bits = do.cast("zext", value, "i16", "i32")
    if dtype is BFLOAT16:
        return do.cast("bitcast", do("shl", bits, 16), "i32", "float")
    size = do("and", bits, 0x7FFF)
    shifted = do("shl", size, 13)
    wide = do.where(do("icmp slt", size, 0x7C00), do("add", shifted, _REBIAS), do("or", shifted, _INFINITY))
    wide = do.where(do("icmp slt", size, 0x400), do.float_sum(do("or", size, _HALF), -0.5), wide)
    return do.cast("bitcast", do("or", wide, do("shl", do("and", bits, 0x8000), 16)), "i32", "float")


def rounded(out: LlvmWriter, value: str, dtype: DType, lanes: int) -> str:
    do = _Words(out, lanes)
    if dtype is FLOAT16 and out.target.converts_float16:
        return do.cast("bitcast", do.cast("fptrunc", value, "float", "half"), "half", "i16")
    bits = do.cast("bitcast", value, "float", "i32")
    is_nan = out.value(f"fcmp uno {type_of(FLOAT32, lanes)} {value}, zeroinitializer")
    if dtype is BFLOAT16:
        return do.cast("trunc", do.where(is_nan, _NAN >> 16, do.shortened(bits, 16)), "i32", "i16")
    size = do("and", bits, 0x7FFFFFFF)
    narrow = do.where(do("icmp slt", size, _TOO_LARGE), do.shortened(do("sub", size, _REBIAS), 13), 0x7C00)
    narrow = do.where(do("icmp slt", size, _LEAST_NORMAL), do("sub", do.float_sum(size, 0.5), _HALF), narrow)
    sign = do("and", do("lshr", bits, 16), 0x8000)
    return do.cast("trunc", do("or", do.where(is_nan, 0x7E00, narrow), sign), "i32", "i16")
