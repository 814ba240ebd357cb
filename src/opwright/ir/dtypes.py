"""Element types."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # PyTorch's name
    kind: str  # "b"ool, signed "i"nteger, "u"nsigned integer or "f"loat
    size: int  # in bytes

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @property
    def compute(self) -> "DType":
        """The type that arithmetic is done in: the narrower floats are only ever loaded, stored and cast."""
        return FLOAT32 if self.is_float and self.size < 4 else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -np.inf, np.inf
        if self is BOOL:
            return False, True
        info = np.iinfo(self.name)
        return info.min, info.max

    def convert(self, values: Any) -> np.ndarray:
        """Cast to this type in NumPy, which holds bfloat16 as float32 with the low bits rounded away."""
        with np.errstate(all="ignore"):
            if self is not BFLOAT16:
                return np.asarray(values).astype(self.name)
            wide = np.asarray(values).astype(np.float32)
            bits = wide.view(np.uint32)
            rounded = np.asarray((bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000, np.uint32)
            return np.where(np.isnan(wide), wide, rounded.view(np.float32))

    def to_bits(self, values: np.ndarray) -> np.ndarray:
        """What memory holds for values that `convert` gave, as unsigned integers."""
        if self is BFLOAT16:
            return np.asarray(values.view(np.uint32) >> 16).astype(np.uint16)
        return values.view(f"uint{8 * self.size}")

    def from_bits(self, bits: np.ndarray) -> np.ndarray:
        if self is BFLOAT16:
            return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)
        return bits.view(self.name)


@dataclass(frozen=True, eq=False, repr=False)
class Float8(DType):
    """A sign and a code of seven bits, which counts up through the magnitudes. NumPy holds the values as float32."""

    fraction_bits: int
    largest: int  # the last finite code
    overflow: int  # the code for anything larger

    NAN: ClassVar[int] = 0x7F

    @property
    def bias(self) -> int:
        return 2 ** (6 - self.fraction_bits) - 1

    @cached_property
    def _magnitudes(self) -> np.ndarray:
        """Of each code, as if all were finite."""
        exponent, fraction = np.divmod(np.arange(128), 2**self.fraction_bits)
        return np.ldexp(fraction / 2**self.fraction_bits + (exponent > 0), np.maximum(exponent, 1) - self.bias)

    def convert(self, values: Any) -> np.ndarray:
        return self.from_bits(self.to_bits(FLOAT32.convert(values)))

    def to_bits(self, values: np.ndarray) -> np.ndarray:
        middles = (self._magnitudes[1:] + self._magnitudes[:-1]) / 2
        low, high = np.searchsorted(middles, abs(values), "left"), np.searchsorted(middles, abs(values), "right")
        code = np.minimum(np.where(low % 2, high, low), self.overflow)  # they differ at a tie
        return np.asarray(np.where(np.isnan(values), self.NAN, code) + 128 * np.signbit(values)).astype(np.uint8)

    def from_bits(self, bits: np.ndarray) -> np.ndarray:
        code = bits & 127
        beyond = np.where((code == self.largest + 1) & (code != self.NAN), np.inf, np.nan)
        magnitude = np.where(code <= self.largest, self._magnitudes[code], beyond)
        return FLOAT32.convert(np.where(bits > 127, -magnitude, magnitude))


def _float8(name: str, fraction_bits: int, largest: int) -> Float8:
    """PyTorch's releases differ on whether e4m3fn, which has no infinity, overflows to NaN or saturates."""
    infinity = torch.tensor(torch.inf, dtype=torch.float32, device="cpu")
    return Float8(name, "f", 1, fraction_bits, largest, int(infinity.to(getattr(torch, name)).view(torch.uint8)))


BOOL = DType("bool", "b", 1)
INT8, INT16, INT32, INT64 = (DType(f"int{8 * size}", "i", size) for size in (1, 2, 4, 8))
UINT8, UINT16, UINT32, UINT64 = (DType(f"uint{8 * size}", "u", size) for size in (1, 2, 4, 8))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{8 * size}", "f", size) for size in (2, 4, 8))
BFLOAT16 = DType("bfloat16", "f", 2)
FLOAT8_E4M3FN, FLOAT8_E5M2 = _float8("float8_e4m3fn", 3, 0x7E), _float8("float8_e5m2", 2, 0x7B)

DTYPES = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}
