"""Primitives that exist only below autodiff, for the emitter to implement."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from opwright.ir.expressions import Primitive


@dataclass(frozen=True, eq=False, repr=False)
class LibraryFunction(Primitive):
    """A function of the C maths library, called once for each lane."""

    symbol: str = ""  # the name for float64; float32 adds an "f"


@cache
def from_library(primitive: Primitive) -> LibraryFunction:
    return LibraryFunction(f"library_{primitive.name}", primitive.reference, cost=400, symbol=primitive.name)


@dataclass(frozen=True, eq=False, repr=False)
class Instruction(Primitive):
    """An AVX-512 instruction, always applied to one full 512-bit vector.

    `emit(call, dtype, lanes, *operands)` gives the result's SSA name from the operands' names, where
    `call(name, result_type, *typed_arguments)` declares and calls an LLVM intrinsic.
    """

    emit: Callable[..., str] = field(kw_only=True)
