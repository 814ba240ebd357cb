"""Primitives that exist only below autodiff, for the emitter to implement."""

from dataclasses import dataclass
from functools import cache

from opwright.ir.expressions import Primitive


@dataclass(frozen=True, eq=False, repr=False)
class LibraryFunction(Primitive):
    """A function of the C maths library, called once for each lane."""

    symbol: str = ""  # the name for float64; float32 adds an "f"


@cache
def from_library(primitive: Primitive) -> LibraryFunction:
    return LibraryFunction(f"library_{primitive.name}", primitive.reference, cost=400, symbol=primitive.name)
