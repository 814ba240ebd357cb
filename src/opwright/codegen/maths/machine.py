"""Primitives that exist only below autodiff, for the emitter to implement."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from opwright.ir.dtypes import FLOAT32, DType
from opwright.ir.expressions import Primitive
from opwright.ir.primitives import float_sign, maximum, minimum


@dataclass(frozen=True, eq=False, repr=False)
class LibraryFunction(Primitive):
    """A function of the C maths library, called once for each lane."""

    symbol: str = ""  # the name for float64; float32 adds an "f"


@cache
def from_library(primitive: Primitive) -> LibraryFunction:
    return LibraryFunction(
        f"library_{primitive.name}", primitive.reference, cost=400, folds=primitive.folds, symbol=primitive.name
    )


@dataclass(frozen=True, eq=False, repr=False)
class Instruction(Primitive):
    """An AVX-512 instruction, always applied to one full 512-bit vector.

    `emit(call, dtype, lanes, *operands)` gives the result's SSA name from the operands' names, where
    `call(name, result_type, *typed_arguments)` declares and calls an LLVM intrinsic.
    """

    emit: Callable[..., str] = field(kw_only=True)


def _masked_instruction(name: str, reference: Callable[..., np.ndarray], *immediates: str) -> Instruction:
    """An intrinsic that takes a mask and a rounding mode: all lanes, and the current mode."""

    def emit(call: Callable[..., str], dtype: DType, lanes: int, *operands: str) -> str:
        suffix, vector = ("ps", "<16 x float>") if dtype is FLOAT32 else ("pd", "<8 x double>")
        arguments = [f"{vector} {operand}" for operand in operands]
        arguments += [*immediates, f"{vector} zeroinitializer", f"i{lanes} -1", "i32 4"]
        return call(f"llvm.x86.avx512.mask.{name}.{suffix}.512", vector, *arguments)

    return Instruction(name, reference, emit=emit)


def _scalef(x: np.ndarray, n: np.ndarray) -> np.ndarray:
    whole = np.clip(np.floor(np.nan_to_num(n)), -4096, 4096).astype(np.int32)
    return np.where(np.isfinite(n), np.ldexp(x, whole), x * np.exp2(n))


def _getexp(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x) & (x != 0), np.frexp(x)[1] - 1, np.log(np.abs(x)))


def _getmant(x: np.ndarray) -> np.ndarray:
    half = np.where((x == 0) | (x == np.inf), 0.5, np.frexp(x)[0])
    return np.where(x < 0, np.nan, np.where(half < 0.75, 2 * half, half))


# x 2^floor(n), rounded once.
scalef = _masked_instruction("scalef", _scalef)
# floor(log2(|x|)), for subnormals too.
getexp = _masked_instruction("getexp", _getexp)
# x scaled by a power of two into [3/4, 3/2). Zero and infinity give 1, and a negative number gives NaN.
getmant = _masked_instruction("getmant", _getmant, "i32 15")


@cache
def table_lookup(entries: tuple[float, ...]) -> Instruction:
    """The bits of one of sixteen float32 numbers held in a register, chosen by the low four bits of an int32."""
    table = np.array(entries, np.float32).view(np.int32)

    def emit(call: Callable[..., str], dtype: DType, lanes: int, position: str) -> str:
        vector, values = "<16 x i32>", ", ".join(f"i32 {entry}" for entry in table)
        return call("llvm.x86.avx512.permvar.si.512", vector, f"{vector} <{values}>", f"{vector} {position}")

    return Instruction(f"lookup_{zlib.crc32(table.tobytes()):08x}", lambda position: table[position & 15], emit=emit)


def _emit_sign(call: Callable[..., str], dtype: DType, lanes: int, x: str) -> str:
    """vfixupimm sorts a number into eight classes, and each hex digit of the table says what one class becomes."""
    suffix, vector, bits = ("ps", "<16 x float>", 32) if dtype is FLOAT32 else ("pd", "<8 x double>", 64)
    table = f"<{lanes} x i{bits}> splat (i{bits} {0xA9A9A888 - (1 << 32)})"  # 8 is +0, 9 is -1, A is +1
    arguments = f"{vector} {x}", f"{vector} {x}", table, "i32 0", f"i{lanes} -1", "i32 4"
    return call(f"llvm.x86.avx512.mask.fixupimm.{suffix}.512", vector, *arguments)


classified_sign = Instruction("classified_sign", float_sign.reference, emit=_emit_sign)

# For reductions, which may give either of 0.0 and -0.0 and are faster for it.
EITHER_ZERO = {p: Primitive(f"{p.name}_either_zero", p.reference, cost=2) for p in (maximum, minimum)}
